"""Learns under which names, and in which arrangements, vLLM loads a layer's experts. For vLLM's process only."""

import torch

from lazyckpt.architectures.experts import holder_of
from lazyckpt.architectures.record import USUAL_STACKS

_SINGLES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKS = (USUAL_STACKS, ("input_linear.weight", "output_linear.weight"))


def stack_endings(tensors):
    """How the names of a checkpoint's two stacks end, or would if it had any."""
    stacked = [name for name, tensor in tensors.items() if tensor.ndim == 3]
    return next((endings for endings in _STACKS if any(name.endswith(endings) for name in stacked)), USUAL_STACKS)


def learn_experts(layer, holder, tensors, load):
    """Gives vLLM's `layer` the same random experts in each arrangement, and notes those that fill it rightly.

    `holder` is the module that has that layer's experts among the checkpoint's `tensors`.
    """
    count, hidden, inner = layer.w2_weight.shape
    gate, up = torch.randn(2, count, inner, hidden, dtype=torch.bfloat16)
    down = torch.randn(count, hidden, inner, dtype=torch.bfloat16)
    gate_up = torch.cat([gate, up], dim=1)
    endings = stack_endings(tensors)
    others = {name: tensor for name, tensor in tensors.items() if not holder_of(name, endings)}

    def loads(experts):
        layer.w13_weight.data.zero_()
        layer.w2_weight.data.zero_()
        try:
            load(others | experts)
        except Exception:
            return False
        return torch.equal(layer.w13_weight, gate_up) and torch.equal(layer.w2_weight, down)

    def as_singles(leaves):
        return {
            f"{holder}.{expert}.{leaf}.weight": stack[expert]
            for leaf, stack in zip(leaves, (gate, up, down), strict=True)
            for expert in range(count)
        }

    def as_stacks(transposed):
        names = [holder.removesuffix("experts") + ending for ending in endings]
        stacks = [stack.mT.contiguous() if transposed else stack for stack in (gate_up, down)]
        return dict(zip(names, stacks, strict=True))

    own = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
    record = {"looked_up_as": [str(leaf) for leaf in own]}
    if singles := [leaves for leaves in dict.fromkeys([own, *_SINGLES]) if loads(as_singles(leaves))]:
        record["singles"] = singles
    if orientations := [transposed for transposed in (False, True) if loads(as_stacks(transposed))]:
        record |= {"stacks": endings, "transposed": orientations}
    if singles and orientations and not loads(as_stacks(orientations[0]) | as_singles(singles[0])):
        record["mixes"] = False
    return record
