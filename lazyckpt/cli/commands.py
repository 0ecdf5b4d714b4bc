"""What each command does. A function here returns the exit status."""

import json
import sys
from argparse import Namespace
from typing import Any

from lazyckpt.checkpoint import Checkpoint
from lazyckpt.comparison import compare
from lazyckpt.description import Description
from lazyckpt.engine.audit import audit
from lazyckpt.engine.options import make_limits, plan_job
from lazyckpt.errors import printable
from lazyckpt.storage.locate import locate

_OUTPUT_OPTIONS = ("max_shard_size", "container", "compression", "overwrite")
_HUB_OPTIONS = ("token", "private", "create_pr", "commit_message")
_RESOURCE_OPTIONS = ("max_memory", "threads", "device", "max_device_memory", "scheduler")


def convert(arguments: Namespace) -> int:
    checkpoint = _open(arguments)
    for step in arguments.steps:
        checkpoint = getattr(checkpoint, step.method)(*step.arguments, **step.options)
    options = {name: getattr(arguments, name) for name in (*_OUTPUT_OPTIONS, *_HUB_OPTIONS, *_RESOURCE_OPTIONS)}
    job = plan_job(checkpoint._model, arguments.destination, arguments.whole_process, **options)
    if arguments.dry_run:
        job.check()
        _print(job.plan, arguments)
        return 0
    for warning in job.plan.warnings:
        _say(f"warning: {warning}")
    report = job.run(arguments.progress, announce=_say)
    for warning in report.warnings[len(job.plan.warnings) :]:
        _say(f"warning: {warning}")
    _print(report, arguments)
    return 0


def inspect(arguments: Namespace) -> int:
    _print(Description(_open(arguments)._model), arguments)
    return 0


def verify(arguments: Namespace) -> int:
    limits = make_limits(arguments.max_memory, arguments.threads, whole_process=arguments.whole_process)
    result: Any
    if arguments.reference is None:
        folder, entry = locate(arguments.source, arguments.revision, arguments.subfolder, arguments.token)
        result = audit(folder, entry, limits, arguments.progress)
    else:
        reference = Checkpoint.open(arguments.reference, token=arguments.token)
        result = compare(_open(arguments)._model, reference._model, arguments.min_cosine, limits, arguments.progress)
    _print(result, arguments)
    return 0 if result.ok else 1


def _open(arguments: Namespace) -> Checkpoint:
    return Checkpoint.open(
        arguments.source, revision=arguments.revision, subfolder=arguments.subfolder, token=arguments.token
    )


def _print(result: Any, arguments: Namespace) -> None:
    if arguments.json:
        json.dump(result.to_dict(), sys.stdout, indent=2)
        print()
    else:
        print(result)


def _say(message: str) -> None:
    print(f"lazyckpt: {printable(message)}", file=sys.stderr)
