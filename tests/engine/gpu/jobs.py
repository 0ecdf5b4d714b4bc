"""Small conversions that reach every kernel, for the simulated device and for a real one."""

import json

import numpy as np

from benchmarks.gguf import add_tokenizer
from benchmarks.models import TINY_VOCABULARY, write_file, write_model, write_tiny_model
from lazyckpt import Checkpoint

LINEAR = {"self_attn.q_proj": (128, 128), "self_attn.k_proj": (128, 128), "mlp.down_proj": (128, 384)}


def write_inputs(folder, linear=LINEAR):
    """A decoder with matrices in its first layer alone, in `model`, and adapters for it in `lora` and `dora`.

    Its type is made up, since a Llama that lacked the other matrices would be refused.
    """
    modules = {f"model.layers.0.{name}": shape for name, shape in linear.items()}
    shapes = {f"{module}.weight": shape for module, shape in modules.items()}
    shapes |= {"model.embed_tokens.weight": (48, 128), "lm_head.weight": (48, 128), "model.norm.weight": (128,)}
    shapes |= {f"model.layers.{number}.input_layernorm.weight": (128,) for number in range(1, 8)}
    config = {
        "architectures": ["ToyForCausalLM"],
        "model_type": "toy",
        "dtype": "bfloat16",
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_hidden_layers": 8,
        "vocab_size": 48,
        "tie_word_embeddings": False,
    }
    write_model(folder / "model", shapes, config)
    _write_calibration(
        folder / "importance.safetensors", {f"{name}.weight": shape[1] for name, shape in modules.items()}
    )
    for kind in ("lora", "dora"):
        factors = {}
        for module, (rows, columns) in modules.items():
            prefix = f"base_model.model.{module}"
            factors |= {f"{prefix}.lora_A.weight": (4, columns), f"{prefix}.lora_B.weight": (rows, 4)}
            factors |= {f"{prefix}.lora_magnitude_vector": (rows,)} if kind == "dora" else {}
        (folder / kind).mkdir()
        write_file(folder / kind / "adapter_model.safetensors", factors)
        settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": kind == "dora"}
        settings["target_modules"] = [name.rpartition(".")[2] for name in linear]
        (folder / kind / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def write_llama(folder):
    """A tiny model that can become a GGUF, whose matrices are wide enough for the K types."""
    add_tokenizer(write_tiny_model(folder), TINY_VOCABULARY)
    return folder


def _write_calibration(path, widths):
    """By hand, since a GPU host need have neither transformers nor safetensors."""
    random = np.random.default_rng(0)
    arrays = {"tokens": np.ones(len(widths), "<i8"), "amax": np.ones(len(widths), "<f4")}
    arrays |= {f"{name}.importance": random.lognormal(size=width).astype("<f4") for name, width in widths.items()}
    header, offset = {"__metadata__": {"lazyckpt.calibration": "1"}}, 0
    for name, array in arrays.items():
        dtype = "I64" if name == "tokens" else "F32"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *(array.tobytes() for array in arrays.values())]))


def spoil(folder):
    """Puts a negative NaN with a payload into the first weight."""
    with (folder / "model" / "model.safetensors").open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little") + 10)
        file.write(np.uint16(0xFFC5).tobytes())


def model(folder):
    return Checkpoint.open(folder / "model")


def _quantize(format, **options):
    return lambda folder: model(folder).quantize(format, **options)


def _there_and_back(format, **options):
    return lambda folder: model(folder).quantize(format, **options).dequantize()


def _search(format, **options):
    return lambda folder: model(folder).quantize(format, calibration=folder / "importance.safetensors", **options)


JOBS = {
    "cast": lambda folder: model(folder).cast("float16"),
    "fp8": _quantize("fp8"),
    "fp8-block and back": _there_and_back("fp8-block"),
    "fp8-grok and back": _there_and_back("fp8-grok"),
    "mxfp4 and back": _there_and_back("mxfp4"),
    "nvfp4": _quantize("nvfp4"),
    "nvfp4 and back": _there_and_back("nvfp4"),
    "nf4 and back": _there_and_back("nf4", double_quant=True),
    "nf4-nemo": lambda folder: model(folder).fake_quantize("nf4-nemo"),
    "int4": _quantize("int4"),
    "int4 by search": _search("int4"),
    "mxfp4 by search": _search("mxfp4"),
    "W4A4 by search": _search("nvfp4", activations=True),
    "int8 and back": _there_and_back("int8"),
    "dora": lambda folder: model(folder).lora_merge(folder / "dora"),
    "lora into fp8": lambda folder: model(folder).quantize("fp8-block").lora_merge(folder / "lora"),
    "lora into int4": lambda folder: model(folder).quantize("int4").lora_merge(folder / "lora"),
    "whole chain": lambda folder: (
        model(folder).quantize("fp8").dequantize().lora_merge(folder / "lora").quantize("nvfp4").add_draft_head()
    ),
}


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
