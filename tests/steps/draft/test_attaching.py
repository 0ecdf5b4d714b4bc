"""`weights=`: a trained head is checked against the base, and keeps its values."""

import contextlib
import os
import pickle
import zipfile
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PREFIX, pair, write_adapter
from tests.support import assert_same_bits, computed, read_config, read_files, read_tensors, weights, write_checkpoint

AUX = "eagle_aux_hidden_state_layer_ids"
IDS = torch.arange(2, 96, 3)


def specforge_head():
    """As the EAGLE authors' code and SpecForge save one: `midlayer`, float16, and no embedding."""
    shapes = {"fc": (64, 192), "norm": (64,), "lm_head": (32, 64), "midlayer.self_attn.o_proj": (64, 64)}
    shapes |= {f"midlayer.self_attn.{name}_proj": (64, 128) for name in "qkv"}
    shapes |= {"midlayer.mlp.gate_proj": (40, 64), "midlayer.mlp.up_proj": (40, 64), "midlayer.mlp.down_proj": (64, 40)}
    shapes |= {f"midlayer.{name}": (64,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
    tensors = {
        f"{name}.weight": weights(*shape, seed=seed, dtype=torch.float16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    tensors |= {"d2t": IDS - torch.arange(32), "t2d": torch.arange(96) % 3 == 2}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 64, "intermediate_size": 40}
    return tensors, config | {
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
        "vocab_size": 96,
        "draft_vocab_size": 32,
    }


def write_head(folder, tensors=None, **changes):
    stored, config = specforge_head()
    stored = {name: value for name, value in (stored | (tensors or {})).items() if value is not None}
    return write_checkpoint(folder, stored, config | changes)


@pytest.mark.parametrize("missing", [None, "d2t", "t2d"])
def test_a_head_keeps_its_values_and_its_own_rope(make_base, tmp_path, missing):
    base = make_base(rope_theta=5e5)
    trained = write_head(tmp_path / "head", {missing: None})
    report = Checkpoint.open(base).add_draft_head(weights=trained).save(tmp_path / "out")
    expected = {name.replace("midlayer", "layers.0"): value for name, value in specforge_head()[0].items()}
    expected["embed_tokens.weight"] = read_tensors(base)["model.embed_tokens.weight"].half()
    assert_same_bits(read_tensors(tmp_path / "out/draft"), expected)
    config = read_config(tmp_path / "out/draft")
    assert (config["rope_theta"], config["head_dim"], config[AUX]) == (10000, 8, [2, 4, 5])
    assert report.to_dict()["steps"][0]["other_inputs"].keys() == read_tensors(trained).keys()
    assert "must be trained" not in str(report)


def test_a_head_saved_by_torch_is_attached(base, tmp_path):
    trained = write_head(tmp_path / "head")
    expected = computed(Checkpoint.open(base).add_draft_head(weights=trained))
    (trained / "model.safetensors").unlink()
    torch.save(specforge_head()[0], trained / "pytorch_model.bin")
    assert_same_bits(computed(Checkpoint.open(base).add_draft_head(weights=trained)), expected)


def test_a_quantized_head_is_attached_dense(base, tmp_path):
    quantized = Checkpoint.open(write_head(tmp_path / "head")).quantize("fp8")
    attached = Checkpoint.open(base).add_draft_head(weights=quantized, layout="alone")
    expected = Checkpoint.open(base).add_draft_head(weights=quantized.dequantize(), layout="alone")
    assert_same_bits(computed(attached), computed(expected))
    assert attached.config == expected.config


@pytest.mark.parametrize("layout", ["subfolder", "modelopt"])
def test_a_trained_head_replaces_the_new_one(base, tmp_path, layout):
    trained = write_head(tmp_path / "head")
    Checkpoint.open(base).add_draft_head(layout=layout, num_hidden_layers=2).save(tmp_path / "new")
    replaced = Checkpoint.open(tmp_path / "new").add_draft_head(weights=trained)
    assert_same_bits(computed(replaced), computed(Checkpoint.open(base).add_draft_head(weights=trained, layout=layout)))
    assert "replaces the head" in str(replaced.explain())


@pytest.mark.parametrize("options", [{}, {"draft_vocab": [3, 50, 51]}])
def test_a_head_goes_to_modelopts_layout_and_back(make_base, tmp_path, options):
    source = Checkpoint.open(make_base(rope_theta=300.0, rope_scaling={"rope_type": "linear", "factor": 2.0}))
    source.add_draft_head(layout="modelopt", **options).save(tmp_path / "embedded")
    expected = source.add_draft_head(layout="alone", **options)
    found = Checkpoint.open(tmp_path / "embedded").add_draft_head(layout="alone")
    assert_same_bits(computed(found), computed(expected))
    assert found.config == expected.config


def test_an_output_over_the_trained_head_is_refused(base, tmp_path):
    trained = write_head(tmp_path / "head")
    with pytest.raises(RefusedError):
        Checkpoint.open(base).add_draft_head(weights=trained).save(trained, overwrite=True)
    assert_same_bits(read_tensors(trained), specforge_head()[0])


def test_a_head_without_a_config_is_taken_to_match_its_base(base, tmp_path):
    new = Checkpoint.open(base).add_draft_head(layout="alone", seed=3)
    found = Checkpoint.open(base).add_draft_head(weights=write_checkpoint(tmp_path, computed(new)), layout="alone")
    with pytest.raises(RefusedError, match=r"has no config.*draft-mismatch"):
        found.explain()
    assert_same_bits(computed(found), computed(new))
    assert found.config == new.config


def test_a_head_with_more_tensors_keeps_them_and_its_own_config(base, tmp_path):
    extra = {"midlayer.self_attn.q_norm.weight": weights(8)}
    trained = write_head(tmp_path / "head", extra, model_type="qwen3")
    found = Checkpoint.open(base).add_draft_head(weights=trained, layout="alone")
    assert found.config == read_config(trained) and "layers.0.self_attn.q_norm.weight" in found


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"hidden_size": 128}, {}, "hidden_size 128, and the base 64"),
        ({"vocab_size": 100}, {}, "vocab_size 100, and the base 96"),
        ({"num_key_value_heads": 2}, {}, r"k_proj.weight is float16\[64, 128\]; expected floats of shape \[16, 128\]"),
        ({"tensors": {"norm.weight": None}}, {}, "lacks norm.weight"),
        ({"tensors": {"embed_tokens.weight": weights(90, 64)}}, {}, r"embed_tokens.weight is bfloat16\[90, 64\]"),
        ({"tensors": {"d2t": None, "t2d": None}}, {}, "no d2t"),
        ({"tensors": {"d2t": IDS, "t2d": None}}, {}, "expected the base's token ids"),
        ({"tensors": {"t2d": torch.arange(96) < 32}}, {}, "t2d does not mark"),
        ({"tensors": {"layers.0.hidden_norm.weight": weights(64)}}, {}, "two names for one layer"),
        ({AUX: [2, 16, 29]}, {}, "base has only 8"),
        ({AUX: [1, 3, 4], "eagle_config": {AUX: [1, 3, 4]}}, {}, "Say which"),
        ({}, {"aux_layers": [1, 2]}, "fc.weight"),
        ({}, {"seed": 1}, "shapes a new head"),
        ({"speculators_model_type": "dflash"}, {}, "another kind of draft head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(base, tmp_path, changes, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(base).add_draft_head(weights=write_head(tmp_path / "head", **changes), **options)


def test_a_model_given_as_the_head_is_refused(base):
    with pytest.raises(RefusedError, match="expected an EAGLE-3 head"):
        Checkpoint.open(base).add_draft_head(weights=base)


def test_another_modelopt_state_is_not_overwritten(base):
    torch.save({"modelopt_state_dict": [("quantize", {"config": {}, "metadata": {}})]}, base / "modelopt_state.pth")
    with pytest.raises(RefusedError, match="records quantize"):
        Checkpoint.open(base).add_draft_head(layout="modelopt")


def test_a_modelopt_state_runs_no_code(base, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(base / "modelopt_state.pth", "w") as archive:
        archive.writestr("state/data.pkl", pickle.dumps(MakesFolder(), 2))
    with pytest.raises(RefusedError, match=r"modelopt_state\.pth"):
        Checkpoint.open(base).add_draft_head(layout="modelopt")
    assert not (tmp_path / "ran").exists()


CONFIG_KEYS = st.sampled_from(
    [
        *specforge_head()[1],
        *("head_dim", "num_key_value_heads", "rope_theta", "rope_scaling", "rope_parameters", "rope_type", "yarn"),
        *("text_config", "transformer_layer_config", "eagle_config", "speculators_config", "verifier", AUX),
        *("factor", "full_attention", "layer_types", "auto_map", "norm_before_residual", "moe_intermediate_size"),
    ]
)
CONFIG_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 3, 8, 64, 96, 2**31 - 1, 10**400, 0.5, float("nan"), "", "yarn", "${.x}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CONFIG_KEYS, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    st.dictionaries(CONFIG_KEYS, CONFIG_VALUES, min_size=1, max_size=2),
    st.sampled_from(["base", "head"]),
    st.sampled_from(["subfolder", "modelopt"]),
)
def test_a_damaged_config_is_refused_or_harmless(base, tmp_path, changes, victim, layout):
    def opened(folder, damaged):
        model = Checkpoint.open(folder)._model
        root = model.root.with_config(model.root.config | changes) if damaged else model.root
        return Checkpoint(replace(model, components={"": root}))

    if not (tmp_path / "head").exists():
        write_head(tmp_path / "head")
    head = opened(tmp_path / "head", damaged=True) if victim == "head" else None
    with contextlib.suppress(RefusedError):
        result = opened(base, victim == "base").add_draft_head(weights=head, layout=layout)
        assert result["draft/fc.weight" if layout == "subfolder" else "eagle_module.fc.weight"].shape[0] == 64


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        {"use_sliding_window": True, "sliding_window": 64},
        {"logit_scale": 0.25},
    ],
)
def test_settings_that_a_plain_llama_layer_lacks_survive(base, tmp_path, settings):
    Checkpoint.open(base).add_draft_head(weights=write_head(tmp_path / "head", **settings)).save(tmp_path / "out")
    assert read_config(tmp_path / "out/draft").items() >= settings.items()


def test_a_head_alone_is_not_written_as_one_file(base, tmp_path):
    with pytest.raises(RefusedError, match="config that a draft head needs"):
        Checkpoint.open(base).add_draft_head(layout="alone").save(tmp_path / "head.safetensors")


def test_no_step_puts_a_local_path_into_any_output_file(base, tmp_path):
    (tmp_path / "ids.json").write_text("[1, 5, 7]")
    adapter = write_adapter(tmp_path / "adapter", pair(f"{PREFIX}model.layers.0.self_attn.q_proj", 64, 64))
    job = Checkpoint.open(base).lora_merge(adapter).add_draft_head(draft_vocab=str(tmp_path / "ids.json"))
    job.save(tmp_path / "first")
    Checkpoint.open(base).add_draft_head(weights=tmp_path / "first" / "draft").save(tmp_path / "second")
    for folder in ("first", "second"):
        leaks = [name for name, data in read_files(tmp_path / folder).items() if bytes(tmp_path.parent) in data]
        assert leaks == []
