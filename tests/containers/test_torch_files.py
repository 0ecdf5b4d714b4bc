import collections
import io
import json
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils.serialization import config as serialization_config

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.containers.pytorch import unpickle, zip_index
from tests.containers.support import DTYPES, random_bits, raw_bytes, saved
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)

LEGACY = {"_use_new_zipfile_serialization": False}


@pytest.fixture
def opened(tmp_path):
    def open_bytes(data, name="model.pt"):
        (tmp_path / name).write_bytes(data)
        return Checkpoint.open(tmp_path / name)

    return open_bytes


def rezipped(data, edit=lambda name, content: content, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w", compression) as target:
        for name in source.namelist():
            if (content := edit(name, source.read(name))) is not None:
                target.writestr(name, content)
    return buffer.getvalue()


def with_pickle(change, value=None):
    data = saved({"w": torch.zeros(3, 5)} if value is None else value)
    return rezipped(data, lambda name, content: change(content) if name.endswith("data.pkl") else content)


@pytest.mark.parametrize("options", [{}, LEGACY, {"pickle_protocol": 4}, {"pickle_protocol": 5, **LEGACY}])
def test_every_dtype_converts(opened, tmp_path, options):
    shapes = {"matrix": (3, 4), "empty": (0, 2), "scalar": ()}
    tensors = {f"{dtype}.{kind}": random_bits(shape, dtype) for dtype in DTYPES for kind, shape in shapes.items()}
    del tensors["torch.float4_e2m1fn_x2.scalar"]  # safetensors has no form for it.
    opened(saved(tensors, **options)).save(tmp_path / "out")
    assert raw_bytes(read_tensors(tmp_path / "out")) == raw_bytes(tensors)


@settings(max_examples=60)
@given(st.data())
def test_any_view_of_a_storage_reads_as_torch_reads_it(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(0, 5), max_size=4))
    strides = [data.draw(st.integers(0, 30)) for _ in shape]
    storage = torch.arange(520, dtype=torch.int16)
    tensors = {"whole": storage, "view": storage.as_strided(shape, strides, data.draw(st.integers(0, 20)))}
    path = tmp_path_factory.getbasetemp() / "view.pt"
    torch.save(tensors, path, **data.draw(st.sampled_from([{}, LEGACY])))
    assert all(torch.equal(Checkpoint.open(path)[name].torch(), tensor) for name, tensor in tensors.items())


def test_large_views_go_through_a_transform(opened, tmp_path):
    base = weights(1500, 1100)
    tensors = {"transposed": base.T, "columns": base[:, 100:300], "repeated": base[:1].expand(700, -1)}
    opened(saved(tensors)).cast("float32").save(tmp_path / "out", max_memory="96MiB")
    assert_same_bits(read_tensors(tmp_path / "out"), {name: tensor.float() for name, tensor in tensors.items()})


