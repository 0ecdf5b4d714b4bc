PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet
# Outside the checkout, like the tests' llama.cpp, so that all clones share the machines and their compiled kernels.
EMULATED := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/lazyckpt-tests

.PHONY: demo quick test sweep arm windows lint bench bench-quality gpu-check setup

demo: .venv/.package
	$(BIN)/lazyckpt convert HuggingFaceTB/SmolLM2-135M-Instruct out --quantize fp8 --max-shard-size 50MB --overwrite \
		--max-memory 256MiB
	$(BIN)/lazyckpt verify out HuggingFaceTB/SmolLM2-135M-Instruct --max-memory 256MiB

quick: .venv/.development
	$(BIN)/python -m pytest -n 2 --dist loadfile -q --quick

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

# Every model and format in every loader, and an adapter for every model, of which `test` runs a sample.
# It rewrites the manual's tables. The parts are independent, so `make -j2 -k sweep` works. The longest come first.
SWEEPS := $(addprefix sweep-,tests gguf mlx loaders steps tables storage)
.PHONY: $(SWEEPS)
sweep: $(SWEEPS)
$(SWEEPS): setup

sweep-gguf:
	$(BIN)/python -m tests.containers.gguf.sweep

sweep-loaders:
	mkdir -p build
	$(BIN)/python -m tests.loaders.transformers.true_tensors
	$(BIN)/python -m tests.loaders.vllm.sweep --json build/vllm.json
	$(BIN)/python -m tests.loaders.transformers.sweep --json build/transformers.json
	$(BIN)/python -m tools.loading_table build/vllm.json build/transformers.json

sweep-mlx:
	$(BIN)/python -m tests.formats.mlx_models.sweep

# The tests judge the table that the first line writes.
sweep-tests: .venv-ollama/.ready
	$(BIN)/python -m tests.containers.gguf.lora_sweep
	$(BIN)/python -m pytest -m sweep -q

sweep-steps:
	$(BIN)/python -m tests.steps.lora.sweep
	$(BIN)/python -m tests.steps.edit.sweep

sweep-tables:
	$(BIN)/python -m tools.vllm_table --check
	$(BIN)/python -m tools.transformers_table --check
	$(BIN)/python -m tools.settings_table --check

sweep-storage:
	$(BIN)/python -m tests.containers.ranks.sweep
	$(BIN)/python -m tests.storage.s3_stops

# Every CPU kernel and the guarantees' core tests under QEMU or Wine, against this machine's bytes.
arm windows: .venv/.development
	bash tools/emulation/$@.sh $(BIN)/python $(EMULATED)/$@
	$(BIN)/python -m tests.platforms $@ $(EMULATED)/$@

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The figures of docs/performance.md, each target as met or missed. It takes 45 minutes, on a machine that does nothing else.
bench: setup
	mkdir -p build
	$(BIN)/python -m benchmarks.standard --chart build/performance.svg
	$(BIN)/python -m benchmarks.standard --targets-only --folder build --rounds 3 --peer-rounds 0
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.calibrated busy
	$(BIN)/python -m benchmarks.small_reads
	$(BIN)/python -m benchmarks.zero
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.hub_latency
	$(BIN)/python -m benchmarks.s3_latency
	$(BIN)/python -m benchmarks.scale 5 500
	$(BIN)/python -m benchmarks.merging
	$(BIN)/python -m benchmarks.limits large rank
	$(BIN)/python -m benchmarks.big_experts
	$(BIN)/python -m benchmarks.draft_head
	$(BIN)/python -m benchmarks.containers

# The figures of the pages on GGUF and on accuracy. It takes several hours.
bench-quality: setup
	$(BIN)/python -m benchmarks.gguf
	$(BIN)/python -m benchmarks.fit_plans
	$(BIN)/python -m benchmarks.evaluating
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.fitting granite mixture --folder build/fitting

# Uses the host's own Python and packages, and installs nothing.
gpu-check:
	$(PYTHON) tools/gpu_check.py

setup: .venv/.development .venv-llmcompressor/.ready .venv-vllm/.ready .venv-llamacpp/.ready .venv-triton/.ready \
	.venv-deepspeed/.ready .venv-mlxvlm/.ready

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -c requirements/constraints.txt -e .
	touch $@

.venv/.development: .venv/.package requirements/dev.txt requirements/no-deps.txt requirements/constraints.txt
	$(BIN)/python $(PIP) -c requirements/constraints.txt -r requirements/dev.txt -e '.[calibrate,gpu,zarr,s3,dask,plot]'
	$(BIN)/python $(PIP) --no-deps -r requirements/no-deps.txt
	touch $@

# Packages alone, which run on the torch and transformers of .venv.
.venv-vllm/.ready .venv-triton/.ready .venv-mlxvlm/.ready: .venv-%/.ready: requirements/%.txt .venv/.package
	rm -rf .venv-$*
	$(BIN)/python $(PIP) --no-deps --only-binary=:all: --target .venv-$* -r $<
	touch $@

.venv-deepspeed/.ready: requirements/deepspeed.txt .venv/.package
	rm -rf .venv-deepspeed
	DS_BUILD_OPS=0 $(BIN)/python $(PIP) --no-deps --target .venv-deepspeed -r $<
	touch $@

.venv-llamacpp/.ready: tools/install_llama_cpp.sh .venv/.package
	bash $< $(BIN)/python .venv-llamacpp
	touch $@

.venv-ollama/.ready:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-ollama" --channel conda-forge 'ollama=0.24.0=cpu*'
	touch $@

.venv-%/.ready: requirements/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python $(PIP) -r $<
	touch $@
