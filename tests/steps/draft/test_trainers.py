"""The head in the trainers that it is made for, and theirs in lazyckpt."""

import copy

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import assert_same_bits, load_model, logits, read_config, read_tensors

AUX = "eagle_aux_hidden_state_layer_ids"
TEXT = "The quick brown fox jumps over the lazy dog, and the dog does not mind at all."
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def modelopt():
    """Converts a model in place. Importing ModelOpt's checkpointing only affects folders with its state file."""
    import modelopt.torch.opt as mto
    import modelopt.torch.speculative as mtsp

    mto.enable_huggingface_checkpointing()

    def convert(model, architecture, **options):
        mode = {"eagle_architecture_config": architecture, "eagle_use_torch_compile": False, **options}
        return mtsp.convert(model, [("eagle", mode)])

    return convert


def test_check_still_asks_transformers_once_modelopts_checkpointing_is_on(modelopt, llama):
    check = Checkpoint.open(llama).check(target="transformers")
    assert check.loaders == {"transformers": "loads"} and check.tensors["missing"] == []


def in_modelopt(modelopt, base, draft):
    """Loads a head's folder strictly into ModelOpt, going by its config alone."""
    config = read_config(draft)
    sizes = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "num_hidden_layers")
    architecture = {key: config[key] for key in (*sizes, "rms_norm_eps", "draft_vocab_size")} | config["eagle_config"]
    rope = (config["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": config["rope_theta"]}
    model = load_model(base, dtype=torch.float32)
    modelopt(model, architecture | {"has_lm_head": True, "rope_scaling": rope}, eagle_export_rope_scaling={})
    tensors = {name: value for name, value in read_tensors(draft).items() if name not in ("embed_tokens.weight", "t2d")}
    model.eagle_module.load_state_dict(tensors, strict=True)
    return model


def modelopt_loss(model, tokens):
    ones = torch.ones_like(tokens)
    return model(input_ids=tokens, attention_mask=ones, labels=tokens, loss_mask=ones).loss


def modelopt_logits(model, tokens):
    """The first draft step's, for each token paired with the hidden states of the one before."""
    seen = []
    output = getattr(model.eagle_module, "lm_head", model.lm_head)
    hook = model.eagle_module.register_forward_hook(lambda module, inputs, result: seen.append(result[0]))
    with torch.no_grad():
        modelopt_loss(model, tokens)
        hook.remove()
        return output(seen[0])[:, :-1]


def in_speculators(draft):
    from speculators import Eagle3SpeculatorConfig, SpeculatorModel

    config = Eagle3SpeculatorConfig.from_pretrained(draft)
    verifier = config.speculators_config.verifier
    verifier.name_or_path = verifier.name_or_path or str(draft.parent)
    config.transformer_layer_config._attn_implementation = "eager"
    return SpeculatorModel.from_pretrained(draft, config=config).float()


def speculators_inputs(head, model, tokens):
    with torch.no_grad():
        states = model(tokens, output_hidden_states=True).hidden_states
    return {
        "hidden_states": torch.cat([states[index] for index in head.target_layer_ids], dim=-1)[:, :-1],
        "input_ids": tokens[:, 1:],
        "document_ids": torch.zeros_like(tokens[:, 1:]),
    }, states[-1][:, 1:]


def speculators_logits(head, model, tokens):
    seen = []
    head.lm_head.register_forward_hook(lambda module, inputs, result: seen.append(result))
    with torch.no_grad():
        head(**speculators_inputs(head, model, tokens)[0], ttt_steps=1)
    return seen[0]


def real_tokens(folder):
    from tokenizers import Tokenizer

    return torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids])


def some_tokens():
    return torch.randint(96, (1, 24), generator=torch.Generator().manual_seed(0))


