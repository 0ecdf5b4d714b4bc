"""Finds slow operations that separate chains have built alike, as two mixes do that give a weight the same type."""

from collections import defaultdict
from collections.abc import Iterable

from lazyckpt.graph.node import Node, Producer


def twins_among(producers: Iterable[Producer]) -> list[list[Producer]]:
    """Groups the slow operations that are sure to give the same values. Each group has at least two."""
    numbers: dict[Producer, int] = {}
    kinds: dict[object, int] = {}

    def number_of(producer: Producer) -> int:
        """A number that two operations share only if they do the same to the same inputs."""
        if producer not in numbers:
            key: object = producer
            if isinstance(producer, Node) and (arguments := producer.defining_arguments) is not None:
                inputs = tuple(map(number_of, producer.inputs))
                key = type(producer), producer.shape, producer.dtype, arguments, inputs
            numbers[producer] = kinds.setdefault(key, len(kinds))
        return numbers[producer]

    groups = defaultdict(list)
    for producer in producers:
        if producer.is_slow and 0 not in producer.shape:
            groups[number_of(producer)].append(producer)
    return [group for group in groups.values() if len(group) > 1]
