"""`release`: each variant equals its own save, the cards tell the truth, and a second run does only what is new."""

import json
import math
import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from huggingface_hub import constants

from benchmarks.measure import LAZYCKPT, checkout_environment
from lazyckpt import Checkpoint, JobError, LazyCkptWarning, RefusedError, verify_checksums
from lazyckpt.api.release import run
from lazyckpt.cli import main
from lazyckpt.engine.work import Work
from tests.cards.reading import ReadCard
from tests.containers.gguf.models import write_llama
from tests.inference.support import random_ids
from tests.storage.hub.conftest import hub  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

CALIBRATION, HELD_OUT = random_ids(seed=0), random_ids(seed=1)
OF_THE_FAMILY = ("README.md", "release.json", "kl.png", "LICENSE", ".gitattributes")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("release") / "model")
    (folder / "README.md").write_text("---\nlicense: mit\n---\nThe bf16 model.\n")
    (folder / "LICENSE").write_text("Terms.")
    return folder


@pytest.fixture(scope="module")
def saved_calibration(source):
    path = source.parent / "calibration.safetensors"
    Checkpoint.open(source).calibrate(CALIBRATION).save(path)
    return path


def card(folder):
    return ReadCard((folder / "README.md").read_bytes())


def model_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in OF_THE_FAMILY}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_each_variant_equals_its_own_save_and_the_card_has_its_figures(source, saved_calibration, tmp_path):
    model, calibrated = Checkpoint.open(source), {"calibration": saved_calibration}
    alone = {
        "q8_0": ("x-GGUF/x-Q8_0.gguf", model.quantize("q8_0")),
        "q4_k_m": ("x-GGUF/x-Q4_K_M.gguf", model.quantize("q4_k_m", **calibrated)),
        "gguf@5bpw": ("x-GGUF/x-5bpw.gguf", model.quantize("gguf", fit="5bpw", **calibrated)),
        "mlx@5bpw": ("x-mlx-5bpw", model.quantize("mlx", fit="5bpw", **calibrated)),
        "fp8": ("x-fp8", model.quantize("fp8")),
        "int4": ("x-int4", model.quantize("int4", **calibrated)),
    }
    result = model.release(tmp_path / "all/x-{variant}", list(alone), data=HELD_OUT, **calibrated)
    builds = {build.variant: build for build in result.builds}
    assert builds.keys() == alone.keys() and all(build.is_new for build in result.builds)
    for name, (path, chain) in alone.items():
        released, own = tmp_path / "all" / path, tmp_path / "each" / path
        chain.save(own)
        assert released.read_bytes() == own.read_bytes() if own.is_file() else model_files(released) == model_files(own)
        assert verify_checksums(released).ok and builds[name].destination == str(released)
        figures = Checkpoint.open(own).evaluate(model, HELD_OUT)
        assert (builds[name].kl, builds[name].kl_p99, builds[name].top1) == (figures.kl, figures.kl_p99, figures.top1)

    for folder in (tmp_path / "all").iterdir():
        read = card(folder)
        assert read.metadata["license"] == "mit" and read.pictures == ["kl.png"] and (folder / "LICENSE").exists()
        assert {name: float(row["KL"]) for name, row in read.table.items()} == {
            name: pytest.approx(build.kl, rel=0.01) for name, build in builds.items()
        }
        assert all((folder / link).exists() for link in read.links if link.startswith("."))
        assert str(tmp_path.parent) not in read.text + (folder / "release.json").read_text()
    model.calibrate(CALIBRATION).save(tmp_path / "imatrix.gguf")
    imatrices = tmp_path / "all/x-GGUF/imatrix.gguf", tmp_path / "imatrix.gguf"
    published, own = (model.quantize("q4_k_m", calibration=path)["lm_head.weight"].numpy() for path in imatrices)
    assert (published == own).all()


