"""`load_into`: fills a torch module from a checkpoint, a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.conclusions import conclude
from lazyckpt.engine.progress import Progress
from lazyckpt.engine.schedule import Task
from lazyckpt.errors import RefusedError, import_extra, some
from lazyckpt.graph.device import Array, Device, Findings, HostArray
from lazyckpt.graph.dtypes import FLOAT32, DType
from lazyckpt.graph.regions import Region, Shape, whole, within
from lazyckpt.graph.torch_bridge import as_torch
from lazyckpt.graph.views import Unary
from lazyckpt.hazards import refuse_hazards
from lazyckpt.model import Model
from lazyckpt.reading.filling.matching import Matching
from lazyckpt.reading.filling.slots import is_transformers_model, rebuild_unsaved_buffers, slots_of, uncompiled
from lazyckpt.steps.channel_scaling import refuse_parted_folds
from lazyckpt.steps.dequantize import dequantize, in_transformers_layout


class UnmatchedKeys(NamedTuple):
    """The missing and unexpected keys of `load_into`, as torch's `load_state_dict` gives them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _InShape(Unary):
    """Passes a tensor on unchanged, so that the engine delivers it alone and in its own shape, not flattened."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return self.source.grain

    def scratch(self, region: Region) -> int:
        return 0

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return arrays[0]


def load_into(
    model: Model, module: Any, *, strict: bool, limits: Limits, progress: Progress
) -> tuple[UnmatchedKeys, list[str]]:
    """Loads a checkpoint's weights into a torch module. Returns the missing and unexpected keys, and warnings."""
    torch = import_extra("torch", "torch", "load_into")
    if not isinstance(module, torch.nn.Module):
        raise RefusedError(f"load_into: expected a torch.nn.Module, found {type(module).__name__}.")
    if not model.root.tensors:
        raise RefusedError("load_into: the weights lie in subfolders. Open one with subfolder=.")
    warnings = refuse_hazards((hazard for hazard in model.hazards if hazard.spoils_values), limits.allowed)
    if is_transformers_model(uncompiled(module)) and model.root.naming:
        # Dequantizing also arranges the weights as transformers does.
        model = dequantize(model, FLOAT32.name, None, None) if model.root.quantized else in_transformers_layout(model)
    matching = Matching(model.root, module, slots_of(module))
    if model.root.scaling and not model.root.naming and not matching.takes_codes:
        model = dequantize(model, FLOAT32.name, None, None)  # The module then takes the original's adapters.
        matching = Matching(model.root, module, slots_of(module))
    unmatched = UnmatchedKeys(matching.missing, matching.unexpected)
    if not strict:
        refuse_parted_folds(model.root, [*matching.missing, *matching.unexpected], "load_into would leave out")
    if strict and any(unmatched):
        raise RefusedError(_describe(unmatched))

    nodes = {slot: _InShape(slot.local_part(node)) for slot, node in matching.values.items()}
    computation = Computation(nodes.values(), replace(limits, skips_gaps=True))
    findings = Findings()
    with computation.tracking(progress, "Loading", sum(node.nbytes for node in nodes.values())) as advance:
        warnings += rebuild_unsaved_buffers(module)
        targets = {slot: slot.target_tensor() for slot in nodes}
        computation.run(
            Task(node, partial(_deliver, targets[slot], node.dtype, advance), findings) for slot, node in nodes.items()
        )
    warnings += conclude(model, findings, limits.allowed).warnings
    for slot, values in targets.items():
        slot.fill_from(values)
    return unmatched, warnings


def _deliver(
    target: Any, dtype: DType, advance: Callable[[int], None], region: Region, arrays: Sequence[HostArray]
) -> None:
    # torch takes no read-only array. A mapped one has left its room in the thread's buffer unused.
    values = as_torch(np.require(arrays[0], requirements="W"), dtype)
    target[within(region, whole(target.shape))].copy_(values)
    advance(values.nbytes)


def _describe(unmatched: UnmatchedKeys) -> str:
    faults = []
    if unmatched.missing_keys:
        faults.append(f"The checkpoint has nothing for {some(unmatched.missing_keys)}.")
    if unmatched.unexpected_keys:
        faults.append(f"The module has no place for {some(unmatched.unexpected_keys)}.")
    return f"load_into: {' '.join(faults)} Use rename or drop, or pass strict=False to fill what matches."
