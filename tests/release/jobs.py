"""The jobs whose outputs must stay as a release wrote them.

They use the public API only, so that any version can run them. Each runs in the folder of inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lazyckpt import Checkpoint

CALIBRATION = Path(__file__).with_name("69481a0") / "stored" / "calibration.safetensors"


@dataclass(frozen=True)
class Job:
    source: str
    chain: Callable[[Checkpoint], Checkpoint]
    output: str = "folder"
    save_options: dict = field(default_factory=dict)

    def checkpoint(self):
        return self.chain(Checkpoint.open(self.source))


# By the job's name: the source, the format and its options.
ENCODINGS = {
    "fp8": ("llama", "fp8", {}),
    "fp8-excluding": ("llama", "fp8", {"exclude": ["layers.0.mlp", "o_proj"]}),
    "fp8-with-head": ("llama", "fp8", {"include": ["lm_head", "mlp"]}),
    "fp8-tied": ("llama-tied", "fp8", {}),
    "fp8-experts": ("experts", "fp8", {}),
    "fp8-block": ("llama", "fp8-block", {}),
    "fp8-block-32x64": ("llama-fp16", "fp8-block", {"block_size": [32, 64]}),
    "fp8-block-fused-experts": ("fused-experts", "fp8-block", {}),
    "fp8-grok": ("llama", "fp8-grok", {}),
    "mxfp4": ("llama", "mxfp4", {}),
    "mxfp4-gpt-oss": ("gpt-oss", "mxfp4", {}),
    "nvfp4": ("llama", "nvfp4", {}),
    "nvfp4-fp16": ("llama-fp16", "nvfp4", {}),
    "nvfp4-fused-experts": ("fused-experts", "nvfp4", {}),
    "nf4": ("llama", "nf4", {}),
    "nf4-double-quant": ("llama", "nf4", {"double_quant": True, "block_size": 128}),
    "nf4-gpt2": ("gpt2", "nf4", {}),
    "int8": ("llama", "int8", {}),
    "int8-by-row": ("llama-tied", "int8", {"group_size": -1}),
    "int4": ("llama", "int4", {}),
    "int4-asymmetric": ("llama-fp16", "int4", {"group_size": 32, "asymmetric": True}),
    "int4-fused-experts": ("fused-experts", "int4", {}),
}


def format_jobs(name, source, format, options):
    def encode(model):
        return model.quantize(format, **options)

    return {
        name: Job(source, encode),
        f"{name}-decoded": Job(source, lambda model: encode(model).dequantize()),
        f"{name}-faked": Job(source, lambda model: model.fake_quantize(format, **options)),
    }


def merge_into(format):
    return Job("llama", lambda model: model.quantize(format).lora_merge("lora"))


def draft_head(**options):
    return Job("llama", lambda model: model.add_draft_head(**options))


def mixed(model):
    return model.quantize("fp8", include="self_attn").quantize("nvfp4", include="mlp")


def long_chain(model):
    tuned = model.quantize("fp8-block").dequantize().lora_merge("lora")
    return tuned.quantize("int4", group_size=64).add_draft_head()


def round_as_nemo(model):
    return model.fake_quantize("nf4-nemo", include="linear_fc1.weight")


def to_fp8(model):
    return model.quantize("fp8")


def to_float16(model):
    return model.cast("float16")


JOBS = {
    "copy": Job("llama", lambda model: model),
    "nf4-nemo": Job("llama", lambda model: model.fake_quantize("nf4-nemo")),
    "mixed": Job("llama", mixed),
    "mixed-partly-decoded": Job("llama", lambda model: mixed(model).dequantize(include="mlp")),
    "decoded-to-float32": Job("llama", lambda model: mixed(model).dequantize("float32")),
    "long-chain": Job("llama", long_chain),
    "lora": Job("llama", lambda model: model.lora_merge("lora")),
    "lora-scaled": Job("llama", lambda model: model.lora_merge("lora", scaling=0.5, dtype="fp16")),
    "dora": Job("llama", lambda model: model.lora_merge("dora")),
    "lora-into-fp8": merge_into("fp8"),
    "lora-into-nf4": merge_into("nf4"),
    "lora-into-nvfp4": merge_into("nvfp4"),
    "lora-into-int4": merge_into("int4"),
    "draft-subfolder": draft_head(),
    "draft-alone": draft_head(layout="alone", verifier="org/base", seed=3),
    "draft-modelopt": draft_head(layout="modelopt"),
    "draft-small-vocabulary": draft_head(draft_vocab=range(0, 64, 2), dtype="float16"),
    "draft-tied": Job("llama-tied", lambda model: model.add_draft_head()),
    "cast": Job("llama", to_float16),
    "cast-quantized": Job("llama", lambda model: to_fp8(model).cast("float32")),
    "rename": Job("llama", lambda model: to_fp8(model).rename({"model.layers.1": "model.last"})),
    "drop": Job("llama", lambda model: mixed(model).drop("layers.1.mlp", "lm_head")),
    "select": Job("llama", lambda model: to_fp8(model).select("self_attn")),
    "sharded": Job("llama", mixed, save_options={"max_shard_size": "60kB"}),
    "single-file": Job("llama", to_float16, "model.safetensors"),
    "zarr": Job("llama", long_chain, "model.zarr"),
    "zarr-compressed": Job("llama", to_fp8, "model.zarr", {"compression": "zstd"}),
    "nemo-of-zarr": Job("zarr.nemo", round_as_nemo, "model.nemo"),
    "nemo-of-torch-dist": Job("torch-dist.nemo", round_as_nemo, "model.nemo"),
    "folder-from-nemo": Job("torch-dist.nemo", to_float16),
}
for name, encoding in ENCODINGS.items():
    JOBS |= format_jobs(name, *encoding)


def two_tensors(model):
    return model.select("layers.0.self_attn.q_proj", "model.norm")


# The release's outputs of these are kept in `stored/`.
STORED_JOBS = [
    Job("llama", lambda model: two_tensors(model).quantize("nvfp4"), "folder", {"max_shard_size": "5kB"}),
    Job("llama", lambda model: model.select("model.norm").cast("float32"), "model.safetensors"),
    Job("llama", lambda model: two_tensors(model).quantize("int4"), "model.zarr", {"compression": "zstd"}),
    Job("zarr.nemo", round_as_nemo, "model.nemo"),
]


MIXES = ["f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs"]
MERGES = {
    "linear": {"weights": [0.3, 0.7]},
    "slerp": {"t": 0.3},
    "task_arithmetic": {"base": "llama"},
    "ties": {"base": "llama", "density": 0.5},
    "dare_linear": {"base": "llama", "density": 0.5, "seed": 3},
    "dare_ties": {"base": "llama", "density": 0.5},
}


def quantized(format, output="folder", **options):
    return Job("chat", lambda model: model.quantize(format, **options), output)


def merged(method, options):
    return Job("tuned", lambda model: model.merge("tuned-again", method=method, **options))


# What the second release added. Calibration and GPTQ are not among them, since their bytes depend on the processor.
SECOND_JOBS = {
    **{mix: quantized(mix, "model.gguf") for mix in MIXES},
    **{f"{mix}-by-importance": quantized(mix, "model.gguf", calibration=CALIBRATION) for mix in ("q4_k_m", "iq4_nl")},
    **{f"{name}-searched": quantized(name, calibration=CALIBRATION) for name in ("int4", "int8", "nvfp4", "mxfp4")},
    **{f"merge-{method}": merged(method, options) for method, options in MERGES.items()},
    "nvfp4-with-activations": quantized("nvfp4", calibration=CALIBRATION, activations=True, target="vllm"),
    "nvfp4-searched-without-data": quantized("nvfp4", method="search"),
    "q4_k_m-faked": Job("chat", lambda model: model.fake_quantize("q4_k_m")),
    "q4_k_m-decoded": Job("chat", lambda model: model.quantize("q4_k_m").dequantize()),
    "mlx": quantized("mlx"),
    "mlx-3-bits": quantized("mlx", bits=3, group_size=32),
    "layers": Job("chat", lambda model: to_fp8(model).keep_layers([1, 0, 1])),
    "vocabulary": Job("chat", lambda model: model.resize_vocab(300)),
    "config": Job("chat", lambda model: model.with_config({"rope_theta": 5e5})),
    "like": Job("tuned", lambda model: Checkpoint.open("tuned/model.safetensors", like="llama")),
}
SECOND_STORED_JOBS = [
    Job("chat", lambda model: model.calibrate([list(range(200))]), CALIBRATION.name),
    Job("chat", lambda model: model.keep_layers([0]).quantize("q2_k"), "model.gguf"),
]

RELEASES = {"5052ac1": (JOBS, STORED_JOBS), "69481a0": (SECOND_JOBS, SECOND_STORED_JOBS)}
