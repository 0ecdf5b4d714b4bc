"""What a checkpoint holds, as its headers tell: as data, and as text."""

import copy
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Component, Model, key_of
from lazyckpt.results import Displayable, Row
from lazyckpt.storage.sizes import format_size

_NUMBER = re.compile(r"(?<![^./])\d+(?=\.)")  # A whole part of a name, as in layers.12.mlp.
_MOST_ROWS = 200


class Description(Displayable):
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
            "tensors": {key: self._entry(key, node) for key, node in model.items()},
        }

    def _rows(self) -> Iterator[Row]:
        columns = dict.fromkeys(("tensor", "dtype", "shape", "bytes", "format", "weight_shape"))
        return (columns | {"tensor": key} | self._entry(key, node) for key, node in self._model.items())

    def _caption(self) -> str:
        return "\n".join(map(printable, [*self._overview(), *self._other_files()]))

    def _entry(self, key: str, node: Node) -> dict[str, Any]:
        entry = {"dtype": node.dtype.name, "shape": list(node.shape), "bytes": node.nbytes}
        if held := self._encoded.get(key):
            entry |= {"format": held[0], "weight_shape": list(held[1])}
        return entry

    @cached_property
    def _encoded(self) -> dict[str, tuple[str, Shape]]:
        """For each tensor that holds a quantized weight's codes, the format's name and the weight's true shape."""
        parts = self._model.components.items()
        return {key_of(folder, name): held for folder, part in parts for name, held in part.holdings.encoded().items()}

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
            if count := summary.get("scaled_weights"):
                yield f"  Channels: scaled by GPTQ in {count} weights, so the original's adapters must be merged"

    def _tensor_table(self) -> Iterator[str]:
        """The tensor table that `inspect` prints. Layers and experts that differ only in their number share a row."""
        kinds = Counter(
            (_NUMBER.sub("*", key), *self._encoded.get(key, (node.dtype.name, node.shape)), node.nbytes)
            for key, node in self._model.items()
        )
        rows = [("tensor", "count", "type", "shape", "size")]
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
    formats: Counter[str] = Counter()
    problem = None
    try:
        shapes = [weight.shape for weight in component.weights.values()]
        unscaled_fp8(component)
        formats.update(weight.format.name for weight in component.quantized.values())
    except RefusedError as error:
        problem = str(error)
        encoded = component.holdings.encoded()
        shapes = [encoded[name][1] if name in encoded else node.shape for name, node in component.tensors.items()]
    classes = component.setting("architectures", "_class_name", "model_type")
    return {
        "architecture": classes[0] if isinstance(classes, list) and classes else classes,
        "tensor_count": len(component.tensors),
        "parameters": sum(map(math.prod, shapes)),
        "bytes": sum(node.nbytes for node in component.tensors.values()),
        "formats": dict(formats),
        "problem": problem,
        **({"scaled_weights": len(component.scaling.names)} if component.scaling else {}),
    }
