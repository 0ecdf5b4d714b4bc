"""Safetensors folders as people really have them: the clean result, or a message that names the cause."""

import json
import os
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint, RefusedError
from tests.steps.lora.by_hand import PAIR, plus, write_adapter
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights, write_checkpoint

A, B = {"a.weight": weights(4, 8)}, {"b.weight": weights(3, 5, seed=1, dtype=torch.float32)}
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def raw_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "in", [A, B], {"model_type": "test"})


def test_a_file_an_index_and_a_folder_with_or_without_its_index(sharded):
    assert_same_bits(computed(Checkpoint.open(sharded / SECOND)), B)
    assert_same_bits(computed(Checkpoint.open(sharded / INDEX)), A | B)
    assert Checkpoint.open(sharded / INDEX).config == {"model_type": "test"}
    assert_same_bits(computed(Checkpoint.open(sharded.parent, subfolder="in")), A | B)
    (sharded / INDEX).unlink()
    assert_same_bits(computed(Checkpoint.open(str(sharded))), A | B)


@pytest.mark.parametrize(
    ("names", "config", "written"),
    [
        (["consolidated.safetensors"], "params.json", "consolidated.safetensors"),
        (["diffusion_pytorch_model.fp16.safetensors"], "config.json", "diffusion_pytorch_model.safetensors"),
        (
            ["pytorch_model-00000-TP-common.safetensors", "pytorch_model-00001-TP-000.safetensors"],
            "config.json",
            "model.safetensors",
        ),
        (["model-00000-of-00002.safetensors", "model-00001-of-00002.safetensors"], "config.json", "model.safetensors"),
    ],
)
def test_other_file_names(tmp_path, names, config, written):
    (tmp_path / "in").mkdir()
    for name, tensors in zip(names, [A | B] if len(names) == 1 else [A, B], strict=True):
        save_file(tensors, tmp_path / "in" / name)
    (tmp_path / "in" / config).write_text('{"dim": 8}')
    assert Checkpoint.open(tmp_path / "in").config == {"dim": 8}
    Checkpoint.open(tmp_path / "in").save(tmp_path / "out")
    assert sorted(read_files(tmp_path / "out")) == sorted([config, written, "lazyckpt.json"])
    assert_same_bits(read_tensors(tmp_path / "out"), A | B)


def test_a_diffusers_pipeline_keys_its_components_by_folder(tmp_path):
    source = tmp_path / "in"
    write_checkpoint(source / "text_encoder", A, {})
    write_checkpoint(source / "unet", B, {})
    (source / "model_index.json").write_text("{}")
    pipeline = Checkpoint.open(source)
    assert sorted(pipeline) == ["text_encoder/a.weight", "unet/b.weight"]
    with pytest.raises(RefusedError, match="matches no tensor"):
        pipeline.select("b.weight")
    pipeline.fake_quantize("fp8", include="unet/*").save(tmp_path / "out")
    assert read_files(tmp_path / "out" / "text_encoder") == read_files(source / "text_encoder")
    assert not torch.equal(read_tensors(tmp_path / "out" / "unet")["b.weight"], B["b.weight"])


def test_a_hub_cache_snapshot_knows_its_origin(smollm):
    assert Checkpoint.open(smollm).explain().to_dict()["source"]["revision"] == smollm.name


def test_side_files_survive_and_other_weights_stay_behind(tmp_path, sharded):
    side = [
        "chat_template.jinja",
        "processor_config.json",
        "modeling.py",
        "1_Pooling/config.json",
        "modelopt_state.pth",
        "merges.txt",
    ]
    other = [
        "trainer_state.json",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_model.safetensors",
        "adapter_config.json",
        "onnx/model.onnx",
        "training_args.bin",
        "rng_state.pth",
        "rng_state_3.pth",
        "scheduler.pt",
        "run/random_states_0.pkl",
        "original/consolidated.00.pth",
    ]
    for name in [*side, *other, "._" + FIRST, ".DS_Store", ".git/HEAD"]:
        (sharded / name).parent.mkdir(exist_ok=True)
        (sharded / name).write_bytes(b"" if name == "merges.txt" else b"\xff\r\n" + name.encode())
    report = Checkpoint.open(sharded).save(tmp_path / "out")
    before, after = read_files(sharded), read_files(tmp_path / "out")
    assert sorted(after) == sorted([*side, "config.json", "model.safetensors", "lazyckpt.json"])
    assert all(after[name] == before[name] for name in [*side, "config.json"])
    assert sorted(report.plan.left_behind) == sorted(other)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_from_windows(sharded, encoding):
    for name in (INDEX, "config.json"):
        text = json.dumps(json.loads((sharded / name).read_text()), indent=1).replace("\n", "\r\n")
        (sharded / name).write_bytes(text.encode(encoding))
    assert Checkpoint.open(sharded).config == {"model_type": "test"}
    assert_same_bits(computed(Checkpoint.open(sharded)), A | B)


