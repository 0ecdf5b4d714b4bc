"""What an output records of its making, and the key under which an unfinished job can resume."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.model import Model
from lazyckpt.storage.destination import Receipt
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


def manifest(model: Model, receipts: Iterable[Receipt]) -> dict[str, Any]:
    files = {
        receipt.path: {"size": receipt.size} | ({} if receipt.crc32 is None else {"crc32": f"{receipt.crc32:08x}"})
        for receipt in sorted(receipts, key=lambda receipt: receipt.path)
    }
    return provenance(model) | {"files": files}


def job_key(model: Model, files: Sequence[OutputFile], settings: Mapping[str, Any]) -> str | None:
    """Changes with the recipe, any input, and the layout. None if the job runs code that cannot be identified."""
    if not all(step.repeatable for step in model.steps):
        return None
    digest = hashlib.sha256(json.dumps([provenance(model), settings]).encode())
    for item in (
        *(source.identity for source in model.sources),
        *(json.dumps(dict(step.renamed)) for step in model.steps),
        *(f"{file.path}:{file.size}:{file.tensor_count}:{file.original and file.original.identity}" for file in files),
    ):
        digest.update(item.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()
