"""Decodes the quantized weights that an adapter changes, and encodes the results in the same formats."""

from collections.abc import Hashable, Iterator, Mapping

from lazyckpt.errors import RefusedError
from lazyckpt.formats.architectures import Architecture, Role
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.graph.dtypes import KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.transforms.lora.survival import measured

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
                if not any(name in changed for name in group):
                    continue
                dense = [self._weight(name, changed.get(name) or self.decoded(name)) for name in group]
                for weight in dense:
                    if reason := scheme.obstacle(weight):
                        raise RefusedError(f"{weight.name} cannot be {scheme.name} again: {reason}. {_DEQUANTIZE}")
                for weight, encoded in zip(dense, scheme.encode(dense), strict=True):
                    before = self.decoded(weight.name)
                    comparable = weight.name in changed and before.shape == weight.node.shape
                    parts = measured(encoded, before, weight.node, findings_key) if comparable else encoded.parts
                    yield self._quantized[weight.name], parts

    def _scheme(self, name: str) -> Scheme:
        weight = self._quantized[name]
        if weight.scheme is None:
            raise RefusedError(f"{name} is {weight.format} in a layout that lazyckpt only reads. {_DEQUANTIZE}")
        return weight.scheme

    def _weight(self, name: str, node: Node) -> Weight:
        role = self._architecture.role_by_shape(name, node.shape)
        return Weight(name, node, role if role in (Role.CONV1D, Role.FUSED_EXPERTS) else Role.LINEAR)

    def _working_dtype(self, weight: Quantized) -> DType:
        """The model's own, unless the format's scales follow the weight's type and are stored in another."""
        scheme, stored = self._scheme(weight.name), {name: part.dtype for name, part in weight.parts.items()}
        for dtype in sorted(KERNEL_FLOATS, key=lambda dtype: dtype is not self._own):
            dense = self._weight(weight.name, weight.decode(dtype))
            if reason := scheme.obstacle(dense):
                raise RefusedError(f"{weight.name} cannot be {scheme.name} again: {reason}. {_DEQUANTIZE}")
            (encoded,) = scheme.encode([dense])
            if {name: part.dtype for name, part in encoded.parts.items()} == stored:
                return dtype
        raise RefusedError(f"{weight.name} is {weight.format} in a layout that lazyckpt does not write. {_DEQUANTIZE}")