def test_null_config_keys(tmp_path):
    config = dict.fromkeys(["quantization_config", "dtype", "text_config", "vocab_size", "model_type", "architectures"])
    round_trip = Checkpoint.open(write_checkpoint(tmp_path, A, config)).quantize("fp8").dequantize()
    assert round_trip["a.weight"].dtype == "bfloat16"


def test_home_links_other_scripts_and_a_read_only_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    real = write_checkpoint(tmp_path / "模型 [v1] é", [A, B], {})
    (real / "loop").symlink_to(real)
    for path in (*real.iterdir(), real):
        path.chmod(0o555)
    (tmp_path / "link").symlink_to(real)
    Checkpoint.open("~/link").save("~/вывод 1")
    assert_same_bits(read_tensors(tmp_path / "вывод 1"), A | B)


@pytest.mark.parametrize("padding", range(8))
def test_a_header_of_any_length(tmp_path, padding):
    weight = weights(300, 512, dtype=torch.float32)
    header = json.dumps({"a.weight": entry(0, weight.nbytes, [300, 512], "F32")}).encode() + b" " * padding
    source = Checkpoint.open(raw_file(tmp_path / "odd.safetensors", header, weight.numpy().tobytes()))
    source.cast("bf16").save(tmp_path / "out")
    assert_same_bits(computed(source), {"a.weight": weight})
    assert_same_bits(read_tensors(tmp_path / "out"), {"a.weight": weight.bfloat16()})


def test_a_name_in_two_shards_follows_the_index_and_is_refused_without_one(tmp_path):
    folder = write_checkpoint(tmp_path, [{"a.weight": weights(4, 8, seed=9)} | B, A])
    assert_same_bits(computed(Checkpoint.open(folder)), A | B)
    assert "overrules" in Checkpoint.open(folder).explain().notes[0]
    (folder / INDEX).unlink()
    with pytest.raises(RefusedError, match=rf"a\.weight is in both {FIRST} and {SECOND}"):
        Checkpoint.open(folder)