def test_variants_by_gptq_share_their_passes_and_equal_their_own_saves(source, tmp_path, monkeypatch):
    model, recipe = Checkpoint.open(source), {"calibration": CALIBRATION, "method": "gptq"}
    passes, compute = [], Work._compute
    monkeypatch.setattr(Work, "_compute", lambda work, *rest: passes.append(work.activity) or compute(work, *rest))
    result = model.release(tmp_path / "x", "q4_k_m,int4,mlx,gguf@5bpw,fp8", **recipe)
    assert passes == ["Calibrating", "Quantizing"]
    places = {build.variant: build.destination for build in result.builds}
    for name in ("q4_k_m", "int4", "mlx"):
        assert model.quantize(name, **recipe).verify(places[name], max_error=0), name
    assert model.quantize("gguf", fit="5bpw", **recipe).verify(places["gguf@5bpw"], max_error=0)
    assert {path.name for path in (tmp_path / "x").iterdir() if path.is_dir()} == {"int4", "mlx", "fp8"}


def test_one_more_variant_makes_and_measures_only_that(source, tmp_path, monkeypatch):
    model, dst = Checkpoint.open(source), tmp_path / "x-{variant}"
    model.release(dst, "q8_0,fp8", data=HELD_OUT)
    before, evaluated, evaluate = times(tmp_path), [], run.evaluate
    monkeypatch.setattr(run, "evaluate", lambda own, *rest: evaluated.extend(own) or evaluate(own, *rest))

    assert not any(build.is_new for build in model.release(dst, "q8_0,fp8", data=HELD_OUT).builds)
    assert times(tmp_path) == before and not evaluated
    for variants, new in (("q8_0,fp8,q4_0", "q4_0"), ("mlx", "mlx")):
        evaluated.clear()
        result = model.release(dst, variants, data=HELD_OUT)
        assert [build.destination for build in result.builds if build.is_new] == evaluated
        assert [build.variant for build in result.builds if build.is_new] == [new]
    assert all(times(tmp_path)[path] == time for path, time in before.items() if path.name not in OF_THE_FAMILY)
    for folder in tmp_path.iterdir():
        assert {name for name, row in card(folder).table.items() if row["KL"]} == {"q8_0", "fp8", "q4_0", "mlx"}


