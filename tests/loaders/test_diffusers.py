"""A diffusers model gets a verdict of its own."""

import warnings

import pytest

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from tests.support import llama_tensors, weights, write_checkpoint

INNER = "single_transformer_blocks.0.proj_out.weight"
DENOISER = {
    "transformer_blocks.0.attn.to_q.weight": weights(128, 128),
    INNER: weights(128, 128, seed=1),
    "proj_out.weight": weights(64, 128, seed=2),
}
CONFIG = {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.43.0"}


@pytest.fixture
def denoiser(tmp_path):
    return Checkpoint.open(write_checkpoint(tmp_path / "denoiser", DENOISER, CONFIG))


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "fp8-grok", "int8", "int4", "mxfp4", "nvfp4"])
def test_a_format_that_diffusers_lacks_is_refused_without_a_word_on_transformers(denoiser, tmp_path, format):
    if format != "fp8-grok":  # That names Grok's own code as its loader.
        with pytest.raises(HazardError, match="diffusers refuses"):
            denoiser.quantize(format).save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning) as caught:
        report = denoiser.quantize(format).save(tmp_path / "out", allow="unloadable")
    (said,) = {str(warning.message) for warning in caught}
    assert said.startswith("diffusers") and "use nf4" in said
    assert "transformers" not in str(report)
    check = Checkpoint.open(tmp_path / "out").check()
    assert not check
    assert check.loaders["diffusers"] == ("loads wrongly" if format == "fp8-grok" else "fails")
    with pytest.raises(RefusedError, match="The target is diffusers"):
        denoiser.quantize(format, target="diffusers")


def test_nf4_spares_a_layer_that_diffusers_would_skip_by_its_last_name(denoiser):
    with pytest.warns(LazyCkptWarning, match="left dense"):
        quantized = denoiser.quantize("nf4")
    assert "diffusers cannot tell it from" in quantized.explain().left_alone[INNER]
    assert quantized.check().loaders["diffusers"] == "loads"


def test_in_a_pipeline_each_component_has_its_own_loader(tmp_path):
    write_checkpoint(tmp_path / "transformer", DENOISER, CONFIG)
    write_checkpoint(tmp_path / "text_encoder", *llama_tensors())
    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    pipeline = Checkpoint.open(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyCkptWarning)
        assert pipeline.quantize("fp8", include="text_encoder/*_proj").check()
    check = pipeline.quantize("fp8", include="transformer/*.to_q").check()
    assert "diffusers refuses" in str(check)
    assert not check and check.loaders["transformers"] == "loads"


def test_other_models_hear_nothing_of_diffusers(llama):
    assert list(Checkpoint.open(llama).check().loaders) == ["transformers", "vllm"]
