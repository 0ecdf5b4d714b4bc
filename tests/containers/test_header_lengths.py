"""A header's length is added up when planning, and must equal that of the text that is written later."""

import pytest

from lazyckpt.containers.safetensors_header import entries_length, header_entry
from lazyckpt.graph.dtypes import FLOAT4_PAIR, FLOAT32, UINT8
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.source import MemorySource

TENSORS = [
    ("empty", (0, 3), FLOAT32),
    ("nine", (9,), UINT8),
    ('a "quoted"\nname', (), UINT8),
    ("gewicht.größe.\U0001f600", (10, 9), FLOAT4_PAIR),
    ("large", (1 << 20, 1 << 20), FLOAT32),
]


@pytest.mark.parametrize("count", range(len(TENSORS) + 1))
def test_the_planned_length_is_that_of_the_text(count):
    nodes = {name: Stored(MemorySource(b""), 0, shape, dtype) for name, shape, dtype in TENSORS[:count]}
    text = ""
    start = 0
    for name, node in nodes.items():
        text += header_entry(name, node, start, start + node.nbytes)
        start += node.nbytes
    sizes = [node.nbytes for node in nodes.values()]
    assert entries_length(list(nodes), list(nodes.values()), sizes) == len(text.encode())
