"""What an output records of its making, and the identity by which an unfinished job resumes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage.identity import JobIdentity, digest_of
from lazyckpt.storage.source import MemorySource
from lazyckpt.version import __version__

MANIFEST_VERSION = 1


def provenance(model: Model) -> dict[str, Any]:
    """The source model and list of transforms to record in a saved checkpoint, free of times, secrets and paths."""
    return {
        "format_version": MANIFEST_VERSION,
        "lazyckpt_version": __version__,
        "source": dict(model.origin),
        "recipe": model.recipe,
    }


def public_provenance(model: Model) -> dict[str, Any]:
    """The provenance as it is written: without local paths in any option, and without the repos to be hidden."""
    return dict(Redactor(model.hidden_repos).data(provenance(model)))


def job_identity(model: Model, files: Sequence[OutputFile], settings: Mapping[str, Any]) -> JobIdentity:
    """Fingerprints a save's transforms, output files and inputs separately, so a rerun can say which changed."""
    recipe = digest_of([json.dumps([provenance(model), settings]), *model.renames])
    inputs = {(source.label, source.identity): source for source in model.sources}
    layout = []
    for file in files:
        layout.append(f"{file.path}:{file.size}:{file.tensor_count}")
        if isinstance(file.original, MemorySource):
            layout.append(file.original.identity)
        elif file.original:
            inputs.setdefault((file.original.label, file.original.identity), file.original)
    repeatable = all(step.repeatable for step in model.steps)
    decision = next((step.decision for step in reversed(model.steps) if step.decision is not None), None)
    return JobIdentity(recipe, digest_of(layout), list(inputs.values()), repeatable, decision)