def test_the_amount_of_data_can_be_limited_and_the_output_points_to_the_cards(source, tmp_path, capsys):
    data, dst = tmp_path / "ids.json", tmp_path / "x"
    data.write_text(json.dumps(HELD_OUT))
    words = ["release", str(source), str(dst), "--variants", "q8_0"]
    assert main([*words, "--samples", "2", "--data", str(data)]) == 2
    assert "--data-samples" in capsys.readouterr().err
    assert main([*words, "--data-samples", "2"]) == 2
    assert "need data (--data)" in capsys.readouterr().err
    assert main([*words, "--data", str(data), "--data-samples", "5", "--data-length", "30"]) == 0
    assert "on 145 tokens" in card(dst).text
    printed = capsys.readouterr().out
    assert all(text in printed for text in (f"{dst}/README.md", f"{dst}/kl.png", "do not name the source"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (HELD_OUT, {"data_samples": 0}, "^data_samples: expected"),
        (HELD_OUT, {"data_length": 1}, "^data_length: expected"),
        ([[1, 2]] * 2049, {}, "Set data_samples"),
        ([[1] * 200_000], {}, "Set data_length"),
    ],
)
def test_a_refused_amount_of_data_names_the_releases_own_option(source, tmp_path, data, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(source).release(tmp_path / "x", "q8_0", data=data, dry_run=True, **options)


def test_other_data_measures_every_build_again_and_a_deleted_build_leaves_the_card(source, tmp_path):
    model, dst = Checkpoint.open(source), tmp_path / "x"
    model.release(dst, "q8_0,q4_0,fp8", data=HELD_OUT)
    (dst / "x-Q4_0.gguf").unlink()
    result = model.release(dst, "q8_0", data=CALIBRATION)
    assert {build.variant: build.kl for build in result.builds} == {
        build.variant: Checkpoint.open(build.destination).evaluate(model, CALIBRATION).kl for build in result.builds
    }
    assert card(dst).table.keys() == card(dst / "fp8").table.keys() == {"q8_0", "fp8"}


def test_builds_of_another_model_are_not_replaced_unasked_nor_listed_as_its_own(source, tmp_path):
    model, dst = Checkpoint.open(source), tmp_path / "x"
    model.release(dst, "q8_0,q4_0", data=HELD_OUT)
    other, before = model.keep_layers([1, 0]), times(dst)
    with pytest.raises(RefusedError, match="already exists"):
        other.release(dst, "q8_0")
    assert times(dst) == before
    with pytest.warns(LazyCkptWarning, match="source has changed since q4_0"):
        result = other.release(dst, "q8_0", overwrite=True)
    assert [(build.variant, build.kl) for build in result.builds] == [("q8_0", None)]
    assert list(card(dst).table) == ["q8_0"] and not card(dst).pictures and (dst / "x-Q4_0.gguf").exists()


def test_another_model_neither_takes_the_card_unasked_nor_leaves_a_false_one(source, tmp_path):
    model, dst = Checkpoint.open(source), tmp_path / "x"
    model.release(dst, "q8_0,fp8")
    other, before = model.keep_layers([1, 0]), times(dst)
    with pytest.raises(RefusedError, match="has fp8, q8_0 from another source"):
        other.release(dst, "q4_0")
    with pytest.raises(RefusedError, match=r"cards of fp8.* list builds that this would replace"):
        other.release(dst, "q8_0", overwrite=True)
    assert times(dst) == before
    other.release(dst, "q4_0", overwrite=True)
    assert list(card(dst).table) == ["q4_0"] and "does not describe `x-Q8_0.gguf`" in card(dst).text


def test_a_source_whose_times_changed_keeps_its_family_and_figures(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "source")
    first = Checkpoint.open(copy).release(tmp_path / "x", "q8_0,fp8", data=HELD_OUT)
    os.utime(copy / "model.safetensors")
    second = Checkpoint.open(copy).release(tmp_path / "x", "q8_0,q4_0")
    figures = {build.variant: build.kl for build in first.builds} | {"q4_0": None}
    assert {build.variant: build.kl for build in second.builds} == figures


def test_variants_are_added_with_the_same_arguments_on_any_machine(hub, source, tmp_path, monkeypatch):
    hub.add("org/model", source)
    runs = ["q4_k_m,int4", "q4_k_m,int4,gguf@5bpw", "q3_k_m", "q8_0", "gguf@5bpw,q4_k_m"]
    made = []
    for number, variants in enumerate(runs):
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / str(number)))  # No journal is left.
        arguments = {"dst": "hf://me/x-{variant}", "variants": variants, "calibration": CALIBRATION}
        plan = Checkpoint.open("org/model").release(**arguments, dry_run=True)
        result = Checkpoint.open("org/model").release(**arguments)
        made.append(sorted(build.variant for build in result.builds if build.is_new))
        assert made[-1] == sorted(plan.plans) and len(plan.builds) == len(result.builds)
    assert made == [["int4", "q4_k_m"], ["gguf@5bpw"], ["q3_k_m"], ["q8_0"], []]
    assert len(ReadCard(hub.files("me/x-int4")["README.md"]).table) == 5
    with pytest.raises(RefusedError, match="overwrite"):
        Checkpoint.open("org/model").release("hf://me/x-{variant}", "int4", calibration=HELD_OUT)


