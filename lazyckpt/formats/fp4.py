"""The nodes that MXFP4 and NVFP4 share: E2M1 codes, two to a byte, with a scale for each group along the last axis."""

from collections.abc import Sequence
from typing import ClassVar

from lazyckpt.errors import RefusedError
from lazyckpt.formats.base import Weight
from lazyckpt.graph.dtypes import UINT8, DType
from lazyckpt.graph.node import Joint, Need, Node, Output, Producer
from lazyckpt.graph.regions import Region, Shape, coarsen


def along_last(shape: Shape, step: int) -> Shape:
    return (*[1] * (len(shape) - 1), step)


class Encode(Joint):
    __slots__ = ("name", "source")
    group: ClassVar[int]
    scale_dtype: ClassVar[DType]

    def __init__(self, name: str, source: Node) -> None:
        self.name, self.source, self.shape = name, source, source.shape

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.group)

    @property
    def outputs(self) -> Sequence[Output]:
        return Output(UINT8, along_last(self.shape, 2)), Output(self.scale_dtype, along_last(self.shape, self.group))


class Decode(Node):
    __slots__ = ("codes", "scales")
    group: ClassVar[int]

    def __init__(self, codes: Node, scales: Node, dtype: DType) -> None:
        self.codes, self.scales, self.shape, self.dtype = codes, scales, dense_shape(codes), dtype

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.codes, self.scales

    @property
    def grain(self) -> Shape:
        return along_last(self.shape, self.group)

    def needs(self, region: Region) -> Sequence[Need]:
        return [
            (self.codes, coarsen(region, along_last(self.shape, 2))),
            (self.scales, coarsen(region, along_last(self.shape, self.group))),
        ]


def dense_shape(codes: Node) -> Shape:
    return *codes.shape[:-1], 2 * codes.shape[-1]


def ragged(weight: Weight, group: int, axis: int = -1) -> str | None:
    count = weight.node.shape[axis]
    return f"its {count} inputs do not make whole groups of {group}" if count % group else None


def check_scales(name: str, codes: Node, scale_name: str, scales: Node, group: int, variant: str) -> None:
    """Refuses scales that are not one for each group. `variant` is what the config calls the format."""
    if len(codes.shape) < 2 or not scales.shape or dense_shape(codes) != (*scales.shape[:-1], scales.shape[-1] * group):
        raise RefusedError(
            f"{name} has shape {list(codes.shape)}, and {scale_name} of shape {list(scales.shape)} is not one scale "
            f"for each {group} four-bit values. It is damaged, or in a format that lazyckpt does not read{variant}."
        )
