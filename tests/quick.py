"""The tests that `make quick` leaves out. A new file is in, until it is listed here."""

from pathlib import Path

# Fixtures that download a model, or start another environment.
OUTSIDE_FIXTURES = frozenset({"smollm", "gpt2", "llmcompressor"})

# Files that need the network, llama.cpp, vLLM or Triton.
_OUTSIDE = """
    api/test_real_release
    cli/test_command containers/gguf/test_architectures containers/gguf/test_files containers/gguf/test_hazards
    containers/gguf/test_embeddings
    containers/gguf/test_lora containers/gguf/test_imatrix containers/gguf/test_published
    containers/gguf/test_recent_architectures containers/gguf/test_published_settings
    containers/gguf/test_multi_token steps/scaling/test_engines
    containers/gguf/test_tokenizers containers/gguf/test_usage containers/test_needed_files engine/gpu/test_choice
    engine/gpu/test_cuda_backend engine/gpu/test_gpu_check engine/gpu/test_pipeline formats/test_ggml
    formats/test_ggml_mixes containers/gguf/test_towers
    formats/test_loading_fp8 kernels/test_kernels loaders/vllm/test_loading storage/hub/test_gguf
    formats/mlx_models/test_mlx_towers steps/fit/test_engines
    formats/mlx_models/test_mlx_models
    inference/test_gptq_engines storage/hub/test_privacy storage/hub/test_reading containers/gguf/test_tokenizer_kinds
"""

# Files that take about ten seconds or more.
_SLOW = """
    api/test_family_release cards/test_saving
    cli/test_hard_times containers/ranks/test_trainers containers/test_guarantees containers/test_own_files
    engine/test_cluster engine/test_ranges engine/test_stages formats/test_compressed_integers formats/test_experts
    formats/test_loading_fp4 fuzz/test_briefly inference/test_gptq inference/test_gptq_solver inference/test_backward
    engine/gpu/test_running_a_model inference/test_limits inference/test_running
    loaders/test_hazards loaders/transformers/test_sweep loaders/transformers/test_table
    loaders/transformers/test_verdicts reading/test_modules reading/test_sharded steps/draft/test_attaching
    steps/draft/test_trainers steps/lora/test_arithmetic steps/lora/test_peft_variants steps/lora/test_real_models
    steps/lora/test_sweep steps/scaling/test_later_steps steps/scaling/test_record
    steps/test_extraction steps/test_random_chains storage/hub/test_outages
    storage/hub/test_processes storage/hub/test_save_all
    storage/hub/test_publishing storage/hub/test_writing storage/test_crashes
    storage/test_reruns storage/test_s3 storage/test_sharing_a_url test_docs test_saving test_verify_formats
"""

_LEFT_OUT = {Path(__file__).parent / f"{name}.py" for name in (_OUTSIDE + _SLOW).split()}


def is_quick(path):
    return path not in _LEFT_OUT
