"""A sample of the sweep: one architecture for each way in which loading goes wrong, and some that load."""

import pytest

from tests.loaders.transformers.sweep import LOADS, REFUSED, results_for

FAILS = "fails"
WRONG = "loads wrongly"

# What transformers does with the output of a job that has no target.
SAMPLE = {
    "llama": {"fp8": LOADS, "int4": LOADS, "nf4": LOADS, "fp8-block": LOADS, "nvfp4": LOADS, "fp8-grok": WRONG},
    "mixtral": {"fp8": LOADS, "int4": LOADS, "nf4": LOADS, "nvfp4": WRONG},
    "gemma3": {"fp8": LOADS, "int4": LOADS, "nf4": LOADS},
    "llama4": {"int4": LOADS},
    "t5": {"fp8": LOADS, "int4": LOADS},
    "whisper": {"fp8": LOADS},
    "falcon": {"fp8": LOADS, "int4": LOADS, "nf4": REFUSED},
    "deepseek_v4": {"fp8": LOADS, "nf4": LOADS},
    "nomic_bert": {"fp8": LOADS, "int4": LOADS, "nf4": LOADS, "mxfp4": LOADS},
    "gpt2": {"fp8": REFUSED, "nf4": LOADS},
    "mamba": {"int4": LOADS},
    "rwkv": {"nf4": LOADS},
    "olmo_hybrid": {"int4": FAILS},
    "dinov2": {"fp8": FAILS, "nf4": LOADS},
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_each_output_loads_or_was_warned_of_and_check_agrees(tmp_path, model_type):
    expected = SAMPLE[model_type]
    results = list(results_for(model_type, list(expected), tmp_path))
    assert [result for result in results if result.fault] == []
    assert {result.format: result.outcome for result in results if result.target is None} == expected
    targeted = {result.format: result.outcome for result in results if result.target}
    assert targeted == {format: LOADS if outcome == LOADS else REFUSED for format, outcome in expected.items()}


def test_llama_4_in_nf4_loads_since_vllm_which_cannot_read_nf4_has_no_say(tmp_path):
    untargeted, targeted = results_for("llama4", ["nf4"], tmp_path)
    assert (untargeted.outcome, untargeted.fault) == (LOADS, None)
    assert (targeted.outcome, targeted.fault) == (LOADS, None)