@pytest.mark.parametrize("root", ["{}/x", "hf://me/x"])
def test_a_build_that_was_replaced_by_one_of_its_size_loses_its_figures(hub, source, tmp_path, root):
    model, dst = Checkpoint.open(source), root.format(tmp_path)
    result = model.release(dst, "q4_k_m,int4,q8_0", calibration=CALIBRATION, data=HELD_OUT)
    for build in result.builds:
        if build.variant != "q8_0":
            report = model.quantize(build.variant, calibration=HELD_OUT).save(build.destination, overwrite=True)
            assert build.size in report.plan.files.values()
    assert [build.variant for build in model.release(dst, "q8_0").builds] == ["q8_0"]


def test_a_repo_of_folders_has_a_card_at_its_top_by_which_later_variants_join(hub, source):
    for variant in ("fp8", "mlx"):
        Checkpoint.open(source).release("hf://me/x", variant)
    read = ReadCard(hub.files("me/x")["README.md"])
    assert read.table.keys() == {"fp8", "mlx"} and read.metadata == {"license": "mit", "tags": ["lazyckpt"]}
    assert "https://huggingface.co/me/x/tree/main/fp8" in read.links and "LICENSE" in hub.files("me/x")


def test_a_build_that_predicts_nan_fails_the_release(source, tmp_path, monkeypatch):
    evaluate = run.evaluate
    monkeypatch.setattr(
        run, "evaluate", lambda *given: {name: replace(one, kl=math.nan) for name, one in evaluate(*given).items()}
    )
    for _ in range(2):
        with pytest.raises(JobError, match="predictions of q8_0 are NaN"):
            Checkpoint.open(source).release(tmp_path / "x", "q8_0", data=HELD_OUT)


def test_a_misspelled_placeholder_is_refused(source, tmp_path):
    with pytest.raises(RefusedError, match="only placeholder"):
        Checkpoint.open(source).release(tmp_path / "x-{Variant}", "q8_0")


def test_an_edited_card_stays(source, tmp_path):
    model = Checkpoint.open(source)
    model.release(tmp_path / "x", "q8_0")
    edited = (tmp_path / "x/README.md").read_text() + "\nMy thanks.\n"
    (tmp_path / "x/README.md").write_text(edited)
    with pytest.warns(LazyCkptWarning, match="is someone's own"):
        model.release(tmp_path / "x", "q4_0")
    assert (tmp_path / "x/README.md").read_text() == edited


def test_a_release_into_a_models_own_repo_leaves_its_card(hub, source):
    Checkpoint.open(source).keep_layers([1, 0]).save("hf://me/x")
    before = hub.files("me/x")["README.md"]
    with pytest.warns(LazyCkptWarning, match="is someone's own"):
        Checkpoint.open("me/x").release("hf://me/x", "q8_0,fp8")
    assert hub.files("me/x")["README.md"] == before
    assert ReadCard(hub.files("me/x")["fp8/README.md"]).table.keys() == {"q8_0", "fp8"}


def test_a_dry_run_writes_nothing_and_gives_the_sizes(source, saved_calibration, tmp_path):
    arguments = (tmp_path / "x", "q4_k_m,gguf@5bpw,fp8"), {"calibration": saved_calibration, "data": HELD_OUT}
    plan = Checkpoint.open(source).release(*arguments[0], **arguments[1], dry_run=True)
    assert not list(tmp_path.iterdir()) and plan.operations > 0 and plan.seconds > 0
    assert max(plan.min_memory, plan.expected_memory) <= plan.max_memory
    assert plan.download_bytes == plan.upload_bytes == 0
    result = Checkpoint.open(source).release(*arguments[0], **arguments[1])
    planned, made = ({build.variant: build.size for build in one.builds} for one in (plan, result))
    assert planned == made and plan.disk_bytes >= sum(made.values())
    assert json.loads(json.dumps(plan.to_dict()))["builds"] == plan.rows() and "Download" in str(plan)


