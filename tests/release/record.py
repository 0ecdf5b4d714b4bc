"""Records what the first release (commit 5052ac1) wrote and accepted, for `tests/test_release.py`.

Run it only after adding a job, from `tests/`, with a checkout of that commit:

    PYTHONPATH=$RELEASE:$RELEASE/kernels python -m release.record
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
from .jobs import JOBS, STORED_JOBS

HERE = Path(__file__).resolve().parent


def record_jobs():
    digests = {}
    for name, job in JOBS.items():
        checkpoint = job.checkpoint()
        output = Path("outputs", name, job.output)
        output.parent.mkdir(parents=True)
        checkpoint.save(output, **job.save_options)
        digests[name] = {"lazy": digest_checkpoint(checkpoint), "saved": digest_output(output)}
    return digests


def record_stored_outputs():
    """An output that is already there is never written again."""
    digests = {}
    (HERE / "stored").mkdir(exist_ok=True)
    for job in STORED_JOBS:
        output = HERE / "stored" / job.output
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
        "flags": {command: flags_of(command) for command in ("convert", "inspect", "verify")},
        "json_keys": {line: list(json.loads(run_command(*line.split()))) for line in commands},
    }


def main():
    if Path(lazyckpt.__file__).is_relative_to(HERE.parents[1]):
        sys.exit("This would record the present code. Put the release on PYTHONPATH.")
    warnings.simplefilter("ignore", lazyckpt.LazyCkptWarning)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs(Path(folder))
        records = {
            "jobs.json": record_jobs(),
            "stored.json": record_stored_outputs(),
            "interface.json": record_interface(),
        }
    for name, record in records.items():
        (HERE / name).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
