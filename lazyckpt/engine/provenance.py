"""What an output records of its making, and the key under which an unfinished job can resume."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.model import Model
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
    digest = hashlib.sha256(json.dumps([provenance(model), settings]).encode())
    for fact in facts:
        digest.update(fact.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()