def set_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"missing: {SECOND}"),
        (lambda folder: [(folder / name).unlink() for name in (SECOND, INDEX)], "shard 2 of model is missing"),
        (lambda folder: os.truncate(folder / SECOND, 120), f"{SECOND} is truncated"),
        (lambda folder: os.truncate(folder / SECOND, 20), f"{SECOND}.*truncated"),
        (lambda folder: os.truncate(folder / SECOND, 0), f"{SECOND}.*0 bytes"),
        (
            lambda folder: (folder / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"),
            f"{SECOND} is a Git LFS pointer",
        ),
        (lambda folder: (folder / SECOND).write_text("<!DOCTYPE html>"), f"{SECOND} is a web page"),
        (
            lambda folder: [(folder / SECOND).unlink(), (folder / SECOND).symlink_to("gone")],
            f"{SECOND}.*link to a missing file",
        ),
        (lambda folder: save_file(A, folder / "model.safetensors"), "stale"),
        (lambda folder: set_index(folder, x="model-00002-of-00013.safetensors"), f"holds {FIRST}.*index is stale"),
        (lambda folder: set_index(folder, x=FIRST), r"lack: x \(in"),
        (lambda folder: set_index(folder, x=f"../in/{FIRST}"), "outside its folder"),
        (lambda folder: set_index(folder, x=str(folder / FIRST)), "outside its folder"),
        (lambda folder: (folder / "config.json").write_text('{"a": 1,}'), r"config\.json is not valid JSON.*line 1"),
        (lambda folder: (folder / "config.json").write_text('{"a": 1, "a": 2}'), "'a' appears twice"),
        (lambda folder: (folder / "config.json").write_text('{"a":' * 100 + "1" + "}" * 100), "nested more than 64"),
        (lambda folder: (folder / "config.json").write_text("// tuned\n{}"), "not valid JSON.*at '// tuned"),
        (lambda folder: (folder / "config.json").write_text(""), r"config\.json is empty"),
        (lambda folder: (folder / "config.json").write_text("[" * 100_000), "nested more than 64"),
    ],
)
def test_a_damaged_folder_is_refused_by_file_and_cause(sharded, damage, message):
    damage(sharded)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(sharded)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 6), "b": entry(4, 8)}, "b overlaps a"),
        ({"a": entry(0, 2), "b": entry(4, 8)}, "b leaves a gap after a"),
        ({"a": entry(0, 80)}, "truncated"),
        ({"a": entry(0, 4)}, "data after its last tensor"),
        ({"a": entry(-8, 0, [8])}, "whole numbers from 0 up"),
        ({"a": entry(0, 8, [3])}, "takes 3 bytes"),
        ({"a": entry(0, 8, dtype="F6_E2M3")}, "dtype F6_E2M3"),
        ({"a": entry(0, 8, [8] + [1] * 40)}, "41 axes; the limit is 32"),
        ({"a": entry(0, 8), "b": entry(8, 8, [0, 2**62, 2**62])}, "too large"),
        ({"\ud800": entry(0, 8)}, "not valid Unicode"),
        (b'{"a": %s, "a": %s}' % ((json.dumps(entry(0, 8)).encode(),) * 2), "appears twice"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, header, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(raw_file(tmp_path / "bad.safetensors", header, bytes(8)))


def test_a_huge_header_is_refused_without_reading_it(tmp_path):
    (tmp_path / "bad.safetensors").write_bytes(struct.pack("<Q", 1 << 40) + b"{}")
    with pytest.raises(RefusedError, match="the limit is 100000000"):
        Checkpoint.open(tmp_path / "bad.safetensors")


def test_a_sparse_64_gb_file_under_an_address_space_limit(tmp_path):
    size = 64 * 10**9
    path = raw_file(tmp_path / "huge.safetensors", {"w": entry(0, size, [size // 8000, 4000], "BF16")})
    with path.open("r+b") as file:
        file.seek(size - 2, os.SEEK_END)
        file.write(b"\x80\x3f")
    program = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from lazyckpt import Checkpoint
from lazyckpt.cli import main
assert main(["inspect", {str(path)!r}]) == 0
print(Checkpoint.open({str(path)!r}).cast("float32")["w"][-2000:, 100:].numpy().sum())
"""
    environment = checkout_environment({"OPENBLAS_NUM_THREADS": "1"})
    output = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert "64 GB" in output
    assert output.endswith("1.0\n")


def test_too_many_tensors_are_refused(llama, monkeypatch):
    monkeypatch.setattr("lazyckpt.containers.folder_model.MAX_TENSORS", 20)
    for path in (llama, llama / "model.safetensors"):
        with pytest.raises(RefusedError, match="holds 21 tensors; the limit is 20"):
            Checkpoint.open(path)


def test_an_adapter_from_windows_under_the_home_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    adapter = write_adapter(tmp_path / "адаптер 1", PAIR, rank_pattern=None, alpha_pattern=None, use_rslora=None)
    expected = computed(Checkpoint.open(llama).lora_merge(adapter))
    file = adapter / "adapter_config.json"
    file.write_bytes(json.dumps(json.loads(file.read_text()), indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    (adapter / "._adapter_model.safetensors").write_bytes(b"\0\5\x16\7")
    assert_same_bits(computed(Checkpoint.open(llama).lora_merge("~/адаптер 1")), expected)


def test_an_adapter_in_its_bases_own_folder_merges_and_stays_behind(llama, tmp_path):
    before, name = read_tensors(llama), "model.layers.0.self_attn.q_proj.weight"
    write_adapter(llama, PAIR)
    Checkpoint.open(llama).lora_merge(llama, rounding="nearest").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), before | {name: plus(before[name], PAIR, 2)})
    assert not [name for name in read_files(tmp_path / "out") if name.startswith("adapter")]
