"""What may be merged, from where, under which limits, and what is refused."""

import json
import os
import shutil

import pytest
import torch

from benchmarks.measure import LAZYCKPT, measure
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    read_config,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)
from tools.transformers_models import tiny_model


@pytest.fixture
def other(tmp_path):
    """Like `llama`, with other values and in three shards."""
    tensors, config = llama_tensors()
    items = [(name, tensor.flip(0)) for name, tensor in tensors.items()]
    return write_checkpoint(tmp_path / "other", [dict(items[number::3]) for number in range(3)], config)


def mean_of(*models):
    return {name: (sum(model[name].float() for model in models) / 2).bfloat16() for name in models[0]}


def test_quantized_inputs_and_chains_are_decoded_to_float32_and_rounded_once(llama, other, tmp_path):
    Checkpoint.open(llama).quantize("fp8").save(tmp_path / "fp8")
    inputs = [Checkpoint.open(tmp_path / "fp8"), Checkpoint.open(other).quantize("int4")]
    merged = inputs[0].merge(inputs[1], rounding="nearest")
    assert "dense" in merged.save(tmp_path / "out").plan.notes[0]
    expected = mean_of(*(computed(model.dequantize("float32")) for model in inputs))
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert read_config(tmp_path / "out") == read_config(llama)
    assert merged.check().ok
    assert_same_bits(computed(merged.quantize("nvfp4")), computed(Checkpoint.open(tmp_path / "out").quantize("nvfp4")))


def test_experts_may_be_stacked_in_one_model_and_single_in_the_other(tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path / "single")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for first, second in (("single", "stacked"), ("stacked", "single")):
        merged = Checkpoint.open(tmp_path / first).merge(tmp_path / second)
        assert_same_bits(computed(merged), read_tensors(tmp_path / first))


def test_a_tied_head_may_be_stored_in_one_model_only(tmp_path):
    tensors, config = llama_tensors()
    config["tie_word_embeddings"] = True
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    stored = Checkpoint.open(write_checkpoint(tmp_path / "model", tensors, config))
    unstored = stored.drop("lm_head")
    assert_same_bits(computed(stored.merge(unstored)), tensors)
    assert_same_bits(computed(unstored.merge(stored)), computed(unstored))
    assert stored.merge(unstored).config["tie_word_embeddings"] is True


