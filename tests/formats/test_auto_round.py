"""AutoRound's format: packed and decoded by its own layers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lazyckpt import RefusedError
from tests.formats.integer_cases import opened
from tests.support import assert_same_bits, computed, write_checkpoint

GPTQ = "auto_round:auto_gptq"
PACKINGS = [
    *((packing, bits, 32) for packing in (GPTQ, "auto_round") for bits in range(2, 9)),
    (GPTQ, 4, -1),
    (GPTQ, 3, 128),
    ("auto_round:gptqmodel", 4, 32),
    ("auto_round:auto_awq", 4, 32),
]
MIXED = {"a": (4, 32), "b": (8, 32), "c.up": (2, 64), "d": (3, -1)}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Gives a layer's tensors, the weight that AutoRound computes with, and the weight before rounding."""
    cases = [(*case, False, 160) for case in PACKINGS] + [(GPTQ, *sizes, True, 256) for sizes in MIXED.values()]
    cases.append(("auto_round", 4, 32, True, 160))
    path = tmp_path_factory.mktemp("auto_round") / "layers.pt"
    script = Path(__file__).with_name("auto_round_layers.py")
    subprocess.run([sys.executable, "-P", script, path, json.dumps(cases)], check=True)
    layers = dict(zip(cases, torch.load(path), strict=True))

    def layer(name, *sizes, sym=False, inputs=160):
        parts, expected, original = layers[*sizes, sym, inputs]
        return {f"{name}.{part}": tensor for part, tensor in parts.items()}, expected, original

    return layer


def config(packing=GPTQ, bits=4, group_size=32, **others):
    entry = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": group_size}
    return {"quantization_config": entry | {"sym": False, "data_type": "int"} | others}


@pytest.mark.parametrize(("packing", "bits", "group_size"), PACKINGS)
def test_each_packing_decodes_as_in_auto_round(packing, bits, group_size, packed, tmp_path):
    tensors, expected, _ = packed("a", packing, bits, group_size)
    dense = opened(tmp_path, tensors, config(packing, bits, group_size)).dequantize("float16")
    assert_same_bits(computed(dense), {"a.weight": expected})
    assert_same_bits(dense["a.weight"][13:51, 45:150].torch(), expected[13:51, 45:150])
    assert "quantization_config" not in dense.config


def test_layers_have_their_own_widths_and_groups_and_verify(packed, tmp_path):
    made = {name: packed(name, GPTQ, *sizes, sym=True, inputs=256) for name, sizes in MIXED.items()}
    kept = {"e.weight": torch.randn(64, 256).half()}
    tensors = kept | {name: tensor for own, _, _ in made.values() for name, tensor in own.items()}
    extra = {"b": {"bits": 8}, r".*\.up.*": {"bits": 2, "group_size": 64}, "d": {"bits": 3, "group_size": -1}}
    source = opened(tmp_path / "in", tensors, config(sym=True, extra_config=extra | {"e": {"bits": 16}}))
    expected, originals = ({f"{name}.weight": one[index] for name, one in made.items()} for index in (1, 2))
    assert_same_bits(computed(source.dequantize("float16")), expected | kept)
    assert source.verify(write_checkpoint(tmp_path / "original", originals | kept, {}))
    swapped = originals | {"a.weight": originals["b.weight"].clone()}
    assert not source.verify(write_checkpoint(tmp_path / "other", swapped | kept, {}))


def test_zero_points_that_belie_the_packing_are_refused(packed, tmp_path):
    tensors, _, _ = packed("a", "auto_round", 4, 32, sym=True)
    with pytest.raises(RefusedError, match="each zero point should be 8"):
        opened(tmp_path / "in", tensors, config(sym=True)).dequantize().save(tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"packing": "auto_round:marlin"}, "packing_format 'auto_round:marlin'"),
        ({"packing": "auto_round:auto_awq"}, r"a\.qweight: expected"),
        ({"bits": 8}, "has 4 bits for each output"),
        ({"extra_config": {"a": {"bits": 2}}}, "has 4 bits for each output"),
        ({"extra_config": ["a"]}, "expected extra_config"),
        ({"group_size": 64}, "fit none"),
        ({"extra_config": {".*": {"group_size": 36}}}, "fit several"),
        ({"act_bits": 8}, "act_bits 8"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_other_variants_are_refused_by_name(change, named, packed, tmp_path):
    with pytest.raises(RefusedError, match=named):
        opened(tmp_path, packed("a", GPTQ, 4, 32)[0], config(**change)).dequantize()
