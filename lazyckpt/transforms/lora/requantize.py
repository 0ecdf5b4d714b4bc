"""Decodes the quantized weights that an adapter changes, and encodes the results in the same formats."""

from collections.abc import Hashable, Iterator, Mapping

from lazyckpt.errors import RefusedError
from lazyckpt.formats.architectures import Architecture, Role
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.graph.dtypes import KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.transforms.lora.survival import Landmark, measured

_DEQUANTIZE = "Call dequantize (--dequantize) first, and quantize again after the merge if you wish."


class Requantizer:
    def __init__(self, quantized: Mapping[str, Quantized], own: DType, architecture: Architecture) -> None:
        self._quantized, self._own, self._architecture = quantized, own, architecture
        self._decoded: dict[str, Node] = {}
        self._dtypes: dict[Hashable, DType] = {}

    def decoded(self, name: str) -> Node:
        """One node for each weight, so that whatever uses it within a chunk shares one read."""
        if name not in self._decoded:
            weight = self._quantized[name]
            kind = (self._scheme(name), *(part.dtype for part in weight.parts.values()))
            if kind not in self._dtypes:
                self._dtypes[kind] = self._working_dtype(weight)
            self._decoded[name] = weight.decode(self._dtypes[kind])
        return self._decoded[name]

    def encode(self, changed: Mapping[str, Node], findings_key: str) -> Iterator[tuple[Quantized, Mapping[str, Node]]]:
        """Each weight that has to be written anew, as it was, and its new parts."""
        for scheme in dict.fromkeys(map(self._scheme, changed)):
            members = [name for name, weight in self._quantized.items() if weight.scheme == scheme]
            for group in scheme.scale_groups(members):
                marked = {name: Landmark(changed[name]) for name in group if name in changed}
                if not marked:
                    continue
                dense = [self._weight(name, marked.get(name) or self.decoded(name)) for name in group]
                for name, encoded in zip(group, scheme.encode(dense), strict=True):
                    before, parts = self.decoded(name), encoded.parts
                    if name in marked and before.shape == encoded.shape:
                        parts = measured(encoded, before, marked[name], findings_key)
                    yield self._quantized[name], parts

    def _scheme(self, name: str) -> Scheme:
        weight = self._quantized[name]
        if weight.scheme is None:
            raise RefusedError(f"{name} is {weight.format} in a layout that lazyckpt only reads. {_DEQUANTIZE}")
        return weight.scheme

    def _weight(self, name: str, node: Node) -> Weight:
        role = self._architecture.role_by_shape(name, node.shape)
        weight = Weight(name, node, role if role in (Role.CONV1D, Role.FUSED_EXPERTS) else Role.LINEAR)
        if reason := self._scheme(name).obstacle(weight):
            raise RefusedError(
                f"{name} cannot be encoded as {self._quantized[name].format} again: {reason}. {_DEQUANTIZE}"
            )
        return weight

    def _working_dtype(self, weight: Quantized) -> DType:
        """The model's own, unless the format's scales follow the weight's type and are stored in another."""
        scheme, stored = self._scheme(weight.name), {name: part.dtype for name, part in weight.parts.items()}
        for dtype in sorted(KERNEL_FLOATS, key=lambda dtype: dtype is not self._own):
            (encoded,) = scheme.encode([self._weight(weight.name, weight.decode(dtype))])
            if {name: part.dtype for name, part in encoded.parts.items()} == stored:
                return dtype
        raise RefusedError(f"{weight.name} is {weight.format} in a layout that lazyckpt does not write. {_DEQUANTIZE}")
