"""`from_tensors`, `with_tensors`, `with_config` and `apply`, and the flags `--set` and `--rename`."""

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_config,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)

QUERY = "model.layers.0.self_attn.q_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def tied(tmp_path):
    tensors, config = llama_tensors()
    del tensors["lm_head.weight"]
    return write_checkpoint(tmp_path / "tied", tensors, config | {"tie_word_embeddings": True})


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(), (0,), (5,), (3, 0), (7, 9), (2, 3, 4), (300, 200)]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "int64", "bool", "complex64"]),
    kind=st.sampled_from(["torch", "numpy", "dask", "lazy"]),
    turned=st.booleans(),
)
def test_any_array_is_saved_to_the_bit(tmp_path_factory, shape, dtype, kind, turned):
    tensor = weights(*shape, dtype=torch.float32, scale=3).to(getattr(torch, dtype))
    array = tensor.reshape(-1).view(torch.uint8).numpy().view(getattr(ml_dtypes, dtype, dtype)).reshape(shape)
    if turned:
        tensor, array = tensor.permute(tuple(reversed(range(len(shape))))), array.T
    values = {
        "torch": lambda: tensor,
        "numpy": lambda: array,
        "dask": lambda: da.from_array(array, chunks=4 if array.size < 100 else ((100, 7, len(array) - 107), 64)),
        "lazy": lambda: Checkpoint.from_tensors({"x": tensor})["x"],
    }
    path = tmp_path_factory.mktemp("out") / "model.safetensors"
    Checkpoint.from_tensors({"a": values[kind]()}).save(path)
    assert_same_bits(read_tensors(path), {"a": tensor})


def test_big_endian_arrays_and_parameters_are_taken_by_value():
    values = {"big": np.arange(6, dtype=">f4"), "parameter": torch.nn.Parameter(torch.arange(6.0))}
    assert_same_bits(computed(Checkpoint.from_tensors(values)), dict.fromkeys(values, torch.arange(6.0)))


def test_a_dask_array_is_computed_only_when_saving_and_each_block_once(tmp_path):
    blocks = []

    def block(values):
        blocks.append(values.shape)
        return values

    array = da.ones((4096, 512), chunks=(1024, 512), dtype="f4").map_blocks(block, meta=np.empty((0, 0), "f4"))
    job = Checkpoint.from_tensors({"a": array}).cast("bfloat16")
    least = job.explain().min_memory
    assert blocks == []
    job.save(tmp_path / "out", max_memory=2 * least)
    assert blocks == [(1024, 512)] * 4


def test_a_module_is_saved_as_transformers_saves_it(tied, tmp_path):
    model = load_model(tied)
    built = Checkpoint.from_tensors(model.state_dict(), config=model.config)
    built.save(tmp_path / "out")
    assert built.check().ok
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(tied))
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(model))
    assert_same_bits(computed(built.quantize("fp8")), computed(Checkpoint.open(tied).quantize("fp8")))


def test_quantized_tensors_are_recognised_and_their_files_protected(llama, tmp_path):
    Checkpoint.open(llama).quantize("int4").save(tmp_path / "int4")
    opened = Checkpoint.open(tmp_path / "int4")
    built = Checkpoint.from_tensors(opened, config=opened.config)
    assert_same_bits(computed(built.dequantize()), computed(opened.dequantize()))
    before = read_files(tmp_path / "int4")
    for job in (built, Checkpoint.open(llama).with_tensors({"extra": opened[EMBEDDING][:2]})):
        with pytest.raises(RefusedError):
            job.save(tmp_path / "int4", overwrite=True)
    assert read_files(tmp_path / "int4") == before


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "expected from 1 to"),
        ([torch.ones(1)], "expected a mapping"),
        ({3: torch.ones(1)}, "expected a tensor's name"),
        ({"__metadata__": torch.ones(1)}, "cannot be called"),
        ({"a": [1.0]}, "a: expected a torch, NumPy or Dask array, or a LazyTensor, found list"),
        ({"a": torch.ones(1, device="meta")}, "a is on the meta device"),
        ({"a": torch.ones(2).to_sparse()}, "a is sparse"),
        ({"a": np.array(["text"])}, "safetensors cannot hold"),
        ({"a": da.ones(4)[da.ones(4) > 0]}, "unknown shape"),
    ],
)
def test_what_is_no_tensor_is_refused(mapping, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.from_tensors(mapping)


def test_with_tensors_replaces_a_quantized_weight_or_one_part(llama, tmp_path):
    quantized = Checkpoint.open(llama).quantize("fp8")
    scale = "model.layers.1.mlp.up_proj.weight_scale"
    edited = quantized.with_tensors({QUERY: weights(128, 128, seed=9), scale: quantized[scale].torch() * 2})
    edited.save(tmp_path / "out")
    assert edited.check().ok and f"{QUERY}_scale" not in edited
    expected = computed(quantized.dequantize()) | {QUERY: weights(128, 128, seed=9)}
    expected[scale.removesuffix("_scale")] *= 2
    assert_same_bits(computed(edited.dequantize()), expected)
    assert torch.equal(load_model(tmp_path / "out").get_parameter(QUERY), expected[QUERY])
    with pytest.raises(RefusedError, match=f"{scale} belongs to the quantized"):
        quantized.with_tensors({scale: torch.ones(3)})


def test_a_head_of_its_own_unties_the_model(tied, tmp_path):
    head = weights(96, 128, seed=7)
    Checkpoint.open(tied).with_tensors({"lm_head.weight": head}).save(tmp_path / "out")
    model = load_model(tied)
    model.lm_head.weight = torch.nn.Parameter(head)
    assert read_config(tmp_path / "out")["tie_word_embeddings"] is False
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(model))


