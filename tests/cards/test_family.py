"""The card of a family of builds, and putting it into outputs that exist."""

import io
import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError, verify_checksums
from lazyckpt.api.cards import Build, build_of, family_files, published_folder, put_files, refuse_missing_plotter
from tests.cards.reading import ReadCard
from tests.containers.gguf.models import write_llama
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import read_files


def read_file(location, name, options):
    file = published_folder(location, options).neighbour(name)
    return file and file.read(0, file.size)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("family") / "model", layers=1)
    (folder / "README.md").write_text("---\nlicense: mit\n---\nThe source.\n")
    (folder / "LICENSE").write_text("Terms.")
    return Checkpoint.open(folder)


def figures(kl):
    return SimpleNamespace(to_dict=lambda: {"kl": kl, "kl_p99": 10 * kl, "top1": 0.875, "tokens": 4096})


def save_family(source, root):
    """Two GGUFs in one folder, and FP8 in another."""
    place = root if root.startswith("hf://") else "x"
    reports = {name: source.quantize(name).save(f"{root}-GGUF/{name}.gguf") for name in ("q4_0", "q8_0")}
    builds = [
        build_of(reports[name], name, f"{place}-GGUF", figures(kl)) for name, kl in (("q4_0", 0.25), ("q8_0", 1e-3))
    ]
    return [*builds, build_of(source.quantize("fp8").save(f"{root}-fp8"), "fp8", f"{place}-fp8")]


@pytest.mark.parametrize("root", ["hf://me/x", "{folder}/x", "memory://{name}/x"])
def test_each_output_gets_the_familys_card_and_stays_intact(hub, source, tmp_path, root):
    root = root.format(folder=tmp_path, name=tmp_path.name)
    assert read_file(f"{root}-GGUF", "family.json", {}) is None
    builds = save_family(source, root)
    record = json.dumps([build.to_dict() for build in builds]).encode()
    commits = len(hub.seen("commit"))
    for _ in range(2):
        for build, location in ((builds[0], f"{root}-GGUF"), (builds[2], f"{root}-fp8")):
            files = family_files(source._model, builds, build.place, location, {}, data="/home/me/held-out.txt")
            assert put_files(location, files | {"family.json": record}, {}) == []
            assert {name: read_file(location, name, {}) for name in files} == files
    assert len(hub.seen("commit")) - commits == (2 if root.startswith("hf://") else 0)
    assert list(map(Build.from_dict, json.loads(read_file(f"{root}-GGUF", "family.json", {})))) == builds

    ggufs, fp8 = (ReadCard(read_file(f"{root}-{name}", "README.md", {})) for name in ("GGUF", "fp8"))
    assert (ggufs.metadata["library_name"], fp8.metadata["library_name"]) == ("gguf", "transformers")
    columns = ("KL", "KL, 99th percentile", "Top-1 agreement")
    assert [fp8.table["q4_0"][name] for name in columns] == ["0.25", "2.5", "87.5%"]
    assert [fp8.table["fp8"][name] for name in columns] == ["", "", ""]
    assert ggufs.pictures == ["kl.png"] and "/home/me" not in ggufs.text and tmp_path.name not in ggufs.text
    assert read_file(f"{root}-GGUF", "LICENSE", {}) == b"Terms."
    if root.startswith("hf://"):
        assert "https://huggingface.co/me/x-fp8" in ggufs.links
        assert "https://huggingface.co/me/x-GGUF/blob/main/q4_0.gguf" in fp8.links
    else:
        assert "./../x-fp8" in ggufs.links and "./../x-GGUF/q4_0.gguf" in fp8.links

    assert "README.md" in verify_checksums(f"{root}-fp8").checked and verify_checksums(f"{root}-fp8").ok
    assert save_family(source, root) == builds
    assert read_file(f"{root}-fp8", "README.md", {}) == files["README.md"]


def test_a_replaced_gguf_loses_its_figures_and_the_plot(hub, source):
    builds = save_family(source, "hf://me/x")
    put_files("hf://me/x-GGUF", family_files(source._model, builds, "hf://me/x-GGUF", "hf://me/x-GGUF", {}), {})
    source.quantize("q5_0").save("hf://me/x-GGUF/q5_0.gguf")
    card = ReadCard(hub.files("me/x-GGUF")["README.md"])
    assert (card.table["q4_0"]["KL"], card.table["q5_0"]["KL"], card.pictures) == ("0.25", "", ["kl.png"])
    source.quantize("q4_1").save("hf://me/x-GGUF/q4_0.gguf", overwrite=True)
    card = ReadCard(hub.files("me/x-GGUF")["README.md"])
    assert (card.table["q4_1"]["KL"], card.pictures) == ("", []) and "q4_0" not in card.table


