"""Records what a release wrote and accepted, for `tests/test_release.py`.

Run it only after adding a job, from `tests/`, with a checkout of the release's commit:

    PYTHONPATH=$RELEASE:$RELEASE/kernels python -m release.record COMMIT
"""

import contextlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from inspect import Parameter
from pathlib import Path

import lazyckpt

from .digests import digest_checkpoint, digest_output
from .inputs import write_inputs
from .jobs import RELEASES

HERE = Path(__file__).resolve().parent
# Each command, with a name that a release exports if it has that command.
COMMANDS = dict.fromkeys(("convert", "inspect", "verify"), "Checkpoint")
COMMANDS |= {"check": "Check", "calibrate": "Calibration", "evaluate": "Evaluation"}


def record_jobs(jobs):
    digests = {}
    for name, job in jobs.items():
        checkpoint = job.checkpoint()
        output = Path("outputs", name, job.output)
        output.parent.mkdir(parents=True)
        checkpoint.save(output, **job.save_options)
        digests[name] = {"lazy": digest_checkpoint(checkpoint), "saved": digest_output(output)}
    return digests


def record_stored_outputs(jobs, folder):
    """An output that is already there is never written again."""
    digests = {}
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        output = folder / job.output
        if not output.exists():
            job.checkpoint().save(output, **job.save_options)
        digests[job.output] = digest_checkpoint(lazyckpt.Checkpoint.open(output))
    return digests


def parameters_of(method):
    """How a method can be called. A parameter is written as `name` or `name=default`."""
    by_kind = defaultdict(list)
    for parameter in inspect.signature(method).parameters.values():
        by_kind[parameter.kind].append(str(parameter.replace(annotation=Parameter.empty)))
    return {
        "positional": by_kind[Parameter.POSITIONAL_OR_KEYWORD],
        "keyword": by_kind[Parameter.KEYWORD_ONLY],
        "more_positional": Parameter.VAR_POSITIONAL in by_kind,
        "more_keywords": Parameter.VAR_KEYWORD in by_kind,
    }


def signatures_of(cls):
    return {
        f"{cls.__name__}.{name}": parameters_of(method)
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if name in vars(cls) and not name.startswith("_")
    }


def run_command(*arguments):
    command = [sys.executable, "-m", "lazyckpt", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def flags_of(command):
    """Each flag, with the placeholder of its value if it takes one."""
    listed = re.findall(r"^  (--.*?)(?:  |$)", run_command(command, "--help"), re.MULTILINE)
    return [flag for line in listed for flag in line.split(", ")]


def record_interface():
    commands = [
        "convert llama planned --dry-run --json",
        "convert llama written --quantize fp8 --json",
        "inspect written --json",
        "verify written --json",
        "verify written llama --json",
    ]
    return {
        "exports": lazyckpt.__all__,
        "signatures": signatures_of(lazyckpt.Checkpoint) | signatures_of(lazyckpt.LazyTensor),
        "flags": {command: flags_of(command) for command in COMMANDS if hasattr(lazyckpt, COMMANDS[command])},
        "json_keys": {line: list(json.loads(run_command(*line.split()))) for line in commands},
    }


def main():
    if Path(lazyckpt.__file__).is_relative_to(HERE.parents[1]):
        sys.exit("This would record the present code. Put the release on PYTHONPATH.")
    warnings.simplefilter("ignore", lazyckpt.LazyCkptWarning)
    (commit,) = sys.argv[1:]
    jobs, stored_jobs = RELEASES[commit]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs(Path(folder))
        records = {
            "stored.json": record_stored_outputs(stored_jobs, HERE / commit / "stored"),
            "jobs.json": record_jobs(jobs),
            "interface.json": record_interface(),
        }
    for name, record in records.items():
        (HERE / commit / name).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
