"""Edits tiny models with lazyckpt and in memory, and compares the logits. `python -m` runs it on every model type.

A case agrees, or lazyckpt refuses it. Anything else is a fault.
"""

import copy
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers
from peft import PeftModel

from lazyckpt import Checkpoint, RefusedError
from tests.support import read_config
from tools.transformers_models import classes_of, on_meta, outputs_of, silence, tiny_model
from tools.transformers_sizes import TINY_TYPES

ORDERS = {"cut": [0, 1, 2], "repeat": [0, 1, 2, 3, 0, 1, 2, 3], "reorder": [0, 2, 2, 1, 3]}


def saved(model_type, folder):
    """A float32 model, as it loads from the folder that it was saved to."""
    model = tiny_model(model_type, torch.float32)
    model.save_pretrained(folder)
    return loaded(type(model), folder)


def loaded(model_class, folder):
    model, info = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(info[kind] for kind in ("missing_keys", "unexpected_keys", "mismatched_keys")), info
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return model.eval()


def reloaded(checkpoint, folder, **options):
    """The checkpoint as transformers loads it, once it has passed `check`."""
    checkpoint.save(folder, **options)
    check = Checkpoint.open(folder).check(target="transformers")
    assert check.ok and not any((check.tensors or {}).values()), check
    return loaded(getattr(transformers, read_config(folder)["architectures"][0]), folder)


def assert_same_outputs(found, expected, tolerance=1e-5):
    found, expected = outputs_of(found), outputs_of(expected)
    assert found.shape == expected.shape
    assert (found - expected).norm() <= tolerance * expected.norm(), (found - expected).norm() / expected.norm()


def with_layers(model, order):
    """The layers themselves are moved, each with whatever it took from the config when it was built."""
    model = copy.deepcopy(model)
    config = model.config.get_text_config()
    count = config.num_hidden_layers
    decoder = model.get_decoder()
    lists = [part for part in (*decoder.modules(), *model.modules()) if isinstance(part, torch.nn.ModuleList)]
    if hasattr(decoder, "cross_attention_layers"):
        decoder.cross_attention_layers = [new for new, old in enumerate(order) if old in config.cross_attention_layers]
    layers = next(part for part in lists if len(part) == count)
    moved = [layers[old] for old in order]
    del layers[:]
    layers.extend(moved)
    for key, value in list(vars(config).items()):
        if key.endswith(("layer_types", "block_type", "indexer_types")) and value and len(value) == count:
            setattr(config, key, [value[old] for old in order])
    if config.num_hidden_layers != len(order):
        config.num_hidden_layers = len(order)
    return model


def check_layers(model, folder, out, order):
    assert_same_outputs(reloaded(Checkpoint.open(folder).keep_layers(order), out), with_layers(model, order))


def check_vocabulary(model, folder, out, change):
    old = model.config.get_text_config().vocab_size
    # The tiny configs have special tokens among their last ids.
    found = reloaded(Checkpoint.open(folder).resize_vocab(old + change), out, allow="tokenizer-mismatch")
    spare = len(model.get_input_embeddings().weight) - old
    expected = copy.deepcopy(model)
    if spare:  # transformers' own resizing takes such rows for tokens.
        assert torch.allclose(outputs_of(found)[..., : old + min(change, 0)], outputs_of(model)[..., : old + change])
        return
    expected.resize_token_embeddings(old + change, mean_resizing=False)
    head = expected.get_output_embeddings()
    for rows in (expected.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)):
        if rows is not None:
            rows.data[old:] = rows.data[:old].mean(0)
    assert_same_outputs(found, expected)
    assert torch.allclose(found.get_input_embeddings().weight, expected.get_input_embeddings().weight, atol=1e-7)


def check_text_only(model, folder, out):
    found = reloaded(Checkpoint.open(folder).text_only(), out)
    assert type(found).__name__.endswith("ForCausalLM")
    # The input that BLIP-2 is run on has an image.
    assert_same_outputs(found, model.language_model if model.config.model_type == "blip-2" else model)


def check_load_into(model, folder, out):
    empty = on_meta(type(model), copy.deepcopy(model.config))
    assert Checkpoint.open(folder).load_into(empty) == ([], [])
    expected = model.state_dict()
    assert [name for name, value in empty.state_dict().items() if not torch.equal(value, expected[name])] == []
    assert_same_outputs(empty.eval(), model)


def tuned_from(model, rank):
    """Each matrix gains a difference of that rank, and every other parameter some noise."""
    tuned = copy.deepcopy(model)
    torch.manual_seed(1)
    for parameter in tuned.parameters():
        if parameter.ndim in (2, 3):
            *lead, rows, columns = parameter.shape
            parameter.data += torch.randn(*lead, rows, rank) @ torch.randn(*lead, rank, columns) * 0.01 / rank**0.5
        else:
            parameter.data += torch.randn_like(parameter) * 0.01
    return tuned


def check_extract_lora(model, folder, out):
    tuned_from(model, 2).save_pretrained(out / "tuned")
    tuned = loaded(type(model), out / "tuned")
    Checkpoint.open(out / "tuned").extract_lora(folder, rank=2).save(out / "adapter")
    adapted = PeftModel.from_pretrained(copy.deepcopy(model), out / "adapter")
    assert_same_outputs(adapted.base_model.model.eval(), tuned, 1e-3)
    merged = reloaded(Checkpoint.open(folder).lora_merge(out / "adapter"), out / "merged")
    assert_same_outputs(merged, tuned, 1e-3)


CASES = {
    **{f"layers-{name}": (check_layers, order) for name, order in ORDERS.items()},
    "vocabulary-grow": (check_vocabulary, 24),
    "vocabulary-shrink": (check_vocabulary, -8),
    "text_only": (check_text_only,),
    "load_into": (check_load_into,),
    "extract_lora": (check_extract_lora,),
}


def run_case(case, model, folder, out):
    check, *arguments = CASES[case]
    check(model, folder, out, *arguments)


def sweep(model_type, cases):
    """Prints each case that does not agree, and returns the number of faults."""
    faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        model = saved(model_type, folder)
        for case in cases:
            if case == "text_only" and "text_config" not in read_config(folder):
                continue
            try:
                run_case(case, model, folder, Path(scratch, case))
                print(f"{model_type} {case}: agrees", flush=True)
            except RefusedError as refusal:
                print(f"{model_type} {case}: refused. {refusal}", flush=True)
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(f"{model_type} {case}: FAULT in {place.name}. {error!r:.400}", flush=True)
                faults += 1
    return faults


def predicts_tokens(model_type):
    name = classes_of(model_type)[0].__name__
    return name.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM"))


if __name__ == "__main__":
    silence()
    cases = [word for word in sys.argv[1:] if word in CASES] or CASES
    model_types = [word for word in sys.argv[1:] if word not in CASES] or filter(predicts_tokens, TINY_TYPES)
    sys.exit(any([sweep(model_type, cases) for model_type in model_types]))  # noqa: C419