def test_apply_gets_whole_tensors_and_the_config_follows(llama, tmp_path):
    def without_last_tokens(name, tensor):
        return (tensor - tensor.mean(0))[:80].float() * (2 if "head" in name else 1)

    edited = Checkpoint.open(llama).apply(without_last_tokens, include=["embed_tokens", "lm_head"])
    assert edited[EMBEDDING].shape == (80, 128) and edited.config["vocab_size"] == 80 and edited.check().ok
    edited.save(tmp_path / "out")
    expected = read_tensors(llama)
    expected |= {name: without_last_tokens(name, expected[name]) for name in (EMBEDDING, "lm_head.weight")}
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    load_model(tmp_path / "out")


def test_apply_runs_once_under_the_least_cap_and_is_refused_below_it(tmp_path):
    calls = []

    def transposed(name, tensor):
        calls.append(tensor.device.type)
        return tensor.T

    tensor = weights(2048, 4096)
    job = Checkpoint.open(write_checkpoint(tmp_path / "in", {"a": tensor})).apply(transposed, include="a")
    least = job.explain().min_memory
    with pytest.raises(RefusedError, match="needs at least"):
        job.save(tmp_path / "out", max_memory=3 * tensor.nbytes)
    assert calls == ["meta"]
    job.save(tmp_path / "out", max_memory=least)
    assert calls == ["meta", "cpu"]
    assert_same_bits(read_tensors(tmp_path / "out"), {"a": tensor.T})


def test_apply_takes_a_function_that_needs_values_and_refuses_a_bad_one():
    model = Checkpoint.from_tensors({"a": torch.arange(-3.0, 4), "empty": torch.ones(0)})
    assert model.apply(lambda name, tensor: tensor[tensor > 0], include="a")["a"].torch().tolist() == [1, 2, 3]
    assert model.apply(lambda name, tensor: tensor.sum(), include="empty")["empty"].torch() == 0
    with pytest.raises(RefusedError, match="apply failed on a: ZeroDivisionError"):
        model.apply(lambda name, tensor: 1 / 0, include="a")
    with pytest.raises(RefusedError, match="expected a tensor back, found NoneType"):
        model.apply(lambda name, tensor: None, include="a")
    with pytest.raises(RefusedError, match="It must give the same each time"):
        model.apply(lambda name, tensor: tensor if tensor.is_meta else tensor[1:], include="a")["a"].torch()


def test_apply_refuses_a_quantized_weight(llama):
    with pytest.raises(RefusedError, match="Dequantize first"):
        Checkpoint.open(llama).quantize("int4").apply(lambda name, tensor: tensor, include=QUERY)


def test_set_and_rename_give_the_model_that_was_meant(llama, tmp_path):
    tensors, config = llama_tensors()
    wrapped = write_checkpoint(
        tmp_path / "wrapped", {f"module.{name}": value for name, value in tensors.items()}, config
    )
    flags = ["--rename", "module.=", "--set", "rope_parameters.rope_theta=5e2", "--set", "hidden_act=gelu"]
    flags += ["--set", "rope_parameters.rope_type=default", "--set", "eos_token_id=[1, 2]", "--set", 'note="a=1"']
    flags += ["--allow", "ignored-setting"]
    assert main(["convert", str(wrapped), str(tmp_path / "out"), *flags]) == 0
    changes = {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}, "hidden_act": "gelu"}
    assert read_config(tmp_path / "out") == config | changes | {"eos_token_id": [1, 2], "note": "a=1"}
    assert Checkpoint.open(tmp_path / "out").check().ok
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(load_model(llama, **changes)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set use_cache", "expected KEY=VALUE"),
        ("--set use_cache=False", "'False' is not JSON"),
        ("--set ids=[1,", "is not JSON"),
        ("--set a=1 --set a=2", "given twice for a"),
        ("--rename =x", "expected OLD=NEW"),
        ("--layers 3-1", "rising range"),
        ("--layers 0,,1", "found ''"),
        ("--merge x --weights a,b", "expected numbers"),
        ("--merge x --weights 1,2 --weights 2,1", "given twice"),
        ("--rank 3", "must come after the step it belongs to: --extract-lora"),
    ],
)
def test_a_bad_flag_is_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "in", "out", *flags.split()])
    assert message in capsys.readouterr().err


def test_with_config_refuses_a_key_that_belongs_further_in_and_what_json_lacks():
    model = Checkpoint.from_tensors({"a": torch.ones(1)}, config={"text_config": {"rope_theta": 1}})
    with pytest.raises(RefusedError, match=r"the language model's own is text_config\.rope_theta"):
        model.with_config({"rope_theta": 2}).explain()
    assert model.with_config({"text_config.rope_theta": np.float32(2)}).config == {"text_config": {"rope_theta": 2}}
    assert model.config == {"text_config": {"rope_theta": 1}}
    with pytest.raises(RefusedError, match="JSON cannot hold it"):
        model.with_config({"a": {1, 2}})


def test_a_lazy_tensor_is_like_an_array():
    tensor = Checkpoint.from_tensors({"a": torch.arange(6.0).reshape(2, 3)})["a"]
    assert (tensor.ndim, len(tensor), len(tensor[0]), tensor[0, 0].ndim) == (2, 2, 3, 0)
    assert np.array_equal(np.asarray(tensor), [[0, 1, 2], [3, 4, 5]]) and np.sum(tensor) == 15
    assert tensor[0, 0] and tensor[:0]
    with pytest.raises(TypeError):
        len(tensor[0, 0])
