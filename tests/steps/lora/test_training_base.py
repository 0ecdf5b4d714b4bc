"""An adapter that was trained on 4-bit weights belongs on those."""

import pytest

from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PAIR, write_adapter

QLORA = "unsloth/Llama-3.2-1B-unsloth-bnb-4bit"


def merged(base, tmp_path, trained_on=QLORA):
    return base.lora_merge(write_adapter(tmp_path / "adapter", PAIR, base_model_name_or_path=trained_on))


@pytest.mark.parametrize(
    "name",
    [
        QLORA,
        "org/Llama-2-7B-GPTQ",
        "org/Qwen2.5-7B-Instruct-AWQ",
        "/home/someone/llama_nf4/",
        "/home/someone/.cache/huggingface/hub/models--org--llama-bnb-4bit/snapshots/0123",
    ],
)
def test_an_unrounded_base_is_refused(llama, tmp_path, name):
    job = merged(Checkpoint.open(llama), tmp_path, name)
    with pytest.raises(RefusedError, match=r"not rounded.*--fake-quantize nf4.*--allow wrong-base") as refusal:
        job.save(tmp_path / "out")
    assert "someone" not in str(refusal.value) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", [None, "org/llama-34bit", "org/llama-GPTQ-Int8", "/data/4bit/llama", "org/gemma-4b-it"]
)
def test_other_names_say_nothing_of_rounding(llama, tmp_path, name):
    assert merged(Checkpoint.open(llama), tmp_path, name).explain().warnings == []


ROUNDED = {
    "quantized": lambda base: base.quantize("nf4", target="transformers"),
    "dequantized": lambda base: base.quantize("int4").dequantize(),
    "fake": lambda base: base.fake_quantize("nf4", double_quant=True),
    "fake, as NeMo does it": lambda base: base.fake_quantize("nf4-nemo").cast("float32"),
}


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("kind", ROUNDED)
def test_a_rounded_base_needs_no_flag(llama, tmp_path, kind, is_saved):
    base = ROUNDED[kind](Checkpoint.open(llama))
    if is_saved:
        base.save(tmp_path / "base")
        base = Checkpoint.open(tmp_path / "base")
    assert merged(base, tmp_path).save(tmp_path / "out").measurements[-1]["delta_survived"] > 0.9


def test_rounding_other_weights_than_the_adapters_does_not_count(llama, tmp_path):
    with pytest.raises(RefusedError, match="--allow wrong-base"):
        merged(Checkpoint.open(llama).fake_quantize("nf4", include="mlp"), tmp_path).explain()
