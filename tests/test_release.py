"""What each release wrote, stored and accepted still holds. `release/record.py` made the records."""

import inspect
import json
from functools import partialmethod
from pathlib import Path

import pytest

import lazyckpt
from lazyckpt import Checkpoint
from lazyckpt.cli import main
from lazyckpt.cli.commands import build_parser
from tests.release.digests import digest_checkpoint, digest_output
from tests.release.inputs import write_inputs
from tests.release.jobs import RELEASES
from tests.release.record import parameters_of

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

RECORDS = Path(__file__).with_name("release")


def recorded(name):
    return {commit: json.loads((RECORDS / commit / name).read_text()) for commit in RELEASES}


JOBS = {name: job for jobs, _ in RELEASES.values() for name, job in jobs.items()}
WRITTEN = {name: digests for jobs in recorded("jobs.json").values() for name, digests in jobs.items()}
STORED = {
    f"{commit}/stored/{name}": each for commit, own in recorded("stored.json").items() for name, each in own.items()
}
INTERFACES = recorded("interface.json")

# What must differ because the release had it wrong.
CORRECTED = {
    # Its config kept a group for a format that no weight had any more. `lazyckpt.json` has the config's checksum.
    "mixed-partly-decoded": {"config", "config.json", "lazyckpt.json"},
    # Their configs left out defaults, for which mlx-lm takes its own.
    **{name: {"config", "config.json", "lazyckpt.json"} for name in ("mlx", "mlx-3-bits")},
}

# These inputs lack a few weights that their configs call for, or get names that no loader knows.
PARTIAL_MODELS = ("experts", "gpt2", "gpt-oss", "rename")

# The steps that a flag could follow, for the flags that belong to a step.
QUANTIZING = ["--quantize 1", "--fake-quantize 1"]
STEPS_BEFORE = {
    "--include": [*QUANTIZING, "--dequantize"],
    "--exclude": [*QUANTIZING, "--dequantize"],
    "--dtype": ["--dequantize", "--lora 1", "--draft-head 1"],
    "--group-size": QUANTIZING,
    "--asymmetric": QUANTIZING,
    "--block-size": QUANTIZING,
    "--double-quant": QUANTIZING,
    "--lora-scaling": ["--lora 1"],
    "--draft-weights": ["--draft-head 1"],
    "--draft-layout": ["--draft-head 1"],
    "--draft-vocab": ["--draft-head 1"],
    "--draft-aux-layers": ["--draft-head 1"],
    "--draft-verifier": ["--draft-head 1"],
    "--draft-seed": ["--draft-head 1"],
    **dict.fromkeys(("--bits", "--method", "--calibration", "--samples", "--length"), QUANTIZING),
    **dict.fromkeys(("--activations", "--target"), QUANTIZING[:1]),
    **{flag: ["--lora 1"] for flag in ("--lora-strength", "--lora-expert-order")},
    **{flag: ["--merge 1"] for flag in ("--weights", "--base", "--density", "--t", "--seed")},
    "--rank": ["--extract-lora 1"],
}


@pytest.fixture(params=INTERFACES)
def interface(request):
    return INTERFACES[request.param]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_inputs(folder)
    return folder


def differences(found, recorded):
    return {key for key in {*found, *recorded} if found.get(key) != recorded.get(key)}


@pytest.mark.parametrize("name", sorted({*JOBS, *WRITTEN}))
def test_a_job_gives_what_the_release_gave(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    for step in ("lora_merge", "merge"):
        monkeypatch.setattr(Checkpoint, step, partialmethod(getattr(Checkpoint, step), rounding="nearest"))
    job = JOBS[name]
    checkpoint = job.checkpoint()
    output = tmp_path / job.output
    allow = ["config-mismatch", "misread"] if any(word in name for word in PARTIAL_MODELS) else None
    checkpoint.save(output, allow=allow, **job.save_options)

    corrected = CORRECTED.get(name, set())
    assert differences(digest_output(output), WRITTEN[name]["saved"]) == corrected & {"config.json", "lazyckpt.json"}
    assert differences(digest_checkpoint(checkpoint), WRITTEN[name]["lazy"]) == corrected & {"config"}
    assert main(["verify", str(output)]) == 0


@pytest.mark.parametrize("name", STORED)
def test_an_output_of_the_release_opens_whole_and_verifies(name):
    path = RECORDS / name
    assert digest_checkpoint(Checkpoint.open(path)) == STORED[name]
    assert main(["verify", str(path)]) == 0


def test_the_released_names_are_exported(interface):
    for name in interface["exports"]:
        assert name in lazyckpt.__all__
        assert hasattr(lazyckpt, name)


@pytest.mark.parametrize(("commit", "name"), [(c, name) for c in INTERFACES for name in INTERFACES[c]["signatures"]])
def test_a_method_keeps_its_released_parameters_and_defaults(commit, name):
    signatures = INTERFACES[commit]["signatures"]
    class_name, method_name = name.split(".")
    method = getattr(getattr(lazyckpt, class_name), method_name)
    released = signatures[name]
    if name == "Checkpoint.explain":  # Its `**save_options` stood for the keywords of `save`.
        keywords = signatures["Checkpoint.save"]["keyword"]
        released = released | {"keyword": keywords, "more_keywords": False}
    present = parameters_of(method)

    count = len(released["positional"])
    assert present["positional"][:count] == released["positional"]
    assert set(present["keyword"]) >= set(released["keyword"])
    assert present["more_positional"] >= released["more_positional"]
    assert present["more_keywords"] >= released["more_keywords"]
    added = set(present["positional"] + present["keyword"]) - set(released["positional"] + released["keyword"])
    assert all("=" in parameter for parameter in added), "a new parameter needs a default"


def test_explain_takes_every_released_option_of_save(inputs, interface):
    checkpoint = Checkpoint.open(inputs / "llama")
    parameters = inspect.signature(Checkpoint.save).parameters
    names = [keyword.split("=")[0] for keyword in interface["signatures"]["Checkpoint.save"]["keyword"]]
    defaults = {name: parameters[name].default for name in names}
    assert checkpoint.explain(**defaults).files == checkpoint.explain().files


@pytest.mark.parametrize(("commit", "command"), [(c, name) for c in INTERFACES for name in INTERFACES[c]["flags"]])
def test_a_command_accepts_its_released_flags(commit, command):
    parser = build_parser()
    paths = ["source"] if command in ("inspect", "check") else ["source", "other"]
    paths += ["--data", "1"] if command in ("calibrate", "evaluate") else []
    for usage in INTERFACES[commit]["flags"][command]:
        flag, *placeholder = usage.split()
        value = ["1=1" if flag in ("--rename", "--set") else "1"] if placeholder else []
        for step in STEPS_BEFORE.get(flag, [""]) if command == "convert" else [""]:
            _, unknown = parser.parse_known_args([command, *paths, *step.split(), flag, *value])
            assert unknown == []


def test_json_output_keeps_its_released_keys(tmp_path, inputs, monkeypatch, capsys, interface):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").symlink_to(inputs / "llama")
    for line, keys in interface["json_keys"].items():
        assert main(line.split()) == 0
        assert json.loads(capsys.readouterr().out).keys() >= set(keys)