def test_a_tied_model_that_is_merged_with_an_untied_one_is_untied(llama, tmp_path):
    untied, config = llama_tensors()
    tied = untied | {"lm_head.weight": untied["model.embed_tokens.weight"].clone()}
    folder = write_checkpoint(tmp_path / "tied", tied, config | {"tie_word_embeddings": True})
    merged = Checkpoint.open(folder).merge(llama, rounding="nearest")
    assert merged.config["tie_word_embeddings"] is False
    assert_same_bits(computed(merged), mean_of(tied, untied))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Three models of one tensor that takes many chunks, and in which many deltas are equal."""
    folder = tmp_path_factory.mktemp("large")
    return [write_checkpoint(folder / str(seed), {"a.weight": weights(2100, 2048, seed=seed)}) for seed in range(3)]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("slerp", {"t": 0.3}),
        *((method, {"density": 0.37}) for method in ("ties", "dare_ties", "della")),
        pytest.param("ties", {"density": 0.37, "rescale": True}, marks=pytest.mark.sweep),
        pytest.param("model_stock", {}, marks=pytest.mark.sweep),
        ("model_stock", {"filter_wise": True}),
    ],
)
def test_the_bytes_depend_on_neither_cap_nor_threads_nor_place(hub, large, tmp_path, method, options):  # noqa: F811
    def merged(first, second, base):
        return Checkpoint.open(first).merge(second, method=method, base=None if method == "slerp" else base, **options)

    local = merged(*large)
    local.save(tmp_path / "roomy", threads=3)
    local.save(tmp_path / "tight", threads=1, max_memory=local.explain().min_memory)
    assert read_files(tmp_path / "roomy") == read_files(tmp_path / "tight")

    repos = [f"org/model-{number}" for number in range(3)]
    for repo, folder in zip(repos, large, strict=True):
        hub.add(repo, folder)
    remote = merged(*repos)
    opened = hub.bytes_sent
    remote.save(tmp_path / "remote")
    assert_same_bits(read_tensors(tmp_path / "remote"), read_tensors(tmp_path / "roomy"))
    once = (2 if method == "slerp" else 3) * local["a.weight"].nbytes
    assert hub.bytes_sent - opened < 1.05 * once
    assert "org/model-1" in (tmp_path / "remote" / "lazyckpt.json").read_text()


def test_the_command_keeps_its_cap_on_a_tensor_larger_than_that(tmp_path):
    from benchmarks.models import write_model

    shapes = {"a.weight": (17000, 8192)}
    first, second = (write_model(tmp_path / name, {**shapes, name: (1,)}, {}) for name in ("x", "y"))
    steps = ["--rename", "x=y", "--merge", second, "--base", second, "--method", "ties", "--density", "0.5"]
    run = measure([*LAZYCKPT, "convert", first, tmp_path / "out", *steps, "--max-memory", "256MiB"])
    assert run.peak_mib < 256 < 2 * 17000 * 8192 / 2**20


def test_a_rerun_notices_another_input_or_chain(llama, other, tmp_path):
    def save(second, **options):
        return Checkpoint.open(llama).merge(second, **options).save(tmp_path / "out")

    chain = Checkpoint.open(other).fake_quantize("fp8")
    save(chain)
    assert save(chain).resumed_files
    for second, options in [
        (other, {}),
        (Checkpoint.open(other).fake_quantize("int8"), {}),
        (chain, {"weights": [1, 2]}),
    ]:
        with pytest.raises(RefusedError, match="overwrite"):
            save(second, **options)
    assert str(tmp_path) not in (tmp_path / "out" / "lazyckpt.json").read_text()
    with pytest.raises(RefusedError):
        Checkpoint.open(llama).merge(other).save(other, overwrite=True)
    assert len(os.listdir(other)) == 5


def test_the_flags_make_one_call(llama, other, tmp_path):
    flags = f"--merge {other} --merge {llama} --method dare_ties --base {other} --seed 3"
    flags += " --weights 0.2,0.3,0.4 --weights mlp=1,0,2 --density 0.5 --density q_proj=0.1,0.2,0.3"
    assert main(["convert", str(llama), str(tmp_path / "out"), *flags.split()]) == 0
    shares = {"*": [0.2, 0.3, 0.4], "mlp": [1, 0, 2]}
    density = {"*": 0.5, "q_proj": [0.1, 0.2, 0.3]}
    merged = Checkpoint.open(llama).merge(
        other, llama, method="dare_ties", base=other, seed=3, weights=shares, density=density
    )
    assert_same_bits(read_tensors(tmp_path / "out"), computed(merged))
    load_model(tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "average"}, "no method 'average'. Choose from linear, slerp"),
        ({"method": "ties"}, "ties needs base"),
        ({"density": 0.5}, "linear takes no density. It takes weights"),
        ({"method": "slerp", "weights": [1, 2]}, "slerp takes no weights. It takes t"),
        ({"method": "slerp", "t": [0, 1]}, "t: expected one number, found 2"),
        ({"weights": [1]}, "one number for each of the 2 models, this checkpoint first, found 1"),
        ({"weights": [1, -1]}, "divides by their sum"),
        ({"weights": [1, float("nan")]}, "expected finite numbers"),
        ({"weights": "0.3,0.7"}, "expected finite numbers"),
        ({"weights": {"mpl": [1, 2]}}, "mpl matches no tensor"),
        ({"weights": {"mlp": [1, 2], "up_proj": [2, 1]}}, "earlier patterns take all that up_proj matches"),
        ({"method": "ties", "base": True, "density": 50}, "a share above 0 and up to 1"),
        ({"method": "dare_ties", "base": True, "seed": 0.5}, "seed: expected a whole number"),
    ],
)
def test_bad_options_are_refused(llama, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(llama).merge(llama, **options | ({"base": llama} if "base" in options else {}))


def test_models_that_differ_are_refused_saying_how(llama, tmp_path):
    model = Checkpoint.open(llama)
    narrow = write_checkpoint(tmp_path / "narrow", *llama_tensors(mlp=128))
    cases = {
        r"It lacks model.layers.1.\S+, .* and 6 more": model.keep_layers([0]),
        "It lacks model.norm.weight. Only it has norm.weight": model.rename({"model.norm": "norm"}),
        r"down_proj.weight is \[128, 128\] there and \[128, 256\] here": narrow,
        "vocabularies have different sizes, which resize_vocab": model.resize_vocab(100),
    }
    for message, second in cases.items():
        with pytest.raises(RefusedError, match=f"model 2 does not match this checkpoint. .*{message}"):
            model.merge(second)
    with pytest.raises(RefusedError, match="the base does not match"):
        model.merge(model, method="ties", base=narrow)
    with pytest.raises(RefusedError, match="num_attention_heads is 8 in model 2 and 4 here"):
        model.merge(model.with_config({"num_attention_heads": 8})).explain()


def test_tokenizers_are_compared_by_their_tokens(llama, other, smollm):
    shutil.copyfile(smollm / "tokenizer.json", llama / "tokenizer.json")
    tokenizer = json.loads((llama / "tokenizer.json").read_text())

    def merge_with(text):
        (other / "tokenizer.json").write_text(text, newline="")
        return Checkpoint.open(llama).merge(other)

    merge_with("\ufeff" + json.dumps(tokenizer, indent=1, sort_keys=True).replace("\n", "\r\n"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["Ġthe"], vocabulary['"'] = vocabulary['"'], vocabulary["Ġthe"]
    tokenizer["added_tokens"].append({"id": 49152, "content": "<tool>"})
    message = "id 18 is 'Ġthe' there and '\"' here, id 260 .*, id 49152 is '<tool>' there and unused here"
    with pytest.raises(RefusedError, match=f"model 2 has another vocabulary than this checkpoint: {message}"):
        merge_with(json.dumps(tokenizer))
    with pytest.raises(RefusedError, match="json is not a vocabulary"):
        merge_with("version https://git-lfs.github.com/spec/v1")


def test_models_of_different_dtypes_give_the_first_ones(llama, other):
    merged = Checkpoint.open(llama).merge(Checkpoint.open(other).cast("float32"), rounding="nearest")
    assert_same_bits(computed(merged), mean_of(read_tensors(llama), read_tensors(other)))
    assert Checkpoint.open(llama).cast("float64").merge(other)["lm_head.weight"].torch().dtype is torch.float64
