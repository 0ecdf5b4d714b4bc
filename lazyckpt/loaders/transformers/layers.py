"""Which quantized layers transformers cannot hold, whatever the config's lists say."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.names import is_numbered, kind_of, module_of
from lazyckpt.architectures.renaming import Loaded, Operation
from lazyckpt.architectures.transformers_table import EVERY_LAYER
from lazyckpt.errors import some
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.graph.dtypes import BFLOAT16, DENSE_FLOATS
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.loaders.transformers.decoding import decodes_while_loading
from lazyckpt.loaders.transformers.families import Family, family_of
from lazyckpt.model import Component, Format, Quantized, Weight

_ONLY_A_NAME = re.compile(r"[\w.]*")


@dataclass(frozen=True)
class WeightKind:
    """Weights that differ only in their layer and expert numbers, and are in one format or all dense."""

    names: Sequence[str]
    weight: Weight
    """The first of these weights."""
    loaded: Loaded
    """The parameters that transformers loads the first weight into."""

    @property
    def format(self) -> Format | None:
        return self.weight.format if isinstance(self.weight, Quantized) else None

    @property
    def family(self) -> Family | None:
        return family_of(self.format) if self.format else None

    @property
    def module(self) -> str:
        return module_of(self.loaded.names[0])

    @property
    def is_stacked(self) -> bool:
        return self.loaded.operation is Operation.STACK


def kinds_of(component: Component) -> list[WeightKind]:
    """Groups a model's float and quantized weights by format, and by name apart from layer and expert numbers."""
    by_format: defaultdict[int, list[str]] = defaultdict(list)
    for name, weight in component.quantized.items():
        by_format[id(weight.format)].append(name)
    floats = [name for name, weight in component.dense.items() if weight.dtype in DENSE_FLOATS]
    modules = component.modules
    groups = [names for alike in (*by_format.values(), floats) for names in modules.by_kind(alike)]
    return [WeightKind(names, component.weights[names[0]], modules.loaded(names[0])) for names in groups]


class Fault(NamedTuple):
    """What goes wrong in transformers if a weight is quantized, and why."""

    outcome: Outcome
    reason: str
    """Completes "it stays dense because ..."."""


_TIED = Fault(Outcome.FAILS, "transformers ties it to another weight")


def fault_of(modules: Modules, name: str, format: Format, *, is_decoded: bool) -> Fault | None:
    """Finds why transformers could not load this weight quantized to this format. None if it could.

    `is_decoded` means that the config tells transformers to dequantize the weights while loading.
    """
    if not modules.is_known or (modules.has_plain_layers and is_numbered(name)):
        return None
    family = family_of(format)
    if family is None:
        return None
    if is_decoded and family in (Family.PACKED, Family.UNPACKED):
        return _fault_when_decoded(modules, modules.sample_of(name))
    return _fault_of_kind(modules, modules.sample_of(name), family, has_only_rows=_has_only_rows(format))


@functools.lru_cache(maxsize=512)
def _fault_when_decoded(modules: Modules, name: str) -> Fault | None:
    """Finds why transformers cannot load a quantized weight even when it dequantizes on loading, or None."""
    loaded = modules.loaded(name)
    if loaded.operation is Operation.STACK:
        return None
    if modules.is_tied and modules.kind(module_of(loaded.names[0])) in modules.facts.ties:
        return _TIED
    return _conversion_fault(loaded, Family.UNPACKED, has_only_rows=False)


def _has_only_rows(format: Format) -> bool:
    """Whether a format's codes and scales all have one row for each weight row, so can be split or fused by rows."""
    if format.convention.method != "compressed-tensors":
        return False
    return format.name == "mxfp4" or (isinstance(format.codec, Fp8) and format.codec.block is None)


@functools.lru_cache(maxsize=512)
def _fault_of_kind(modules: Modules, name: str, family: Family, *, has_only_rows: bool) -> Fault | None:
    loaded = modules.loaded(name)
    if loaded.operation is Operation.STACK or not name.endswith(".weight"):
        return None
    module = module_of(loaded.names[0])
    facts = modules.facts
    if modules.is_tied and modules.kind(module) in facts.ties:
        return _TIED
    if fault := _conversion_fault(loaded, family, has_only_rows=has_only_rows):
        return fault
    if family is Family.BITSANDBYTES:
        if modules.class_of(module) in (ModuleClass.SUBCLASS, ModuleClass.GROUPED):
            return Fault(Outcome.FAILS, "transformers gives bitsandbytes only plain linear layers, and this is not one")
        if is_listed(module, facts.float32):
            return Fault(Outcome.FAILS, "transformers keeps it from bitsandbytes, for precision")
    if family is Family.PACKED and modules.is_among(module, facts.initialised):
        return Fault(Outcome.FAILS, "transformers touches its weight while loading, and a packed layer has none")
    if modules.is_among(module, facts.unreadable.get(family, ())):
        return Fault(Outcome.WRONG, "transformers' code for this model uses its weight directly")
    return None


def _conversion_fault(loaded: Loaded, family: Family, *, has_only_rows: bool) -> Fault | None:
    operation = loaded.operation
    if operation is Operation.RENAME or (has_only_rows and operation in (Operation.SPLIT, Operation.JOIN)):
        return None
    deeds = {Operation.SPLIT: "splits it", Operation.JOIN: "joins it to others", Operation.REARRANGE: "rearranges it"}
    reason = f"transformers {deeds[operation]} while loading, and cannot do that in this format"
    if family in (Family.BITSANDBYTES, Family.PACKED):
        return Fault(Outcome.FAILS, reason)
    # A conversion of `.weight` alone is given the scales too, and some get them right.
    return Fault(Outcome.UNKNOWN if loaded.takes_weight_alone else Outcome.WRONG, reason)


