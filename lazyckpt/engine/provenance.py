"""What an output records of its making, and the key under which an unfinished job can resume."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.model import Model
from lazyckpt.storage.identity import JobIdentity, digest_of
from lazyckpt.storage.source import MemorySource
from lazyckpt.version import __version__

MANIFEST_VERSION = 1


def provenance(model: Model) -> dict[str, Any]:
    """Holds no time, secret or local path, so that the same job gives the same bytes anywhere."""
    return {
        "format_version": MANIFEST_VERSION,
        "lazyckpt_version": __version__,
        "source": dict(model.origin),
        "recipe": [{"step": step.name, **step.options} for step in model.steps],
    }


def job_key(model: Model, files: Sequence[OutputFile], settings: Mapping[str, Any]) -> str | None:
    """Changes with the recipe, any input, and the layout. None if the job runs code that cannot be identified."""
    if not all(step.repeatable for step in model.steps):
        return None
    facts = [source.identity for source in model.sources]
    facts += [json.dumps(dict(step.renamed)) for step in model.steps]
    for file in files:
        copied_from = file.original.identity if file.original else None
        facts.append(f"{file.path}:{file.size}:{file.tensor_count}:{copied_from}")
    # Journals of every release hold this key, so how it is made must not change.
    digest = hashlib.sha256(json.dumps([provenance(model), settings]).encode())
    for fact in facts:
        digest.update(fact.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()


def job_identity(
    model: Model, files: Sequence[OutputFile], settings: Mapping[str, Any], key: str | None
) -> JobIdentity:
    """The facts of `job_key` kept apart, so that a later run can say which of them changed."""
    renames = [json.dumps(dict(step.renamed)) for step in model.steps]
    recipe = digest_of([json.dumps([provenance(model), settings]), *renames])
    inputs = {(source.label, source.identity): source for source in model.sources}
    layout = []
    for file in files:
        layout.append(f"{file.path}:{file.size}:{file.tensor_count}")
        if isinstance(file.original, MemorySource):
            layout.append(file.original.identity)
        elif file.original:
            inputs.setdefault((file.original.label, file.original.identity), file.original)
    return JobIdentity(key, recipe, digest_of(layout), list(inputs.values()))
