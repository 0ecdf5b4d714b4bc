"""Multi-token layers both ways, against llama.cpp's drafts, its converter and its quantizer."""

import functools
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.namings.gguf.multi_token import LAYOUTS
from tests import llama_cpp
from tests.containers.gguf import models
from tests.containers.gguf.models import IDS, distance, sampled
from tests.containers.gguf.sweep import TOLERANCE
from tests.containers.gguf.tiny import recent
from tests.settings_judge import random_model
from tests.support import read_config, read_tensors, write_checkpoint

FULL, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"


class Published(NamedTuple):
    """How a model type's checkpoints hold a multi-token layer that follows three main layers."""

    longer: dict = {}  # noqa: RUF012
    """The settings of a model whose fourth layer is of that layer's kind."""
    decoder: str = "model.layers.3."
    prefix: str = "model.layers.3."
    own: tuple = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    head: str | None = None
    count: str = "num_nextn_predict_layers"
    padded: tuple = ()
    takes_normed_states: bool = True


_QWEN = Published(
    {"layer_types": [LINEAR, LINEAR, FULL, FULL]},
    "mtp.layers.0.",
    "mtp.",
    ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    count="mtp_num_hidden_layers",
)
_FINAL = ("enorm", "hnorm", "eh_proj", "final_layernorm")
_OWN_HEAD = Published(head="shared_head.head")
PUBLISHED = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "glm4_moe": _OWN_HEAD,
    "deepseek_v3": _OWN_HEAD,
    "glm4_moe_lite": _OWN_HEAD,
    # llama.cpp drafts without the indexer.
    "deepseek_v32": _OWN_HEAD._replace(longer={"index_topk": 64}),
    "glm_moe_dsa": Published({"index_topk": 64, "indexer_types": ["full", "shared", "full", "full"]}),
    "hy_v3": Published(own=_FINAL),
    "bailing_hybrid": Published(
        {
            "layer_types": [LINEAR, LINEAR, FULL, FULL],
            "expert_swiglu_limit_list": [0.0, 0.0, 0.7, 0.0],
            "share_expert_swiglu_limit_list": [0.0, 0.5, 0.0, 0.0],
        },
        own=_FINAL,
    ),
    "step3p7": Published(
        {
            "layer_types": [FULL, SLIDING, SLIDING, SLIDING],
            "mlp_layer_types": ["dense", "sparse", "sparse", "dense"],
            "swiglu_limits": [0.0, 0.0, 0.7, 0.0],
            "swiglu_limits_shared": [0.9, 0.0, 0.5, 0.6],
        },
        own=("enorm", "hnorm", "eh_proj", "transformer.shared_head.norm"),
        head="transformer.shared_head.output",
        padded=("layer_types", "mlp_layer_types", "swiglu_limits", "swiglu_limits_shared"),
        takes_normed_states=False,
    ),
}
_IN_THE_OLDER_BUILD = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe", "glm4_moe")
_SAMPLE = ("qwen3_5_moe", "glm4_moe", "step3p7")
SOME_TYPES = pytest.mark.parametrize("model_type", sampled(PUBLISHED, *_SAMPLE))


def drafted(model, layout):
    """Runs a model's fourth layer by the published formula. Returns its new weights by name, and its logits."""
    decoder = model.get_decoder()
    width = decoder.config.hidden_size
    generator = torch.Generator().manual_seed(1)
    norms = [type(decoder.norm)(width, eps=decoder.config.rms_norm_eps) for _ in range(3)]
    for norm in norms:
        norm.weight += torch.randn(width, generator=generator) * 0.3
    projection = torch.randn(width, 2 * width, generator=generator) * 0.1
    own = dict(zip(layout.own, (norms[0].weight, norms[1].weight, projection, norms[2].weight), strict=True))
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    if layout.head:
        embedding, head = own["embed_tokens"], own[layout.head] = embedding.flip(0), head.flip(0)

    def joined(layer, arguments):
        states = decoder.norm(arguments[0]) if layout.takes_normed_states else arguments[0]
        following = embedding[torch.tensor([[*IDS[1:], 0]])]
        return torch.cat([norms[0](following), norms[1](states)], -1) @ projection.T, *arguments[1:]

    outputs = []
    decoder.layers[3].register_forward_pre_hook(joined)
    decoder.layers[3].register_forward_hook(lambda layer, arguments, output: outputs.append(output))
    model(input_ids=torch.tensor([IDS]), use_cache=False)
    states = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    logits = (norms[2](states) @ head.T)[0, :-1].numpy()
    return {f"{layout.prefix}{name}.weight": tensor.detach() for name, tensor in own.items()}, logits


