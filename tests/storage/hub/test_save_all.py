"""`save_all`: each output equals its own save, and they share their reads and their steps."""

import contextlib
import functools
import importlib
import itertools
import pkgutil
import random
import shutil
import sys
import threading
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import lazyckpt
from benchmarks.measure import measure
from benchmarks.models import standard_config, standard_shapes, write_model
from lazyckpt import Checkpoint, HazardError, JobError, RefusedError, save_all
from lazyckpt.engine import budget, ranges, sharing
from lazyckpt.engine.sharing import lockstep, pages, survey
from lazyckpt.graph import chunking, cpu
from lazyckpt.graph.node import Node
from lazyckpt.storage import scratch
from lazyckpt.storage.staging import Staging
from tests.containers.gguf.models import VOCABULARY, add_tokenizer, write_llama
from tests.containers.gguf.models import write_model as write_tiny
from tests.inference.support import random_ids
from tests.release.inputs import write_inputs
from tests.support import read_files, weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

WIDE = {"hidden_size": 256, "intermediate_size": 256}
COMMON = {
    "none": lambda model: model,
    "lora": lambda model: model.lora_merge("lora"),
    "dora": lambda model: model.lora_merge("dora"),
    "ties": lambda model: model.merge("tuned-again", method="ties", base="llama", density=0.5),
    "slerp": lambda model: model.merge("tuned-again", method="slerp", t=0.3),
    "decoded": lambda model: model.quantize("nvfp4").dequantize(),
    "layers": lambda model: model.cast("float16").keep_layers([1, 0, 1]),
    "map": lambda model: model.map(lambda rows: rows * 2, include="mlp"),
}
OWN = {
    "copy": lambda model: model,
    "fp8": lambda model: model.quantize("fp8"),
    "nvfp4": lambda model: model.quantize("nvfp4"),
    "int4": lambda model: model.quantize("int4"),
    "nf4": lambda model: model.quantize("nf4", double_quant=True),
    "mlx": lambda model: model.quantize("mlx"),
    "one.safetensors": lambda model: model.fake_quantize("fp8-block", block_size=32),
    "store.zarr": lambda model: model.cast("float32"),
    "adapter": lambda model: model.extract_lora("llama", rank=64),
}


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts a tiny model as finely as a real one is cut."""
    monkeypatch.setattr(survey, "FILE_BLOCK", 10_000)
    monkeypatch.setattr(lockstep, "SLICE_ELEMENTS", 1 << 13)
    monkeypatch.setattr(pages, "PAGE", 1024)
    monkeypatch.setattr("lazyckpt.storage.hub.reading.SMALL_READ", 0)
    monkeypatch.setattr(ranges, "RANGE_BYTES", 50_000)
    monkeypatch.setattr(budget, "_USUAL_CHUNK", 1 << 15)
    monkeypatch.setattr(chunking, "_SMALLEST_CHUNK", 1 << 11)


@pytest.fixture
def inputs(hub, tmp_path, small_pieces):
    (tmp_path / "inputs").mkdir()
    write_inputs(tmp_path / "inputs")
    hub.add("org/tuned", tmp_path / "inputs" / "tuned")
    with contextlib.chdir(tmp_path / "inputs"):
        yield


@pytest.fixture
def family(hub, tmp_path, small_pieces):
    """A function that gives outputs of three containers, in two orders of tensors, from a model on the Hub."""
    hub.add("org/model", write_llama(tmp_path / "source", layers=4))

    def outputs(place, four_bits="nvfp4"):
        model = Checkpoint.open("org/model")
        names = {"q4.gguf": "q4_k_m", "q8.gguf": "q8_0", "fp8": "fp8", four_bits: four_bits, "mlx": "mlx"}
        return {f"{place}/{name}": model.quantize(format) for name, format in names.items()}

    return outputs


def contents(path):
    if path.is_file():
        return path.read_bytes()
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def save_each(outputs):
    return {dst: checkpoint.save(dst) for dst, checkpoint in outputs.items()}


def downloaded(hub):
    return sum(request.sent for request in hub.seen("download"))


def source_bytes(hub):
    return sum(map(len, hub.files("org/model").values()))


@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data())
def test_each_output_equals_its_own_save(inputs, tmp_path, monkeypatch, data):
    source = data.draw(st.sampled_from(["tuned", "org/tuned"]))
    name = data.draw(st.sampled_from(list(COMMON)))
    common = COMMON[name](Checkpoint.open(source))
    choices = [own for own in OWN if own != "adapter" or name != "layers"]
    chains = {own: OWN[own](common) for own in data.draw(st.lists(st.sampled_from(choices), min_size=2, unique=True))}
    chains["twin"] = next(iter(chains.values()))
    # Shared blocks wait in memory, on disk, in both, or nowhere.
    monkeypatch.setattr(sharing, "_MOST_MEMORY", data.draw(st.sampled_from([10**8, 30_000, 0])))
    pool = pages.PagePool
    disk = data.draw(st.sampled_from([10**9, 20_000, 0]))
    monkeypatch.setattr(sharing, "PagePool", lambda memory, _: pool(memory, disk))
    options = {"allow": ["lost-delta", "misread"], "threads": data.draw(st.integers(1, 4))}

    together = save_all({tmp_path / "all" / own: chain for own, chain in chains.items()}, **options)
    for own, chain in chains.items():
        alone = chain.save(tmp_path / "each" / own, **options)
        assert contents(tmp_path / "all" / own) == contents(tmp_path / "each" / own), own
        report = together[tmp_path / "all" / own]
        assert len(report.warnings) == len(alone.warnings)
        for found, expected in zip(report.measurements, alone.measurements, strict=True):
            assert found.keys() == expected.keys()
            figures = {key: value for key, value in expected.items() if isinstance(value, float)}
            assert {key: found[key] for key in figures} == pytest.approx(figures, rel=0.05)
    shutil.rmtree(tmp_path / "all")
    shutil.rmtree(tmp_path / "each")


def test_from_hub_to_hub_the_source_is_downloaded_once(hub, family, transfer):
    save_each(family("hf://me/each"))
    assert downloaded(hub) > 4 * source_bytes(hub)
    hub.requests.clear()
    save_all(family("hf://me/all"), max_memory="3GiB")
    assert downloaded(hub) < 1.1 * source_bytes(hub)
    found, expected = (
        {path: data for path, data in hub.files(repo).items() if not path.endswith("README.md")}
        for repo in ("me/all", "me/each")
    )
    assert found == expected and "q4.gguf" in found


def test_less_than_half_of_the_source_waits_at_any_time(hub, family, tmp_path, monkeypatch):
    used = []
    close = pages.PagePool.close
    monkeypatch.setattr(sharing, "_MOST_MEMORY", 0)
    monkeypatch.setattr(pages.PagePool, "close", lambda pool: (used.append(pool._count * pages.PAGE), close(pool)))
    save_all(family(tmp_path), threads=2)
    assert 0 < used[0] < source_bytes(hub) / 2 and downloaded(hub) < 1.1 * source_bytes(hub)


_UNDER_A_CAP = """
import re, sys
from lazyckpt import Checkpoint, RefusedError, save_all
model = Checkpoint.open("org/model")
names = {"q4.gguf": "q4_0", "q8.gguf": "q8_0", "fp8": "fp8", "nvfp4": "nvfp4", "mlx": "mlx"}
outputs = {f"{sys.argv[1]}/{name}": model.quantize(format) for name, format in names.items()}
try:
    save_all(outputs, max_memory="100MiB", whole_process=True)