@pytest.mark.parametrize("name", ["weights.bin", "last.ckpt", "no-extension", "wrong.safetensors", "wrong.nemo"])
def test_content_decides_and_not_the_name(opened, tmp_path, name):
    tensors = {"w": weights(2, 3)}
    assert_same_bits(computed(opened(saved(tensors), name)), tensors)
    save_file(tensors, tmp_path / name)
    assert_same_bits(computed(Checkpoint.open(tmp_path / name)), tensors)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_trainers_wrapper_comes_off_and_all_else_is_accounted_for(opened, options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    state = model.state_dict(keep_vars=True)
    state["0.weight"].partition_dim = 0
    ema = collections.defaultdict(list, shadow=[torch.ones(2)])
    value = {"epoch": 3, "state_dict": {**state, "0._extra_state": io.BytesIO(b"x")}, "ema": ema}
    checkpoint = opened(saved(value | {"optimizer_states": [optimizer.state_dict()]}, **options))
    expected = {name: tensor.detach() for name, tensor in state.items()} | {"ema.shadow.0": torch.ones(2)}
    assert_same_bits(computed(checkpoint), expected)
    assert all(name in str(checkpoint.explain()) for name in ("epoch", "optimizer_states", "0._extra_state"))


def test_indexed_shards_convert_and_the_trainers_files_do_not_count(tmp_path):
    tensors, config = llama_tensors()
    folder, weight_map = tmp_path / "model", {}
    folder.mkdir()
    for number in range(2):
        shard, name = dict(list(tensors.items())[number::2]), f"pytorch_model-0000{number + 1}-of-00002.bin"
        torch.save(shard, folder / name)
        weight_map |= dict.fromkeys(shard, name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("optimizer.pt", "training_args.bin", "rng_state.pth", "mm_projector.bin"):
        torch.save({"other": torch.ones(1)}, folder / name)
    save_file({"adapter": torch.ones(1)}, folder / "adapter_model.safetensors")

    assert list(Checkpoint.open(folder / "pytorch_model.bin.index.json")) == list(Checkpoint.open(folder))
    Checkpoint.open(folder).quantize("fp8").save(tmp_path / "out")
    Checkpoint.open(write_checkpoint(tmp_path / "plain", tensors, config)).quantize("fp8").save(tmp_path / "expected")
    found, expected = read_files(tmp_path / "out"), read_files(tmp_path / "expected")
    assert found["model.safetensors"] == expected["model.safetensors"]
    assert found.keys() - expected.keys() == {"mm_projector.bin"}

    (folder / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(RefusedError, match=r"missing: pytorch_model-00002-of-00002\.bin"):
        Checkpoint.open(folder)


@pytest.mark.parametrize(("kind", "says_tied"), [("llama", True), ("gpt2", True), ("gpt2", False)])
def test_tied_weights_load_in_transformers(tmp_path, kind, says_tied):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, vocab_size=96, tie_word_embeddings=True, **sizes)
    model, folder = AutoModelForCausalLM.from_config(config).eval(), tmp_path / "model"
    folder.mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    written = {key: value for key, value in config.to_dict().items() if says_tied or key != "tie_word_embeddings"}
    (folder / "config.json").write_text(json.dumps(written))

    report = Checkpoint.open(folder).save(tmp_path / "out")
    assert ("lm_head.weight" in read_tensors(tmp_path / "out")) != says_tied
    assert ("stored once" in str(report)) == says_tied
    loaded = load_model(tmp_path / "out")
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_shared_head_stays_if_the_model_type_ignores_the_outer_flag(tmp_path, is_tied):
    table = weights(8, 8)
    torch.save({"model.embed_tokens.weight": table, "lm_head.weight": table}, tmp_path / "pytorch_model.bin")
    config = {"model_type": "llama4", "tie_word_embeddings": True, "text_config": {"tie_word_embeddings": is_tied}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ("lm_head.weight" in Checkpoint.open(tmp_path)) != is_tied


def test_an_adapter_in_a_torch_file_merges(llama, tmp_path):
    module = "base_model.model.model.layers.0.mlp.up_proj"
    down, up = weights(2, 128, dtype=torch.float32), weights(256, 2, seed=1, dtype=torch.float32)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    torch.save({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, adapter / "adapter_model.bin")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    name = "model.layers.0.mlp.up_proj.weight"
    expected = (read_tensors(llama)[name].float() + up @ down * 2).bfloat16()
    torch.testing.assert_close(Checkpoint.open(llama).lora_merge(adapter)[name].torch(), expected)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_a_pickle_that_would_run_code_runs_none(opened, tmp_path, options):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    report = opened(saved({"w": torch.ones(2), "trap": MakesFolder()}, **options)).save(tmp_path / "out")
    assert "trap" in str(report)
    with pytest.raises(RefusedError, match="plain pickle"):
        opened(pickle.dumps(MakesFolder()), "plain.pt")
    (tmp_path / "distributed").mkdir()
    (tmp_path / "distributed" / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(RefusedError, match="does not describe a distributed checkpoint"):
        Checkpoint.open(tmp_path / "distributed")
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "model.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_other_zips_that_torch_loads(opened, monkeypatch):
    tensors = {"w": weights(30, 40), "b": weights(5)}
    with serialization_config.patch({"save.compute_crc32": False}):
        assert_same_bits(computed(opened(saved(tensors))), tensors)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # Sizes and offsets go in zip64 fields, as they do past 4 GB.
    assert_same_bits(computed(opened(rezipped(saved(tensors)))), tensors)


def test_a_long_legacy_pickle(opened):
    tensors = {f"{'long' * 50}.{number}": torch.tensor(number) for number in range(1500)}
    assert_same_bits(computed(opened(saved(tensors, **LEGACY))), tensors)


def repeated(value, times):
    for _ in range(times):
        value = [value, value]
    return value


def cyclic():
    value = {"w": torch.ones(1)}
    value["again"] = value
    return value


REFUSED = {
    "is truncated": lambda: saved({"w": torch.ones(99)})[:-40],
    "truncated or damaged": lambda: saved({"w": torch.ones(99)}, **LEGACY)[:-4],
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "it is empty": lambda: b"",
    "zip -0": lambda: rezipped(saved({"w": torch.ones(9)}), compression=zipfile.ZIP_DEFLATED),
    "big-endian": lambda: rezipped(saved(torch.ones(1)), lambda name, data: b"big" if "byteorder" in name else data),
    "lacks archive/data/0": lambda: rezipped(saved(torch.ones(1)), lambda name, data: None if "a/0" in name else data),
    "fails its checksum": lambda: saved({"weight": torch.ones(1)}).replace(b"weight", b"height"),
    "not one that torch.save wrote": lambda: rezipped(saved(1), lambda name, data: None if "pkl" in name else data),
    "holds no tensors": lambda: saved({"epoch": 1}),
    "found torch.nn.modules.linear.Linear": lambda: saved(torch.nn.Linear(1, 1)),
    "found sparse_tensor": lambda: saved({"w": torch.eye(2).to_sparse()}),
    "found meta_tensor": lambda: saved({"v": torch.ones(1), "w": torch.ones(1, device="meta")}),
    "conjugated": lambda: saved({"w": torch.ones(1, dtype=torch.complex64).conj()}),
    "ComplexDoubleStorage": lambda: saved({"w": torch.ones(1, dtype=torch.complex128)}),
    r"both be called a\.b": lambda: saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}),
    "cannot be called __metadata__": lambda: saved({"__metadata__": torch.ones(1)}),
    "not valid Unicode": lambda: saved({"\ud800": torch.ones(1)}),
    "longer than the limit": lambda: saved({"w" * 5000: torch.ones(1)}),
    "33 axes": lambda: saved({"w": torch.ones([1] * 33)}),
    "key a appears twice": lambda: with_pickle(lambda data: data.replace(b"\0\0\0b", b"\0\0\0a"), {"a": 1, "b": 2}),
    "reaches byte 68": lambda: with_pickle(lambda data: data.replace(b"K\x05K\x01", b"K\x06K\x01")),
    "reaches byte 64": lambda: with_pickle(lambda data: data.replace(b"QK\x00", b"QK\x01")),
    "from 0 up": lambda: with_pickle(lambda data: data.replace(b"K\x05K\x01", b"J\xff\xff\xff\xffK\x01")),
    "repeats its entries": lambda: saved(repeated(torch.ones(1), 60)),
    "more than 128 levels": lambda: with_pickle(lambda data: data[:-1] + b"\x85" * 50_000 + b"."),
    "nested more than|repeats its": lambda: saved(cyclic()),
    "values open at once": lambda: with_pickle(lambda data: b"\x80\x02" + b"N" * 1_000_001 + b"."),
    "pickle ends early": lambda: with_pickle(lambda data: b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(opened, message):
    with pytest.raises(RefusedError, match=message) as refusal:
        opened(REFUSED[message]())
    assert "model.pt" in str(refusal.value)


def test_a_key_that_would_take_for_ever_to_hash_is_not_hashed(opened):
    doubling = b"".join(b"q\xf0h\xf0\x86" for _ in range(200))
    assert list(opened(with_pickle(lambda data: data[:-1] + b"N" + doubling + b"Ns."))) == ["w"]


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_the_size_of_a_pickle_is_limited(opened, monkeypatch, options):
    monkeypatch.setattr(unpickle, "MAX_PICKLE_BYTES", 1000)
    with pytest.raises(RefusedError, match="the limit is 1 kB"):
        opened(saved({"w": torch.ones(1), "text": "x" * 300_000}, **options))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["consolidated.00.pth", "consolidated.01.pth"], "lacks the params.json"),
        (["generator.pt", "critic.pth"], "several torch files"),
        (["global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt"], "lacks its .*optim_states"),
        (["iter_0000010/mp_rank_00/model_optim_rng.pt"], "torch_dist"),
        (["checkpoint-5/pytorch_model.bin"], "subfolder checkpoint-5"),
    ],
)
def test_folders_that_need_merging_or_choosing_are_refused_with_the_way_out(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: torch.ones(1)}, tmp_path / name)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(tmp_path)


def with_listing_field(offset, value, size=4):
    """A torch zip in which one field of the last member's listing is replaced."""
    data = bytearray(saved({"w": torch.ones(9)}))
    start = data.rindex(b"PK\x01\x02") + offset
    data[start : start + size] = value.to_bytes(size, "little")
    return bytes(data)


DAMAGED_DIRECTORIES = {
    "list of members is unreadable": lambda: with_listing_field(0, 0),
    "unreadable .*version": lambda: with_listing_field(6, 99, size=2),
    "members overlap": lambda: with_listing_field(42, 0),
    "its members overlap": lambda: with_listing_field(42, 1 << 30),
    "lists archive/data/0 twice": lambda: saved([torch.ones(1), torch.ones(1)]).replace(b"data/1", b"data/0"),
    "not where it should be": lambda: 2 * saved({"w": torch.ones(9)}),
}


@pytest.mark.parametrize("message", DAMAGED_DIRECTORIES)
def test_a_damaged_zip_directory_is_refused_with_its_cause(opened, message):
    with pytest.raises(RefusedError, match=rf"model\.pt is damaged: .*{message}"):
        opened(DAMAGED_DIRECTORIES[message]())


def test_the_size_of_a_zip_directory_is_limited(opened, monkeypatch):
    monkeypatch.setattr(zip_index, "MAX_DIRECTORY_BYTES", 1000)
    with pytest.raises(RefusedError, match="the limit is 1000"):
        opened(saved([torch.ones(1) for _ in range(30)]))
