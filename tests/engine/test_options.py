import math
import pydoc

import pytest

import lazyckpt
from benchmarks.models import write_sparse_llama
from lazyckpt import Checkpoint, RefusedError, SaveOptions, verify_checksums
from lazyckpt.engine.budget import Limits, settle_cap
from lazyckpt.engine.compute import Computation
from lazyckpt.formats.codecs import ggml, ggml_types
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT32


@pytest.mark.parametrize("method", [Checkpoint.save, Checkpoint.explain])
def test_help_shows_each_option_with_its_default_and_meaning(method):
    text = pydoc.render_doc(method, renderer=pydoc.plaintext)
    assert "max_shard_size: int | str = '5GB'" in text
    assert "max_shard_size: the largest weight file" in text
    assert [name for name in SaveOptions.__annotations__ if f"{name}: " not in text] == []


@pytest.mark.parametrize("error", [TypeError, RefusedError])
def test_an_unknown_option_is_refused_by_name(llama, tmp_path, error):
    checkpoint = Checkpoint.open(llama)
    with pytest.raises(error, match="save has no option max_shard"):
        checkpoint.save(tmp_path / "out", max_shard="1GB")
    with pytest.raises(error, match="verify has no option device"):
        checkpoint.verify(llama, device="cpu")
    assert not (tmp_path / "out").exists()


def test_whole_process_counts_what_the_process_already_holds(llama):
    checkpoint = Checkpoint.open(llama)

    assert checkpoint.explain(max_memory="64MiB").min_memory <= 64 << 20
    with pytest.raises(RefusedError, match="needs at least"):  # torch alone is larger.
        checkpoint.explain(max_memory="64MiB", whole_process=True)


def test_checksums_find_a_copy_that_is_too_damaged_to_open(llama, tmp_path):
    Checkpoint.open(llama).save(tmp_path / "out")
    assert verify_checksums(tmp_path / "out", threads=1)
    (tmp_path / "out" / "model.safetensors").write_bytes(b"cut")
    audit = verify_checksums(tmp_path / "out")
    assert not audit
    assert list(audit.failures) == ["model.safetensors"]


def test_many_threads_get_larger_chunks_unless_the_work_is_slow(tmp_path):
    source = Checkpoint.open(write_sparse_llama(tmp_path / "in", 4096, 14336, 256, layers=1))
    dense = source["model.layers.0.mlp.up_proj.weight"]._node

    def chunk_elements(node, threads):
        budget = Computation([node], Limits(4 << 30, threads)).budget
        return math.prod(budget.chunker.tiling(node).tile)

    quick, slow = cast(dense, FLOAT32, ""), ggml.encode(dense, ggml_types.Q4_K, "")
    assert chunk_elements(quick, 16) == chunk_elements(quick, 32) == 4 * chunk_elements(quick, 2)
    assert chunk_elements(slow, 16) == chunk_elements(slow, 2)


@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_evaluate_runs_under_the_cap_on_device_memory(llama, monkeypatch, names):
    def stop(models, reference, data, samples, length, limits, progress):
        raise RefusedError(f"{limits.device} {limits.max_device_memory}")

    monkeypatch.setattr("lazyckpt.api.evaluation.evaluate", stop)
    options = {"device": "CUDA", "max_device_memory": "1KiB"}
    with pytest.raises(RefusedError, match="cuda 1024"):
        if len(names) == 1:
            Checkpoint.open(llama).evaluate(llama, [[1, 2]], **options)
        else:
            lazyckpt.evaluate_all(dict.fromkeys(names, llama), llama, [[1, 2]], **options)


def test_the_actions_that_a_plan_lists_add_up(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.engine.report._MOST_ACTIONS_SHOWN", 0)
    source = Checkpoint.open(llama)
    assert f"\n  others: {len(source)}\n" in str(source.cast("float32").explain())


@pytest.mark.parametrize(("least", "free", "cap"), [(0.5, 64, 2), (3, 64, 6), (3, 8, 4), (3, 4, 3)])
def test_the_default_cap_leaves_a_large_job_room_for_threads(monkeypatch, least, free, cap):
    monkeypatch.setattr("lazyckpt.storage.system.available_bytes", lambda: free << 30)
    assert settle_cap(Limits(), int(least * 2**30))[0] == cap << 30