except RefusedError as refusal:
    cap = int(re.search("at least ([0-9]+)MiB", str(refusal))[1]) + int(sys.argv[2])
save_all(outputs, max_memory=f"{cap}MiB", whole_process=True)
print(cap)
"""


@pytest.mark.parametrize(("place", "spare_mib"), [("{}", 0), ("{}", 100), ("hf://me/out", 0)])
def test_the_cap_holds_for_several_outputs_from_the_hub(hub, tmp_path, place, spare_mib):
    """With the least cap, the blocks that wait have almost no memory. With more, more threads download them."""
    shapes = standard_shapes(1)
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, 4096))
    config = standard_config(1) | {"vocab_size": VOCABULARY}
    hub.add("org/model", add_tokenizer(write_model(tmp_path / "source", shapes, config)))
    run = measure([sys.executable, "-c", _UNDER_A_CAP, place.format(tmp_path / "out"), spare_mib])
    assert run.peak_mib < float(run.stdout) < source_bytes(hub) / 2**20
    assert downloaded(hub) < 1.1 * source_bytes(hub)


@pytest.mark.parametrize("name", ["lora", "ties"])
def test_a_common_step_is_computed_once(inputs, tmp_path, monkeypatch, name):
    elements, lock = Counter(), threading.Lock()
    run = cpu.run_kernel

    def counting(kernel, *arguments):
        with lock:
            elements[kernel] += max(getattr(argument, "size", 0) for argument in arguments)
        run(kernel, *arguments)

    common = COMMON[name](Checkpoint.open("tuned"))
    monkeypatch.setattr(cpu, "run_kernel", counting)
    common.save(tmp_path / "alone")
    alone = {kernel: count for kernel, count in elements.items() if kernel.startswith(("lora.", "merge."))}
    elements.clear()
    save_all({tmp_path / own: OWN[own](common) for own in ("copy", "fp8", "nvfp4", "mlx")}, allow="lost-delta")
    assert alone and all(elements[kernel] < 1.3 * count for kernel, count in alone.items()), (alone, elements)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_mixes_encode_a_weight_once_only_where_they_would_give_it_the_same_bytes(
    tmp_path, small_pieces, monkeypatch, model_type
):
    model = Checkpoint.open(write_tiny(tmp_path / "source", model_type, **WIDE))
    first, second = (model.calibrate(random_ids(seed=number)) for number in range(2))
    chains = {
        "small": model.quantize("q4_k_s"),
        "medium": model.quantize("q4_k_m"),
        "again": model.quantize("q4_k_m"),
        "first": model.quantize("q4_k_m", calibration=first),
        "first-small": model.quantize("q4_k_s", calibration=first),
        "second": model.quantize("q4_k_m", calibration=second),
        "rounded": model.cast("bfloat16").quantize("q4_k_m"),
        "swapped": model.keep_layers(range(model.config["num_hidden_layers"])[::-1]).quantize("q4_k_m"),
    }
    blocks, run = [], cpu.run_kernel

    def counting(kernel, *arguments):
        if kernel.startswith("ggml_k."):
            blocks.append(arguments[0].size)
        run(kernel, *arguments)

    monkeypatch.setattr(cpu, "run_kernel", counting)
    save_each({tmp_path / "each" / f"{name}.gguf": chain for name, chain in chains.items()})
    alone = sum(blocks)
    blocks.clear()
    save_all({tmp_path / "all" / f"{name}.gguf": chain for name, chain in chains.items()})
    assert contents(tmp_path / "all") == contents(tmp_path / "each") and 0 < sum(blocks) < 0.7 * alone


def test_no_node_with_fields_of_its_own_inherits_its_defining_arguments():
    for module in pkgutil.walk_packages(lazyckpt.__path__, "lazyckpt."):
        if module.name.split(".")[1] in ("graph", "formats", "steps", "namings", "containers", "model"):
            importlib.import_module(module.name)
    classes = [Node]
    for each in classes:
        classes += each.__subclasses__()
        if each.defining_arguments is not Node.defining_arguments and "defining_arguments" not in vars(each):
            assert vars(each).get("__slots__") == (), each
    assert len(classes) > 50


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_a_stop_at_any_point_resumes(hub, family, tmp_path, monkeypatch, seed):
    # NVFP4's global scales end a file, so resuming it reads that file's sources again.
    family = functools.partial(family, four_bits="int4")
    save_each(family(tmp_path / "clean"))
    share = random.Random(seed).uniform(0.5, 0.95)
    publications, publish = itertools.count(), Staging.publish

    def interrupt(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    def publish_some(*arguments):
        if next(publications) > seed:
            raise KeyboardInterrupt
        return publish(*arguments)

    with pytest.raises(KeyboardInterrupt):
        save_all(family(tmp_path / "out"), progress=interrupt)
    assert not any(path.name[0] != "." for path in (tmp_path / "out").iterdir())
    hub.requests.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "publish", publish_some)
        save_all(family(tmp_path / "out"))
    assert downloaded(hub) < (1.4 - share) * source_bytes(hub)
    hub.requests.clear()
    save_all(family(tmp_path / "out"))
    assert downloaded(hub) < 0.1 * source_bytes(hub)
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_a_broken_upload_is_sent_again(hub, family, transfer):
    hub.fail("put_xorb" if transfer == "xet" else "put_part", 503, times=8, after=1)
    save_all(family("hf://me/all"), max_memory="3GiB")
    assert Checkpoint.open("hf://me/all/q8.gguf").verify("org/model")
    assert Checkpoint.open("hf://me/all/nvfp4").verify("org/model")


def test_a_hazard_in_a_common_step_reaches_every_output(tmp_path):
    folder = write_checkpoint(tmp_path / "source", {"a.weight": weights(64, 64, scale=1e6)})
    common = Checkpoint.open(folder).cast("float16")
    outputs = {tmp_path / "a": common, tmp_path / "b.safetensors": common, tmp_path / "c": common.rename({"a": "c"})}
    with pytest.raises(HazardError, match="overflow"):
        save_all(outputs)
    assert not any(path.exists() for path in outputs)
    assert all("overflow" in str(report.warnings) for report in save_all(outputs, allow="overflow").values())


def test_an_output_that_is_refused_at_the_end_stops_no_other(inputs, tmp_path, monkeypatch):
    publish = Staging.publish

    def fail_first(staging, conclude):
        if staging._store.label.endswith("first"):
            raise JobError("It failed.")
        return publish(staging, conclude)

    monkeypatch.setattr(Staging, "publish", fail_first)
    model = Checkpoint.open("tuned")
    with pytest.raises(JobError, match=r"first: It failed. All outputs but .*first are saved"):
        save_all({tmp_path / "first": model, tmp_path / "second": model.quantize("fp8")})
    assert read_files(tmp_path / "second") and not (tmp_path / "first").exists()


def test_an_option_of_one_container_goes_to_its_outputs(hub, family, tmp_path):
    outputs = family(tmp_path) | {"hf://me/copy": Checkpoint.open("org/model")}
    save_all(outputs, pre_tokenizer="qwen2", commit_message="Hello")
    assert b"qwen2" in (tmp_path / "q8.gguf").read_bytes() and "Hello" in hub.repos["me/copy"].messages
    with pytest.raises(RefusedError, match="Only a zarr store can be compressed"):
        save_all(family(tmp_path / "other"), compression="zstd")


def test_a_set_that_cannot_work_is_refused_before_anything_is_written(inputs, tmp_path, monkeypatch):
    model, out = Checkpoint.open("tuned"), tmp_path / "out"
    refusals = [
        ({out / "a": model, f"{out}/b/../a": model}, {}, "over or into"),
        ({out / "a": model, out / "a" / "b": model}, {}, "over or into"),
        ({"hf://me/a": model, "hf://Me/a@main": model}, {}, "over or into"),
        ({out / "a": model, "tuned": Checkpoint.open("llama")}, {"overwrite": True}, "is the source"),
        ({out / "a": model, out / "b.pt": model}, {}, r"b\.pt: lazyckpt cannot write"),
        ({out / "a": model, "llama": model}, {}, "already exists"),
        ({out / "a": model, out / "b": model}, {"scheduler": "tcp://127.0.0.1:1"}, "On a cluster"),
        ({out / "a": "tuned"}, {}, "expected a mapping"),
        ({}, {}, "expected a mapping"),
    ]
    for outputs, options, message in refusals:
        with pytest.raises(RefusedError, match=message):
            save_all(outputs, **options)
    room = shutil.disk_usage(tmp_path)._replace(free=model.explain().total_bytes * 3 // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    with pytest.raises(RefusedError, match="its disk has"):
        save_all({out / "a": model, out / "b": model})
    assert not out.exists() and not list(scratch.scratch_root().glob("*"))
