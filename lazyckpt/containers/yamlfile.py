"""Reads a YAML config as plain data, the same that JSON can hold."""

import re
from typing import Any, NamedTuple

import yaml

from lazyckpt.errors import RefusedError
from lazyckpt.storage.jsonfile import MAX_NESTING, refuse_placeholder
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource

MAX_YAML_BYTES = 8 * MIB
MAX_VALUES = 1_000_000
_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 1000
_CHARACTERS_PER_VALUE = 64  # Long text counts as several values.


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and builds only what JSON can hold."""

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

    def construct_mapping(self, node: yaml.MappingNode, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        """Builds a mapping whose keys stay text as they were written, since JSON has no other keys."""
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("a value that is tagged as a mapping is not one")
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, *args, **kwargs) for key, value in node.value}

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


class _WordsLoader(_Loader):
    """A loader that takes `yes`, `no`, `on` and `off` for text, as YAML 1.2 does."""

    def construct_word(self, node: yaml.ScalarNode) -> bool | str:
        return {"true": True, "false": False}.get(node.value.lower(), str(node.value))


_WordsLoader.add_constructor(_TAG + "bool", _WordsLoader.construct_word)


def read_yaml(source: ByteSource, most_values: int = MAX_VALUES, *, yes_is_text: bool = False) -> dict[str, Any]:
    """Reads a YAML config in UTF-8 or UTF-16. It builds no Python object that a tag asks for."""
    if source.size > MAX_YAML_BYTES:
        raise RefusedError(
            f"{source.label} has {format_size(source.size)}; the limit for YAML is {format_size(MAX_YAML_BYTES)}."
        )
    data = source.read(0, source.size)
    refuse_placeholder(source.label, data[:64])
    try:
        _refuse_bombs(data, source.label, most_values)
        value = yaml.load(data, _WordsLoader if yes_is_text else _Loader)
    except (yaml.YAMLError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        # PyYAML lets the built-in errors through when a tagged value does not fit its tag.
        raise RefusedError(f"{source.label} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(value, dict):
        raise RefusedError(f"{source.label}: expected YAML names and values, found something else.")
    return value


class _Extent(NamedTuple):
    """How many values and levels of nesting a YAML anchor holds, which each alias of it adds to the document."""

    values: int
    depth: int


class _OpenCollection(NamedTuple):
    anchor: str | None
    count_before: int
    deepest_before: int


def _refuse_bombs(data: bytes, label: str, most_values: int) -> None:
    """Refuses a document that would be too large or too deep with every alias written out."""
    anchors: dict[str | None, _Extent] = {}
    opened: list[_OpenCollection] = []
    count = 0
    deepest = 0  # Within the innermost open collection, counted from the document's root.
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_OpenCollection(event.anchor, count, deepest))
            count += 1
            deepest = len(opened)
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = opened.pop()
            anchors[closed.anchor] = _Extent(count - closed.count_before, deepest - len(opened))
            deepest = max(deepest, closed.deepest_before)
        elif isinstance(event, yaml.ScalarEvent):
            values = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            anchors[event.anchor] = _Extent(values, depth=0)
            count += values
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise RefusedError(f"{label}: the alias *{event.anchor} is unknown, or lies within itself.")
            extent = anchors[event.anchor]
            count += extent.values
            deepest = max(deepest, len(opened) + extent.depth)
        if deepest > MAX_NESTING:
            raise RefusedError(f"{label} is nested more than {MAX_NESTING} levels deep, which is the limit.")
        if count > most_values:
            raise RefusedError(
                f"{label} holds more than {most_values} values, counting its aliases, which is the limit."
            )