def problems(component: Component, kinds: Sequence[WeightKind]) -> Iterator[Problem]:
    """Finds quantized layers that transformers cannot load or run."""
    modules = component.modules
    quantized = [kind for kind in kinds if kind.format]
    is_decoded = decodes_while_loading(component)
    faulty: defaultdict[Fault, list[str]] = defaultdict(list)
    for kind in quantized:
        if kind.format and (fault := fault_of(modules, kind.names[0], kind.format, is_decoded=is_decoded)):
            faulty[fault] += kind.names
    for fault, names in faulty.items():
        yield Problem(fault.outcome, f"{some(names)} should be dense: {fault.reason}.")
    if not is_decoded:
        yield from _format_problems(modules, quantized)
        yield from _dtype_problems(component, quantized)
    yield from _unused_splits(modules, quantized)
    yield from _direct_reads(modules, quantized)
    yield from _partial_blocks(quantized)


def _format_problems(modules: Modules, quantized: Sequence[WeightKind]) -> Iterator[Problem]:
    facts = modules.facts
    packed = (kind for kind in quantized if kind.family is Family.PACKED and not kind.is_stacked)
    if facts.unpackable and any(is_numbered(kind.module) for kind in packed):
        yield Problem(
            Outcome.FAILS,
            f"transformers fails to load packed weights into a {modules.model_type} model. It does load fp8.",
        )
    formats = {kind.format.name: kind.family for kind in quantized if kind.format}
    for name, family in formats.items():
        if family and EVERY_LAYER in facts.unreadable.get(family, ()):
            yield Problem(Outcome.FAILS, f"transformers cannot run a {modules.model_type} model in {name}.")


def _unused_splits(modules: Modules, quantized: Sequence[WeightKind]) -> Iterator[Problem]:
    """Reports a failure where transformers' rule for splitting fused weights breaks on this quantized format."""
    if not any(len(rule.targets) > 1 and rule.takes_weight_alone for rule in modules.rules):
        return
    families = {kind.family for kind in quantized}
    is_used = any(len(kind.loaded.names) > 1 for kind in quantized)
    if Family.FP8_BLOCKS in families or (families & {Family.PACKED, Family.UNPACKED} and not is_used):
        yield Problem(
            Outcome.FAILS,
            f"transformers has a rule that splits weights of a {modules.model_type} model, and fails as it adapts "
            "that to this format. Use nf4, or fake_quantize.",
        )


def _direct_reads(modules: Modules, quantized: Sequence[WeightKind]) -> Iterator[Problem]:
    """Finds bitsandbytes weights that the model's code may read directly, and would get as raw codes."""
    if modules.facts.tried:
        return
    swapped = (kind for kind in quantized if kind.family is Family.BITSANDBYTES)
    if read := [kind_of(kind.names[0]) for kind in swapped if modules.is_among(kind.module, modules.facts.read)]:
        yield Problem(Outcome.UNKNOWN, f"transformers' code may use {some(read)} directly, and would get codes.")


def _dtype_problems(component: Component, quantized: Sequence[WeightKind]) -> Iterator[Problem]:
    layers = (kind for kind in quantized if kind.family is Family.PACKED and not kind.is_stacked)
    formats = sorted({kind.format.name for kind in layers if kind.format} & {"mxfp4", "nvfp4"})
    if formats and (dtype := component.own_dtype()) is not BFLOAT16:
        yield Problem(
            Outcome.FAILS,
            f"transformers decodes {some(formats)} to bfloat16, and the forward pass of this {dtype} model then fails "
            'on mixed dtypes. Call cast("bfloat16") (--cast bfloat16) before quantize, or load it with '
            "dtype=torch.bfloat16.",
        )


def _partial_blocks(quantized: Sequence[WeightKind]) -> Iterator[Problem]:
    """Finds FP8 weights whose last block is not whole, which transformers decodes wrongly on a CPU."""
    for kind in quantized:
        codec = kind.format and kind.format.codec
        if kind.family is not Family.FP8_BLOCKS or not isinstance(codec, Fp8) or codec.block is None:
            continue
        sizes = zip(kind.weight.shape[-2:], codec.block, strict=False)
        ragged = [(extent, extent // block + 1) for extent, block in sizes if extent > block and extent % block]
        if ragged:
            yield Problem(
                Outcome.FAILS if any(extent % count for extent, count in ragged) else Outcome.WRONG,
                f"The last block of {some(kind.names)} is not whole. Without a GPU that has FP8, transformers decodes "
                "that wrongly, or fails. There, dequantize before loading.",
            )
            return


def is_listed(module: str, entries: Iterable[str]) -> bool:
    """Whether transformers' skip list covers a module: an entry is a suffix, or a pattern for its leading parts."""
    return any(module.endswith(entry) or _leads(entry, module) for entry in entries)


def _leads(entry: str, module: str) -> bool:
    if _ONLY_A_NAME.fullmatch(entry):  # Lists are long, and compiling each name would be slow.
        return module.startswith(entry if entry.endswith(".") else f"{entry}.")
    with contextlib.suppress(re.error):
        return re.match(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))", module) is not None
    return False
