"""One component while an adapter is merged into it: every weight as a dense tensor, whatever its format."""

from typing import TYPE_CHECKING

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BYTE_FLOATS, FLOAT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Component
from lazyckpt.model.rescaling import Rescaling
from lazyckpt.steps.lora.nodes import Rounding
from lazyckpt.steps.lora.requantize import Requantizer
from lazyckpt.steps.rounding import Draws

if TYPE_CHECKING:
    from lazyckpt.model.channel_scaling import ChannelScaling


class WorkingCopy:
    """A model's weights while a LoRA adapter is merged into them, with the new values that they have so far.

    With `dtype`, the tensors in the model's main dtype are cast to it. `in_training` is the channel scaling of the
    weights that the adapter fits.
    """

    def __init__(
        self,
        component: Component,
        dtype: DType | None,
        findings_key: str,
        *,
        stochastic: bool,
        in_training: "ChannelScaling | None" = None,
    ) -> None:
        self.component = component
        self.from_adapter = Rescaling(in_training, component.scaling)
        """Converts what the adapter holds to the scaling of this model's channels."""
        self.to_adapter = Rescaling(component.scaling, in_training)
        self.findings_key = findings_key
        self.draws = Draws("lora_merge", [component], stochastic=stochastic)
        self.quantized = component.quantized
        self.dense = {name: weight.node for name, weight in component.dense.items()}
        self.names = dict.fromkeys([*self.dense, *self.quantized])
        self.changed: dict[str, Node] = {}
        self.actions: dict[str, list[str]] = {}
        """What has been done to each changed weight, in order and in words."""
        self.requantizer = Requantizer(component)
        self._main_dtype = component.main_dtype() or component.own_dtype()
        self._wanted_dtype = dtype
        self._viewed: dict[str, str] = {}

    def shape(self, name: str) -> Shape:
        return (self.changed.get(name) or self.dense.get(name) or self.quantized[name]).shape

    def role(self, name: str) -> Role:
        return self.component.roles.of(name, self.shape(name))

    def dtype(self, name: str) -> DType:
        """The dtype to which the tensor's merged value is rounded."""
        name = self.stored_name(name)
        if name in self.quantized:
            return self.requantizer.decoded(name).dtype
        dtype = self.dense[name].dtype
        if self._wanted_dtype and dtype is self._main_dtype:
            return self.component.dtype_after_cast(self.stored_name(name), dtype, self._wanted_dtype)
        return dtype

    def rounding(self, name: str) -> Rounding:
        dither = self.draws.dither(name, self.shape(name))
        return Rounding(self.dtype(name), self.stored_name(name), self.findings_key, dither)

    def result(self, name: str) -> Node:
        """A weight after the LoRA merge, rounded to its output dtype. One that was not adapted is only cast."""
        if name in self.changed:
            node = self.changed[name]
            return node if node.dtype is self.dtype(name) else self.rounding(name).applied_to(node)
        return cast(self.dense[name], self.dtype(name), self.stored_name(name))

    def original(self, name: str) -> Node:
        """A weight's dequantized value before the LoRA merge. For a slice of a fused tensor, that whole tensor."""
        name = self.stored_name(name)
        return self.dense.get(name) or self.requantizer.decoded(name)

    def value(self, name: str) -> Node:
        """The weight's current value as a dense node, decoded if it is quantized."""
        node = self.changed.get(name) or self.dense.get(name) or self.requantizer.decoded(name)
        if node.dtype not in KERNEL_FLOATS:
            unscaled_fp8(self.component)  # Refuses codes that would pass for values.
            advice = " Call cast (--cast) first." if node.dtype in (FLOAT64, *BYTE_FLOATS) else ""
            raise RefusedError(
                f"{name}: expected bfloat16, float16 or float32 to merge into, found {node.dtype}.{advice}"
            )
        return node

    def set(self, name: str, node: Node, action: str) -> None:
        """Records a weight's new value during a LoRA merge. It is rounded to the output dtype at the end."""
        self.changed[name] = node
        self.actions.setdefault(name, []).append(action)

    def add_alias(self, name: str, original: str) -> None:
        """Adds a weight that is not stored, such as a tied output head, with the value of `original`."""
        self.names[name] = None
        self.dense[name] = self.dense.get(original) or self.quantized[original].decode(self.component.own_dtype())

    def add_view(self, name: str, node: Node, stored: str) -> None:
        """Adds a temporary weight that transformers derives from the tensor `stored`, such as Q of a fused QKV."""
        self.names[name] = None
        self.dense[name] = node
        self._viewed[name] = stored

    def stored_name(self, name: str) -> str:
        """The checkpoint tensor that transformers splits or fuses into the weight `name`. Usually `name` itself."""
        return self._viewed.get(name, name)

    def remove_alias(self, name: str) -> None:
        for collection in (self.names, self.dense, self.changed, self.actions):
            collection.pop(name, None)
