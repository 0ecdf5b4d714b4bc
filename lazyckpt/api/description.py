"""What a checkpoint holds, as its headers tell: as data, and as text."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from lazyckpt.architectures.record import Shaped
from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.model import Component, Model
from lazyckpt.storage.sizes import format_size

_NUMBER = re.compile(r"(?<![^./])\d+(?=\.)")  # A whole part of a name, as in layers.12.mlp.
_MOST_ROWS = 200


class Description:
    """A summary of a checkpoint's architecture, formats, tensors and files, from `Checkpoint.describe`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._components = {folder: _summarize(part) for folder, part in model.components.items() if part.tensors}

    def to_dict(self) -> dict[str, Any]:
        model = self._model
        totals = {
            name: sum(summary[name] for summary in self._components.values())
            for name in ("tensor_count", "parameters", "bytes")
        }
        return {
            "source": dict(model.origin),
            **totals,
            "components": self._components,
            "config": copy.deepcopy(model.root.config),
            "side_files": list(model.files),
            "left_behind": dict(model.left_behind),
            "notes": list(model.notes),
            "tensors": {
                key: {"dtype": node.dtype.name, "shape": list(node.shape), "bytes": node.nbytes}
                for key, node in model.items()
            },
        }

    def __str__(self) -> str:
        lines = [*self._overview(), "", *self._tensor_table(), "", *self._other_files()]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _overview(self) -> Iterator[str]:
        if self._model.origin:
            yield f"Source: {' '.join(self._model.origin.values())}"
        for folder, summary in self._components.items():
            label = f"{folder}/" if folder else "Model"
            architecture = summary["architecture"] or "unknown architecture"
            yield (
                f"{label}: {architecture}, {summary['parameters']:,} parameters, "
                f"{summary['tensor_count']} tensors, {format_size(summary['bytes'])}"
            )
            formats = ", ".join(f"{name} ({count} weights)" for name, count in summary["formats"].items())
            yield f"  Quantized: {summary['problem'] or formats or 'no'}"

    def _tensor_table(self) -> Iterator[str]:
        """The tensor table that `inspect` prints. Layers and experts that differ only in their number share a row."""
        kinds = Counter(
            (_NUMBER.sub("*", key), node.dtype.name, node.shape, node.nbytes) for key, node in self._model.items()
        )
        rows = [("tensor", "count", "dtype", "shape", "size")]
        for (name, dtype, shape, size), count in list(kinds.items())[:_MOST_ROWS]:
            axes = "x".join(map(str, shape)) or "scalar"
            rows.append((printable(name), str(count), dtype, axes, format_size(size * count)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
        if len(kinds) > _MOST_ROWS:
            yield f"and {len(kinds) - _MOST_ROWS} more kinds; --json lists every tensor"

    def _other_files(self) -> Iterator[str]:
        yield f"Side files: {some(self._model.files, 12) or 'none'}"
        if self._model.left_behind:
            yield f"Files that are left behind: {some(self._model.left_behind, 12)}"
        for note in self._model.notes:
            yield f"Note: {note}"


def _summarize(component: Component) -> dict[str, Any]:
    weights: Iterable[Shaped] = component.tensors.values()
    formats: Counter[str] = Counter()
    problem = None
    try:
        weights = component.weights.values()
        unscaled_fp8(component)
        formats.update(weight.format.name for weight in component.quantized.values())
    except RefusedError as error:
        problem = str(error)
    classes = component.setting("architectures", "_class_name", "model_type")
    return {
        "architecture": classes[0] if isinstance(classes, list) and classes else classes,
        "tensor_count": len(component.tensors),
        "parameters": sum(math.prod(weight.shape) for weight in weights),
        "bytes": sum(node.nbytes for node in component.tensors.values()),
        "formats": dict(formats),
        "problem": problem,
    }