def test_modelopt_loads_smollms_head_strictly_and_trains_it(modelopt, smollm, tmp_path):
    Checkpoint.open(smollm).add_draft_head().save(tmp_path / "out")
    config = read_config(tmp_path / "out/draft")
    assert (config["head_dim"], config["rope_theta"], config["eagle_config"][AUX]) == (64, 100000, [1, 14, 26])
    model = in_modelopt(modelopt, tmp_path / "out", tmp_path / "out/draft").train()
    model.eagle_module.lm_head.requires_grad_(requires_grad=False)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    tokens, losses = real_tokens(smollm), []
    for _ in range(5):
        loss = modelopt_loss(model, tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


def test_smollm_restores_from_the_modelopt_layout(modelopt, smollm, tmp_path):
    Checkpoint.open(smollm).add_draft_head(layout="modelopt").save(tmp_path / "out")
    model = load_model(tmp_path / "out")
    stored = {name: value for name, value in read_tensors(tmp_path / "out").items() if "eagle_module" in name}
    assert len(stored) == 12
    assert_same_bits(dict(model.eagle_module.state_dict(prefix="eagle_module.")), stored)
    assert model.eagle_config.rope_parameters["rope_theta"] == 100000
    assert getattr(model.eagle_config, AUX) == [1, 14, 26]


def test_modelopt_trains_the_dense_head_of_an_fp8_base(modelopt, base, tmp_path):
    checkpoint = Checkpoint.open(base).quantize("fp8").add_draft_head(layout="modelopt")
    checkpoint.save(tmp_path / "out")
    model = load_model(tmp_path / "out")
    modelopt_loss(model.train(), some_tokens()).backward()
    assert_same_bits(model.eagle_module.fc.weight.data, checkpoint["eagle_module.fc.weight"].torch())
    assert model.eagle_module.fc.weight.grad.abs().sum() > 0


def test_speculators_trains_smollms_head_on_a_reduced_vocabulary(smollm, tmp_path):
    from speculators.losses import resolve_loss_config

    ids = torch.randperm(49152, generator=torch.Generator().manual_seed(0))[:4000]
    Checkpoint.open(smollm).add_draft_head(layout="alone", draft_vocab=ids, verifier=smollm).save(tmp_path / "head")
    head, stored = in_speculators(tmp_path / "head"), read_tensors(tmp_path / "head")
    loaded = {name: value for name, value in head.state_dict().items() if not name.startswith("verifier_")}
    assert_same_bits({name: value.to(stored[name].dtype) for name, value in loaded.items()}, stored)
    assert torch.equal(head.d2t + torch.arange(4000), ids.sort().values)
    # speculators took these rows from the base itself, by t2d.
    assert_same_bits(head.lm_head.weight.data, head.verifier_lm_head.weight.data)

    inputs, last = speculators_inputs(head, load_model(smollm, dtype=torch.float32), real_tokens(smollm))
    inputs |= {"verifier_last_hidden_states": last, "loss_mask": torch.ones_like(inputs["input_ids"]).bool()}
    optimizer, losses = torch.optim.AdamW([weight for weight in head.parameters() if weight.requires_grad], 1e-3), []
    for _ in range(5):
        _, loss, _ = head(**inputs, loss_config=resolve_loss_config("kl_div", "eager"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}, {"draft_vocab": range(3, 96, 2)}),
        ({"layers": 4}, {"num_hidden_layers": 2, "head_dim": 24, "intermediate_size": 40, "num_key_value_heads": 1}),
        ({}, {"aux_layers": [0, 5]}),
    ],
)
def test_every_layout_and_trainer_computes_the_same_logits(modelopt, make_base, tmp_path, settings, options):
    from transformers import AutoConfig

    base, tokens = make_base(**settings), some_tokens()
    for layout in ("subfolder", "modelopt"):
        Checkpoint.open(base).add_draft_head(layout=layout, **options).save(tmp_path / layout)
    draft = tmp_path / "subfolder/draft"
    rope = AutoConfig.from_pretrained(draft).rope_parameters
    assert rope == AutoConfig.from_pretrained(base).rope_parameters

    expected = speculators_logits(in_speculators(draft), load_model(base, dtype=torch.float32), tokens)
    restored = load_model(tmp_path / "modelopt", dtype=torch.float32)
    for model in (in_modelopt(modelopt, base, draft), restored):
        torch.testing.assert_close(modelopt_logits(model, tokens), expected, atol=2e-5, rtol=1e-4)
    assert torch.equal(logits(load_model(tmp_path / "subfolder")), logits(load_model(base)))