def test_a_build_made_from_a_build_does_not_take_its_plot(source, tmp_path):
    built = build_of(source.quantize("fp8").save(tmp_path / "fp8"), "fp8", ".", figures(0.1))
    put_files(tmp_path / "fp8", family_files(source._model, [built], ".", tmp_path / "fp8", {}), {})
    report = Checkpoint.open(tmp_path / "fp8").dequantize().save(tmp_path / "dense")
    card = ReadCard((tmp_path / "dense" / "README.md").read_bytes())
    assert "kl.png" not in report.plan.files and card.pictures == [] and card.text.endswith("The source.\n")


def test_what_is_someone_elses_stays_even_with_overwrite(source, tmp_path):
    source.quantize("fp8").save(tmp_path / "out")
    with (tmp_path / "out" / "README.md").open("a") as card:
        card.write("Mine.")
    before = read_files(tmp_path / "out")
    names = ["README.md", "LICENSE", "config.json", "lazyckpt.json"]
    assert put_files(tmp_path / "out", dict.fromkeys([*names, "new.txt"], b"x"), {"overwrite": True}) == names
    assert read_files(tmp_path / "out") == before | {"new.txt": b"x"}
    with pytest.raises(RefusedError, match="within the output's folder"):
        put_files(tmp_path / "out", {"../new.txt": b"x"}, {})


def test_someone_elses_picture_stays_and_is_not_shown_as_the_plot(source, tmp_path):
    def publish(kl):
        files = family_files(source._model, [BUILD.measured(figures(kl))], ".", tmp_path, {})
        return put_files(tmp_path, files, {}), ReadCard((tmp_path / "README.md").read_bytes()).pictures

    assert publish(0.1) == publish(0.2) == ([], ["kl.png"])
    (tmp_path / "kl.png").write_bytes(b"Mine.")
    assert publish(0.3) == (["kl.png"], []) and (tmp_path / "kl.png").read_bytes() == b"Mine."


def test_a_card_that_someone_commits_meanwhile_stays(hub):
    hub.add("me/out", {})
    hub.fail("commit", lambda: hub.add("me/out", {"README.md": b"Mine."}))
    assert put_files("hf://me/out", {"README.md": b"Ours.", "a.json": b"{}"}, {}) == ["README.md"]
    assert hub.files("me/out") == {"README.md": b"Mine.", "a.json": b"{}"}
    with pytest.raises(RefusedError, match="does not exist"):
        put_files("hf://me/absent", {"a.json": b"{}"}, {})


def test_a_public_card_leaves_out_a_private_sibling(hub, source):
    hub.add("me/x-GGUF", {})
    builds = save_family(source, "hf://me/x")
    files = family_files(source._model, builds, "hf://me/x-GGUF", "hf://me/x-GGUF", {})
    assert hub.repos["me/x-fp8"].private and b"fp8" not in files["README.md"]


BUILD = Build("q4", ".", {"m.gguf": 10**9}, 4.5, {"llama.cpp": "loads"}, [{"step": "quantize"}], "gguf", ["gguf"])


def test_nothing_unmeasured_is_shown_and_then_no_plotter_is_needed(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(RefusedError, match=r"pip install .*matplotlib"):
        refuse_missing_plotter()
    files = family_files(source._model, [BUILD.measured(figures(math.nan))], ".", tmp_path, {})
    assert files.keys() == {"README.md", "LICENSE"} and "KL" not in ReadCard(files["README.md"]).text


def test_the_plot_puts_a_smaller_and_worse_build_up_and_to_the_left(source, tmp_path):
    from matplotlib.image import imread

    small = replace(BUILD, name="$\\bad{$ 模型", files={"s.gguf": 10**8}, library="other", kl=1.0)
    picture = family_files(source._model, [small, replace(BUILD, kl=0.01)], ".", tmp_path, {})["kl.png"]
    pixels = imread(io.BytesIO(picture))
    # matplotlib's first colour is a blue, and its second an orange. The legend has both, at the top right.
    blue, orange = ((pixels[..., one] - pixels[..., other] > 0.5).nonzero() for one, other in ((2, 0), (0, 2)))
    height, width, _ = pixels.shape
    assert blue[0].max() < height / 3 and blue[1].min() < width / 3
    assert orange[0].max() > 2 * height / 3 and orange[1].min() > 2 * width / 3


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["step", "a"]), inner),
    max_leaves=4,
)


@settings(max_examples=60)
@given(key=st.sampled_from([*BUILD.to_dict(), "unknown"]), value=JSON)
def test_a_damaged_record_is_refused_or_gives_a_card(source, key, value):
    try:
        build = Build.from_dict(BUILD.to_dict() | {key: value})
    except RefusedError:
        return
    build = replace(build, kl=None)  # Plotting is slow.
    assert ReadCard(family_files(source._model, [build], build.place, "unused", {})["README.md"]).metadata


@pytest.mark.parametrize("place", ["/home/me/x", "~/x", "C:\\x", "s3://bucket/x", "../x"])
def test_a_place_that_would_publish_a_private_path_is_refused(place):
    with pytest.raises(RefusedError, match="a path within its family"):
        replace(BUILD, place=place)