@pytest.mark.parametrize(
    ("variants", "arguments", "message"),
    [
        ("", {}, "at least one"),
        ("q8_0,Q8_0", {}, "named twice"),
        ("q8_0,q9", {}, "Unknown variant 'q9'"),
        ("q8_0,../x", {}, "expected a format"),
        ("q8_0,gguf@4bpw", {}, "gguf@4bpw: .*calibration"),
        ("q8_0,gguf@1bpw", {"calibration": CALIBRATION}, "gguf@1bpw: "),
        ("q8_0,fp8@8bpw", {"calibration": CALIBRATION}, "fp8@8bpw: "),
        ("q8_0,fp8", {"calibration": CALIBRATION}, "use for a calibration"),
        ("q4_k_m", {"method": "gptq"}, "needs a calibration"),
        ("q8_0", {"target": "vllm"}, "only one loader"),
        ("q8_0", {"data": "missing.txt"}, "missing.txt"),
        ("q8_0", {"data": HELD_OUT, "max_memory": "200MiB"}, "max_memory"),
        ("q8_0", {"create_pr": True}, "no use for create_pr"),
    ],
)
def test_a_release_that_cannot_work_is_refused_before_anything_is_written(
    source, tmp_path, variants, arguments, message
):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(source).release(tmp_path / "x", variants, **arguments)
    assert not list(tmp_path.iterdir())


def test_someone_elses_release_json_stays(source, tmp_path):
    (tmp_path / "release.json").write_text('{"tag": "v1"}')
    with pytest.raises(RefusedError, match="is not lazyckpt's"):
        Checkpoint.open(source).release(tmp_path, "q8_0")
    assert [path.name for path in tmp_path.iterdir()] == ["release.json"]


def test_the_command_applies_its_steps_to_every_variant(source, tmp_path, capsys):
    assert (
        main(["release", str(source), str(tmp_path / "x"), "--layers", "1", "--variants", "q8_0, fp8", "--json"]) == 0
    )
    builds = json.loads(capsys.readouterr().out)["builds"]
    assert [Checkpoint.open(build["destination"]).config["num_hidden_layers"] for build in builds] == [1, 1]
    assert main(["release", str(source), str(tmp_path / "y"), "--variants", "q8_0", "--layers", "1"]) == 2


@pytest.mark.parametrize(("route", "after"), [("put_part", 2), ("commit", 1), ("commit", 5)])
def test_a_kill_between_hubs_resumes(hub, source, saved_calibration, route, after):
    hub.add("org/model", source)
    words = ["release", "org/model", "hf://me/x-{variant}", "--variants", "q8_0,gguf@5bpw,fp8"]
    words += ["--calibration", str(saved_calibration)]
    with subprocess.Popen([*LAZYCKPT, *words], env=checkout_environment()) as process:
        hub.fail(route, lambda: process.kill() or "lost", after=after)
    assert process.returncode == -9 and main(words) == 0
    resumed = {name: hub.files(name) for name in ("me/x-GGUF", "me/x-fp8")}
    for name in resumed:
        del hub.repos[name]
    assert main(words) == 0
    assert resumed == {name: hub.files(name) for name in resumed}
    assert ReadCard(resumed["me/x-GGUF"]["README.md"]).metadata["base_model"] in ("org/model", ["org/model"])


def test_fitted_variants_download_little_more_than_the_source(hub, tmp_path):
    source = write_llama(tmp_path / "source", hidden=1024, mlp=2048, layers=1)
    Checkpoint.open(source).calibrate(CALIBRATION).save(tmp_path / "c.safetensors")
    hub.add("org/model", source)
    recipe = {"calibration": tmp_path / "c.safetensors"}
    Checkpoint.open("org/model").release(tmp_path / "x", "q8_0,gguf@5bpw,mlx@5bpw", **recipe)
    assert sum(request.sent for request in hub.seen("download")) < 1.1 * sum(map(len, hub.files("org/model").values()))
    assert Checkpoint.open(source).quantize("mlx", fit="5bpw", **recipe).verify(tmp_path / "x/mlx-5bpw", max_error=0)
