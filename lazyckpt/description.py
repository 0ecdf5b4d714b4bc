"""What `inspect` prints."""

import math
import re
from collections import Counter
from typing import Any

from lazyckpt.errors import RefusedError, printable, some
from lazyckpt.formats import find_quantized, stored_names
from lazyckpt.model import Component, Model
from lazyckpt.storage.sizes import format_size

_NUMBER = re.compile(r"(?<![^./])\d+(?=\.)")
_MOST_ROWS = 200


class Description:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._components = {folder: _summarize(part) for folder, part in model.components.items() if part.tensors}

    def to_dict(self) -> dict[str, Any]:
        model = self._model
        return {
            "source": dict(model.origin),
            **{
                name: sum(part[name] for part in self._components.values())
                for name in ("tensor_count", "parameters", "bytes")
            },
            "components": self._components,
            "config": model.root.config,
            "side_files": list(model.files),
            "left_behind": dict(model.left_behind),
            "notes": list(model.notes),
            "tensors": {
                key: {"dtype": node.dtype.name, "shape": list(node.shape), "bytes": node.nbytes}
                for key, node in model.items()
            },
        }

    def __str__(self) -> str:
        model, lines = self._model, []
        if model.origin:
            lines.append(f"Source: {' '.join(model.origin.values())}")
        for folder, part in self._components.items():
            label = f"{folder}/" if folder else "Model"
            lines.append(
                f"{label}: {part['architecture'] or 'unknown architecture'}, {part['parameters']:,} parameters, "
                f"{part['tensor_count']} tensors, {format_size(part['bytes'])}"
            )
            formats = ", ".join(f"{name} ({count} weights)" for name, count in part["formats"].items())
            lines.append(f"  Quantized: {part['problem'] or formats or 'no'}")
        # Layers and experts that differ only in their number share a row.
        rows = Counter((_NUMBER.sub("*", key), node.dtype.name, node.shape, node.nbytes) for key, node in model.items())
        table = [("tensor", "count", "dtype", "shape", "size")] + [
            (
                printable(name),
                str(count),
                dtype,
                "x".join(map(str, shape)) or "scalar",
                format_size(size * count),
            )
            for (name, dtype, shape, size), count in list(rows.items())[:_MOST_ROWS]
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
        if len(rows) > _MOST_ROWS:
            lines.append(f"and {len(rows) - _MOST_ROWS} more kinds; --json lists every tensor")
        lines += ["", f"Side files: {some(model.files, 12) or 'none'}"]
        if model.left_behind:
            lines.append(f"Other weight files, not opened: {some(model.left_behind, 12)}")
        lines += [f"Note: {note}" for note in model.notes]
        return "\n".join(map(printable, lines))


def _summarize(component: Component) -> dict[str, Any]:
    quantized, problem = {}, None
    try:
        quantized = find_quantized(component)
    except RefusedError as error:
        problem = str(error)
    parts = stored_names(quantized.values())
    shapes = [node.shape for name, node in component.tensors.items() if name not in parts]
    classes = component.setting("architectures", "_class_name", "model_type")
    return {
        "architecture": classes[0] if isinstance(classes, list) and classes else classes,
        "tensor_count": len(component.tensors),
        "parameters": sum(map(math.prod, [*shapes, *(weight.shape for weight in quantized.values())])),
        "bytes": sum(node.nbytes for node in component.tensors.values()),
        "formats": dict(Counter(weight.format for weight in quantized.values())),
        "problem": problem,
    }