def write_model(folder, model_type, *, fused=False, **changes):
    """Writes three layers and a multi-token layer. Returns the names of the latter's weights, and its logits."""
    layout = PUBLISHED[model_type]
    model = random_model(models.config_of(model_type, num_hidden_layers=4, **layout.longer, **changes))
    model.save_pretrained(folder, save_original_format=not fused)
    with torch.no_grad():
        own, logits = drafted(model, layout)
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        _, is_last, leaf = name.partition("layers.3.")
        (own if is_last else tensors)[layout.decoder + leaf if is_last else name] = tensor
    config = read_config(folder)
    text = config.get("text_config", config)
    text.pop("per_layer_config", None)
    text.pop("num_mtp_layers", None)
    lists = [key for key in text if key.endswith(("_types", "_list")) and text[key] and key not in layout.padded]
    text |= {key: text[key][:3] for key in lists} | {"num_hidden_layers": 3, layout.count: 1}
    models.add_tokenizer(write_checkpoint(folder, tensors | own, config))
    return list(own), logits


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    @functools.cache
    def run(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        names, logits = write_model(folder / "source", model_type)
        source = Checkpoint.open(folder / "source")
        if model_type in models.WRAPPERS:
            source = source.drop("re:.*(vis|vit_).*")
        source.save(folder / "m.gguf")
        source.drop(*names).save(folder / "main.gguf")
        return folder, names, logits

    return run


def test_every_layout_has_a_model_here():
    assert {models.WRAPPERS.get(name, [name])[0] for name in PUBLISHED} == LAYOUTS.keys()


@pytest.mark.parametrize("model_type", sampled(PUBLISHED, *_SAMPLE, "qwen3_next", "deepseek_v3", "bailing_hybrid"))
def test_llama_cpp_drafts_by_the_published_formula_and_runs_the_main_model_as_before(convert, model_type):
    folder, _, expected = convert(model_type)
    (found,) = llama_cpp.draft_logits(folder / "m.gguf", IDS)
    assert distance(found, expected) < TOLERANCE
    main = llama_cpp.logits(folder / "main.gguf", IDS)
    np.testing.assert_array_equal(llama_cpp.logits(folder / "m.gguf", IDS), main)
    if model_type not in _IN_THE_OLDER_BUILD:
        with pytest.raises(llama_cpp.LoadError):
            llama_cpp.logits(folder / "m.gguf", IDS, llama_cpp.PREFIX)
    else:
        older = (llama_cpp.logits(folder / name, IDS, llama_cpp.PREFIX) for name in ("m.gguf", "main.gguf"))
        np.testing.assert_array_equal(*older)


@SOME_TYPES
@pytest.mark.filterwarnings("ignore:.*was not compared")
def test_they_come_back_under_their_published_names(convert, model_type, tmp_path):
    folder, names, _ = convert(model_type)
    opened = Checkpoint.open(folder / "m.gguf")
    assert opened.verify(folder / "source", max_error=1e-6)
    opened.save(tmp_path / "back")
    config = read_config(tmp_path / "back")
    assert config.get("text_config", config)[PUBLISHED[model_type].count] == 1
    expected, found = read_tensors(folder / "source"), read_tensors(tmp_path / "back")
    for name in names:
        torch.testing.assert_close(found[name.replace("attention.o_proj", "attention.dense")], expected[name])
    Checkpoint.open(tmp_path / "back").save(tmp_path / "again.gguf")
    again, first = (llama_cpp.draft_logits(path, IDS)[0] for path in (tmp_path / "again.gguf", folder / "m.gguf"))
    assert distance(again, first) < 1e-5
    assert models.config_from(config).get_text_config().num_hidden_layers == 3

    changed = expected | {names[0]: expected[names[0]] + 1}
    assert not opened.verify(
        write_checkpoint(tmp_path / "changed", changed, read_config(folder / "source")), max_error=1e-6
    )


# The converter leaves DeepSeek-V3's out.
@pytest.mark.parametrize("model_type", sampled([name for name in PUBLISHED if name != "deepseek_v3"], *_SAMPLE))
def test_the_converter_writes_the_same_blocks(convert, model_type, tmp_path):
    folder, _, _ = convert(model_type)
    source, published = tmp_path / "source", {}
    if model_class := recent.CONVERTED_FROM_THE_WAY_BACK.get(model_type):
        Checkpoint.open(folder / "m.gguf").save(source)
        published = {"architectures": [model_class], "model_type": "unknown"}
    else:
        shutil.copytree(folder / "source", source)
    config = models.as_published(read_config(source)) | published
    if model_type == "step3p7":
        config["text_config"] |= {"partial_rotary_factors": [0.5, 1.0, 1.0, 1.0]}
    (source / "config.json").write_text(json.dumps(config))
    theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf", multi_token=True)
    (keys, found), (expected_keys, expected) = llama_cpp.read(folder / "m.gguf"), llama_cpp.read(theirs)
    assert found.keys() == expected.keys()
    for name in (name for name in expected if name.startswith("blk.3.")):
        assert found[name][:2] == expected[name][:2], name
        np.testing.assert_array_equal(found[name][2], expected[name][2])
    main_keys = llama_cpp.read(folder / "main.gguf")[0]
    changed = {key: value for key, value in keys.items() if main_keys.get(key) != value and "lazyckpt" not in key}
    assert changed == {key: expected_keys[key] for key in changed}
    assert {key.partition(".")[2] for key in changed} >= {"block_count", "nextn_predict_layers"}
    assert Checkpoint.open(theirs).verify(folder / "m.gguf", max_error=1e-5)


def test_fused_experts_and_a_config_that_counts_none_give_the_same_drafts(convert, tmp_path):
    write_model(tmp_path / "source", "qwen3_5_moe", fused=True)
    assert "mtp.layers.0.mlp.experts.gate_up_proj" in read_tensors(tmp_path / "source")
    config = read_config(tmp_path / "source")
    del config["text_config"]["mtp_num_hidden_layers"]
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    source = Checkpoint.open(tmp_path / "source").text_only()
    source.save(tmp_path / "m.gguf")
    assert distance(llama_cpp.draft_logits(tmp_path / "m.gguf", IDS)[0], convert("qwen3_5_moe")[2]) < TOLERANCE
    source.quantize("q8_0").save(tmp_path / "q.gguf")
    assert Checkpoint.open(tmp_path / "q.gguf").verify(source, max_error=0.02)


def test_a_config_that_counts_layers_which_the_files_lack_adds_no_block(convert, tmp_path):
    folder, names, _ = convert("glm4_moe")
    tensors = {name: tensor for name, tensor in read_tensors(folder / "source").items() if name not in names}
    source = models.add_tokenizer(write_checkpoint(tmp_path / "source", tensors, read_config(folder / "source")))
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    keys = llama_cpp.read(tmp_path / "m.gguf")[0]
    assert keys["glm4moe.block_count"] == 3
    assert "glm4moe.nextn_predict_layers" not in keys


@pytest.mark.parametrize(
    ("model_type", "lost", "pattern"), [("glm4_moe", "hnorm", "layers.3"), ("qwen3_next", "mtp.fc", "mtp")]
)
def test_a_partial_layer_is_refused_with_a_remedy_that_works(convert, model_type, lost, pattern, tmp_path):
    folder, _, _ = convert(model_type)
    partial = Checkpoint.open(folder / "source").drop(lost)
    with pytest.raises(RefusedError, match=rf"multi-token layers lack \S*{lost}.*\(--drop {pattern}\)"):
        partial.save(tmp_path / "m.gguf")
    partial.drop(pattern).save(tmp_path / "m.gguf")
    assert llama_cpp.read(tmp_path / "m.gguf")[1].keys() == llama_cpp.read(folder / "main.gguf")[1].keys()


def with_second_layer(folder, names, old, new, target):
    tensors = read_tensors(folder / "source")
    tensors |= {name.replace(old, new): tensors[name].clone() for name in names}
    config = read_config(folder / "source") | {"num_nextn_predict_layers": 2}
    return Checkpoint.open(models.add_tokenizer(write_checkpoint(target, tensors, config)))


def test_only_as_many_layers_are_written_as_llama_cpp_drafts_with(convert, tmp_path):
    folder, names, expected = convert("glm4_moe")
    with pytest.warns(LazyCkptWarning, match=r"leaves out model\.layers\.4\..*multi-token"):
        with_second_layer(folder, names, "layers.3", "layers.4", tmp_path / "glm").save(tmp_path / "glm.gguf")
    assert [distance(one, expected) < TOLERANCE for one in llama_cpp.draft_logits(tmp_path / "glm.gguf", IDS)] == [True]

    folder, names, expected = convert("hy_v3")
    source = with_second_layer(folder, names, "layers.3", "layers.4", tmp_path / "hy")
    source.save(tmp_path / "m.gguf")
    assert [distance(one, expected) < TOLERANCE for one in llama_cpp.draft_logits(tmp_path / "m.gguf", IDS)] == [
        True
    ] * 2
    assert Checkpoint.open(tmp_path / "m.gguf").verify(source, max_error=1e-6)


def test_they_follow_keep_layers_and_lora_merge(convert, tmp_path):
    folder, names, _ = convert("glm4_moe")
    factors = {"lora_A": torch.ones(2, 64), "lora_B": torch.ones(128, 2)}
    adapter = {f"base_model.model.model.layers.1.self_attn.q_proj.{name}.weight": one for name, one in factors.items()}
    write_checkpoint(tmp_path / "lora", adapter)
    (tmp_path / "lora/model.safetensors").rename(tmp_path / "lora/adapter_model.safetensors")
    (tmp_path / "lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    Checkpoint.open(folder / "m.gguf").lora_merge(tmp_path / "lora").keep_layers([0, 1]).save(tmp_path / "m.gguf")
    found, expected = Checkpoint.open(tmp_path / "m.gguf"), read_tensors(folder / "source")
    for name in names:
        assert torch.equal(found[name.replace("layers.3", "layers.2")].torch(), expected[name])
    assert len(llama_cpp.draft_logits(tmp_path / "m.gguf", IDS)) == 1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows are whole blocks of every type, with its GGUF, and a calibration of its main layers."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    write_model(folder / "source", "glm4_moe", **sizes, n_routed_experts=4, num_experts_per_tok=2, n_shared_experts=1)
    source = Checkpoint.open(folder / "source")
    source.save(folder / "m.gguf")
    calibration = source.drop("layers.3").calibrate([models.PROSE], samples=2, length=64)
    calibration.save(folder / "calibration.safetensors")
    calibration.save(folder / "imatrix.gguf")
    return folder


@pytest.mark.parametrize(
    ("mix", "calibration"),
    [("q4_k_m", None), ("q3_k_m", "calibration.safetensors"), ("q2_k_s", "imatrix.gguf"), ("iq2_xs", "imatrix.gguf")],
)
def test_they_get_the_types_of_llama_quantize_or_one_that_needs_no_importance(wide, mix, calibration, tmp_path):
    options = ["--imatrix", wide / "imatrix.gguf"] if calibration else []
    assert not [name for name in llama_cpp.read(wide / "imatrix.gguf")[1] if name.startswith("blk.3.")]
    expected, _ = llama_cpp.planned_types(wide / "m.gguf", mix, *options)
    expected |= {name: "q2_k" for name, kind in expected.items() if name.startswith("blk.3.") and kind == "iq2_xs"}
    source = Checkpoint.open(wide / "source")
    source.quantize(mix, calibration=calibration and wide / calibration).save(tmp_path / "q.gguf")
    assert {name: kind.lower() for name, (kind, *_) in llama_cpp.read(tmp_path / "q.gguf")[1].items()} == expected
    found, dense = (Checkpoint.open(tmp_path / "q.gguf").dequantize("float32"), source)
    name = "model.layers.3.eh_proj.weight"
    assert distance(found[name].torch().numpy(), dense[name].torch().numpy()) < 0.35


def test_an_imatrix_has_flat_entries_for_them_and_still_serves_without_them(convert, tmp_path):
    folder, _, _ = convert("qwen3_5_text")
    source, imatrix = Checkpoint.open(folder / "source"), tmp_path / "imatrix.gguf"
    source.calibrate([models.PROSE], samples=2, length=64).save(imatrix)
    entries = {name: data for name, (*_, data) in llama_cpp.read(imatrix)[1].items() if name.startswith("blk.3.")}
    matrices = [name for name, (_, shape, _) in llama_cpp.read(folder / "m.gguf")[1].items() if len(shape) > 1]
    assert entries.keys() >= {f"{name}.in_sum2" for name in matrices if name.startswith("blk.3.")}
    assert all((data == 1).all() for data in entries.values())
    for name, model in {"whole": source, "main": source.drop("mtp")}.items():
        model.quantize("q4_0", calibration=imatrix).save(tmp_path / f"{name}.gguf")
        assert Checkpoint.open(tmp_path / f"{name}.gguf").verify(model, max_error=0.15)


def test_a_file_without_them_is_compared_with_the_main_model(convert):
    folder, _, _ = convert("glm4_moe")
    comparison = Checkpoint.open(folder / "main.gguf").verify(folder / "source", max_error=1e-6)
    assert comparison
    assert "no multi-token layers" in comparison.warnings[0]
