"""What MXFP4 and NVFP4 share: E2M1 codes, two to a byte, with a scale for each group along the last axis."""

import functools
from collections.abc import Sequence
from typing import ClassVar

from lazyckpt.formats.codecs.nodes import Decoder, Encoder, along_last
from lazyckpt.graph.dtypes import UINT8, DType
from lazyckpt.graph.node import Node, PartSpec
from lazyckpt.graph.regions import Shape


class Encode(Encoder):
    """The base of the nodes that encode to 4-bit floats, with a scale for each group."""

    __slots__ = ()
    group: ClassVar[int]
    scale_dtype: ClassVar[DType]

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.group)

    @property
    def outputs(self) -> Sequence[PartSpec]:
        return _outputs(self.shape, self.group, self.scale_dtype)


@functools.lru_cache(maxsize=256)  # A model has many weights and few shapes.
def _outputs(shape: Shape, group: int, scale_dtype: DType) -> Sequence[PartSpec]:
    return PartSpec(UINT8, along_last(shape, 2)), PartSpec(scale_dtype, along_last(shape, group))


class Decode(Decoder):
    """The base of the nodes that decode 4-bit floats, with a scale for each group."""

    __slots__ = ()
    group: ClassVar[int]

    def __init__(self, parts: Sequence[Node], dtype: DType) -> None:
        super().__init__(parts, dense_shape(parts[0]), dtype)

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.group)

    @property
    def blocks(self) -> Sequence[Shape | None]:
        return along_last(self.shape, 2), along_last(self.shape, self.group)


def dense_shape(codes: Node) -> Shape:
    """The shape of the weight that these packed 4-bit codes hold."""
    return *codes.shape[:-1], 2 * codes.shape[-1]
