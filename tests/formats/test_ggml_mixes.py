"""The choice of types from a GGUF's keys and shapes alone, against llama-quantize on generated files."""

import re

import numpy as np
import pytest

from lazyckpt import RefusedError
from lazyckpt.formats.ggml_mixes import MIXES, choose_types, needs_importance
from tests import llama_cpp
from tests.containers.gguf.models import sampled
from tests.formats.imatrix_files import write_imatrix

_ATTENTION = ["attn_q", "attn_k", "attn_v", "attn_output"]
_DENSE = ["ffn_gate", "ffn_up", "ffn_down"]
_EXPERTS = [f"{name}_{kind}" for name in _DENSE for kind in ("exps", "shexp")]
_STATE_SPACE = {f"ssm.{key}": 4 for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank")}


def _heads(queries, keys):
    return {"attention.head_count": queries, "attention.head_count_kv": keys}


def _experts(count):
    return {"expert_count": count, "expert_used_count": 2}


# Each has an architecture, its keys, the matrices of each layer in turn, and those outside the layers.
MODELS = {
    "falcon": ("falcon", {"block_count": 33, **_heads(8, 1)}, [["attn_qkv", "attn_output", *_DENSE[1:]]], ["output"]),
    "no attention": ("mamba", {"block_count": 3, **_STATE_SPACE}, [["ssm_in", "ssm_out"]], []),
    "heads by layer": (
        "deci",
        {"block_count": 80, **_heads([8, 0] * 40, [2, 0] * 40)},
        [[*_ATTENTION, *_DENSE], []],
        ["output"],
    ),
    "attention comes later": (
        "jamba",
        {"block_count": 18, **_heads(8, [0, 1] * 9), **_STATE_SPACE, **_experts(4)},
        [["ssm_in", *_DENSE], [*_ATTENTION, *_EXPERTS]],
        [],
    ),
    "eight shared experts": ("llama", {"block_count": 17, **_heads(8, 8), **_experts(8)}, [_ATTENTION + _EXPERTS], []),
    "latent attention": (
        "llama",
        {"block_count": 16, "attention.head_count": 8, **_experts(16)},
        [["attn_q_a", "attn_kv_b", "attn_v_b", "attn_output", "ffn_gate_up_exps", "ffn_down_exps"]],
        ["output"],
    ),
    "embeddings by layer": ("qwen2", {"block_count": 80, **_heads(8, 4)}, [["attn_v"]], ["per_layer_token_embd"]),
    "and a head": ("olmo", {"block_count": 9, **_heads(8, 2)}, [_DENSE], ["per_layer_token_embd", "output"]),
}


def write_hollow(path, architecture, keys, layers, outer):
    """Writes a GGUF with tiny matrices of zeros, and returns their shapes. Some rows are no whole blocks."""
    names = ["token_embd", *outer]
    names += [f"blk.{layer}.{name}" for layer in range(keys["block_count"]) for name in layers[layer % len(layers)]]
    shapes = {}
    for name in names:
        columns = 96 if name.startswith("blk.4.") else 256
        shapes[f"{name}.weight"] = (2, 2, columns) if name.endswith(("exps", "v_b")) else (2, columns)
    writer = llama_cpp.gguf().GGUFWriter(path, architecture)
    epsilons = {f"attention.layer_norm{kind}_epsilon": 1e-5 for kind in ("", "_rms")}
    for key, value in ({"context_length": 64, "embedding_length": 256} | epsilons | keys).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return shapes


def assert_chooses_as_llama_quantize(folder, architecture, keys, layers, outer):
    shapes = write_hollow(folder / "dense.gguf", architecture, keys, layers, outer)
    imatrix = write_imatrix(folder / "imatrix.gguf", folder / "dense.gguf")
    for mix in MIXES.values():
        for options in ([], ["--imatrix", imatrix]) if re.match(r"iq3_xxs|iq4|q[45]_0", mix.name) else ([],):
            chosen = choose_types(mix, architecture, keys, shapes, has_importance=bool(options))
            expected, is_refused = llama_cpp.planned_types(folder / "dense.gguf", mix.name, *options)
            assert {name: kind.name for name, (_, kind) in chosen.items()} == expected, mix.name
            is_needed = any(needs_importance(mix, name, kind) for name, (_, kind) in chosen.items())
            assert (is_needed and not options) == is_refused, mix.name


@pytest.mark.parametrize("model", sampled(MODELS, "falcon", "attention comes later"))
def test_types_and_the_need_for_an_imatrix_are_llama_quantizes(model, tmp_path):
    assert_chooses_as_llama_quantize(tmp_path, *MODELS[model])


def test_a_count_that_is_no_number_is_refused():
    with pytest.raises(RefusedError, match="block_count: expected a whole number, found str"):
        choose_types(MIXES["q4_0"], "llama", {"block_count": "many"}, {}, has_importance=False)
