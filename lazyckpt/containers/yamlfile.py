"""Reads a YAML config as plain data, the same that JSON can hold."""

import re
from typing import Any

import yaml

from lazyckpt.errors import RefusedError
from lazyckpt.storage.jsonfile import MAX_NESTING, refuse_placeholder
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource

MAX_YAML_BYTES = 8 * MIB
MAX_VALUES = 1_000_000
_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 1000


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key on line {key.start_mark.line + 1} is not plain text")
            if key.value in seen and key.tag != _TAG + "merge":
                raise ValueError(f"the key {key.value!r} appears twice, again on line {key.start_mark.line + 1}")
            seen.add(key.value)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Keys stay as they were written, since JSON has only text for them."""
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("a value that is tagged as a mapping is not one")
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        if len(node.value) > _LONGEST_NUMBER:
            raise ValueError(f"the number on line {node.start_mark.line + 1} is too long")
        return int(super().construct_yaml_int(node))


# OmegaConf, which writes these files, takes 1e-05 for a number and a date for text.
_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789")
_CONSTRUCTORS: dict[str, Any] = {
    "int": _Loader.construct_yaml_int,
    "set": _Loader.construct_yaml_map,
    **dict.fromkeys(("timestamp", "binary", "value"), _Loader.construct_yaml_str),
    **dict.fromkeys(("omap", "pairs", "python/tuple"), _Loader.construct_yaml_seq),
}
for _kind, _constructor in _CONSTRUCTORS.items():
    _Loader.add_constructor(_TAG + _kind, _constructor)


def read_yaml(source: ByteSource) -> dict[str, Any]:
    """Accepts UTF-8, and UTF-16 with a byte order mark. Builds no Python object that a tag asks for."""
    if source.size > MAX_YAML_BYTES:
        raise RefusedError(
            f"{source.label} has {format_size(source.size)}; the limit for YAML is {format_size(MAX_YAML_BYTES)}."
        )
    data = source.read(0, source.size)
    refuse_placeholder(source.label, data[:64])
    try:
        _refuse_bombs(data, source.label)
        value = yaml.load(data, _Loader)
    except (yaml.YAMLError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        # PyYAML lets the built-in errors through when a tagged value does not fit its tag.
        raise RefusedError(f"{source.label} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(value, dict):
        raise RefusedError(f"{source.label}: expected YAML names and values, found something else.")
    return value


def _refuse_bombs(data: bytes, label: str) -> None:
    """Measures the document as it would be with every alias written out."""
    anchors: dict[str | None, tuple[int, int]] = {}  # The values in each, and their depth.
    opened: list[tuple[str | None, int, int]] = []
    count = deepest = 0
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count, deepest))
            count, deepest = count + 1, len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, outer = opened.pop()
            anchors[anchor] = count - before, deepest - len(opened)
            deepest = max(deepest, outer)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1 + len(event.value) // 64, 0
            count += anchors[event.anchor][0]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise RefusedError(f"{label}: the alias *{event.anchor} is unknown, or lies within itself.")
            size, depth = anchors[event.anchor]
            count, deepest = count + size, max(deepest, len(opened) + depth)
        if deepest > MAX_NESTING:
            raise RefusedError(f"{label} is nested more than {MAX_NESTING} levels deep, which is the limit.")
        if count > MAX_VALUES:
            raise RefusedError(
                f"{label} holds more than {MAX_VALUES} values, counting its aliases, which is the limit."
            )