@pytest.mark.parametrize("saved_as", ["checkpoint", "export"])
def test_a_head_that_modelopt_saved_is_attached_with_its_meaning(modelopt, base, tmp_path, saved_as):
    architecture = {"intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = modelopt(load_model(base, dtype=torch.float32), architecture, eagle_export_rope_scaling={})
    if saved_as == "checkpoint":
        model.save_pretrained(tmp_path / "trained")
    else:
        model.get_exporter().export(tmp_path / "trained")
    Checkpoint.open(base).add_draft_head(weights=tmp_path / "trained").save(tmp_path / "out")
    found = speculators_logits(
        in_speculators(tmp_path / "out/draft"), load_model(base, dtype=torch.float32), some_tokens()
    )
    torch.testing.assert_close(found, modelopt_logits(model, some_tokens()), atol=2e-5, rtol=1e-4)


def test_a_checkpoint_that_modelopt_converted_is_left_as_it_is_or_moved(modelopt, base, tmp_path):
    architecture = {"intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    modelopt(load_model(base), architecture).save_pretrained(tmp_path / "converted")
    converted = Checkpoint.open(tmp_path / "converted")
    with pytest.warns(LazyCkptWarning, match="already has an eagle3 draft head among its tensors"):
        assert list(converted.add_draft_head()) == list(converted)

    converted.add_draft_head(layout="subfolder").save(tmp_path / "moved")
    assert not (tmp_path / "moved/modelopt_state.pth").exists()
    assert read_config(tmp_path / "moved")["architectures"] == ["LlamaForCausalLM"]
    assert_same_bits(read_tensors(tmp_path / "moved"), read_tensors(base))
    assert_same_bits(read_tensors(tmp_path / "moved/draft")["fc.weight"], converted["eagle_module.fc.weight"].torch())


def test_a_checkpoint_with_modelopts_medusa_heads_is_refused(modelopt, base, tmp_path):
    import modelopt.torch.speculative as mtsp

    mtsp.convert(load_model(base), [("medusa", {"medusa_num_heads": 2})]).save_pretrained(tmp_path / "medusa")
    with pytest.raises(RefusedError, match=r"another kind of draft head \(medusa\)"):
        Checkpoint.open(tmp_path / "medusa").add_draft_head()


@pytest.mark.parametrize("variant", [{}, {"norm_before_residual": True}, {"norm_before_fc": True}])
def test_a_head_that_speculators_saved_is_attached_with_its_meaning(base, tmp_path, variant):
    from speculators import Eagle3DraftModel

    model = load_model(base, dtype=torch.float32)
    layer = copy.deepcopy(model.config)
    layer.num_hidden_layers, layer.rope_parameters = 1, {"rope_type": "default", "rope_theta": 50.0}
    marks = torch.arange(96) % 3 == 1
    trained = Eagle3DraftModel.from_training_args(
        layer,
        marks,
        marks.nonzero()[:, 0] - torch.arange(32),
        **{"norm_before_residual": False, **variant},
        draft_vocab_size=32,
        ttt_steps=3,
        target_layer_ids=[1, 3, 6],
        verifier_name_or_path=str(base),
        draft_attn_impl="eager",
    ).float()
    trained.save_pretrained(tmp_path / "trained")
    attached = Checkpoint.open(base).add_draft_head(weights=tmp_path / "trained")
    attached.save(tmp_path / "out")
    expected = speculators_logits(trained, model, some_tokens())
    found = speculators_logits(in_speculators(tmp_path / "out/draft"), model, some_tokens())
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)

    if variant:
        with pytest.raises(RefusedError, match="only plain Llama layers"):
            attached.add_draft_head(layout="modelopt")
    else:
        assert read_config(tmp_path / "out/draft")["eagle_config"][AUX] == [0, 2, 5]
