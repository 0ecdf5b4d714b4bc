"""The formats that users can ask for, with their options."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from lazyckpt.architectures import Role
from lazyckpt.architectures.names import is_matrix_stack
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import mlx_affine, nf4
from lazyckpt.formats.codecs.fp8 import as_block
from lazyckpt.formats.codecs.nf4_nemo import NemoNf4
from lazyckpt.formats.codecs.nodes import ragged
from lazyckpt.formats.conventions import bitsandbytes, deepseek, grok, mlx, openai
from lazyckpt.formats.conventions.bitsandbytes_state import BLOCK_SIZES, is_block_size
from lazyckpt.formats.conventions.compressed_tensors import convention as compressed_tensors
from lazyckpt.formats.scheme import LINEAR_ROLES, Candidate, Scheme
from lazyckpt.model import Change, Component, Config, Convention, Format

_WHOLE_ROWS = -1
USUAL_GROUP_SIZES = (128, 64, 32)  # Those that serving engines have kernels for.
_USE_FP8 = "Use fp8, which holds a matrix of any shape"


class Fp8Scheme(Scheme):
    """FP8 with a scale for each row, as compressed-tensors stores it."""

    name = "fp8"

    def make_format(self) -> Format:
        return compressed_tensors.FP8_ROWS


@dataclass(frozen=True)
class Fp8BlockScheme(Scheme):
    """FP8 with a scale for each block, as DeepSeek stores it."""

    name = "fp8-block"
    block_size: Any = 128
    partial_blocks: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        size = self.block_size
        block = as_block(size) or as_block((size, size))
        if block is None:
            raise RefusedError(f"block_size: expected a positive whole number or a pair of them, found {size!r}.")
        object.__setattr__(self, "block_size", block)

    def make_format(self) -> Format:
        return deepseek.fp8_blocks(self.block_size)

    def with_partial_blocks(self) -> Scheme:
        return replace(self, partial_blocks=True)

    def obstacle(self, weight: Candidate) -> str | None:
        if reason := super().obstacle(weight):
            return reason
        height, width = self.block_size
        if self.partial_blocks:  # Activations are quantized in groups as wide as the blocks, which must be whole.
            return ragged(_inputs(weight), width)
        if _outputs(weight) % height or _inputs(weight) % width:
            return f"its shape is ragged in {height}x{width} blocks, which transformers decodes wrongly"
        return None

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        common = math.gcd(*self.block_size, *(extent for weight in unfit for extent in weight.shape))
        if common == min(self.block_size):
            return None
        if common < 16:
            return f"{_USE_FP8}."
        return f"{_USE_FP8}, or block_size={common} (--block-size {common})."


class Fp8GrokScheme(Scheme):
    """FP8 with a dividing scale for each row, as Grok-2 stores it."""

    name = "fp8-grok"
    loadable_roles = tuple(Role)
    transposes_conv1d = False

    def make_format(self) -> Format:
        return grok.FP8


@dataclass(frozen=True)
class _IntegerScheme(Scheme):
    bits: ClassVar[int]
    group_size: int | None = None
    asymmetric: bool = False

    def __post_init__(self) -> None:
        size = self.group_size
        is_valid = type(size) is int and (size == _WHOLE_ROWS or (size > 0 and size % 2 == 0))
        if size is not None and not is_valid:
            raise RefusedError(f"group_size: expected a positive even number, or -1 for whole rows, found {size!r}.")
        _require_flag("asymmetric", self.asymmetric)

    def alternatives(self) -> Sequence[Scheme]:
        if self.group_size is None:
            return [replace(self, group_size=size) for size in USUAL_GROUP_SIZES]
        return [self]

    def make_format(self) -> Format:
        group = None if self.group_size == _WHOLE_ROWS else self.group_size
        return compressed_tensors.packed_integers(self.bits, group, has_zeros=self.asymmetric)

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        common = math.gcd(*map(_inputs, unfit))
        for size in USUAL_GROUP_SIZES:
            if common % size == 0:
                return f"Use group_size={size} (--group-size={size})."
        return f"Use group_size={_WHOLE_ROWS} (--group-size={_WHOLE_ROWS}) for one scale a row."


class Int8Scheme(_IntegerScheme):
    """8-bit integers in groups, packed as compressed-tensors stores them."""

    name = "int8"
    bits = 8


class Int4Scheme(_IntegerScheme):
    """4-bit integers in groups, packed as compressed-tensors stores them."""

    name = "int4"
    bits = 4


class Mxfp4Scheme(Scheme):
    """MXFP4, as compressed-tensors stores it, or as OpenAI does for models that pack whole stacks of experts."""

    name = "mxfp4"

    def make_format(self) -> Format:
        return compressed_tensors.MXFP4

    def for_component(self, component: Component) -> Scheme:
        return _Mxfp4StacksScheme() if component.architecture.packs_whole_stacks else self

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        return f"{_USE_FP8}."


class _Mxfp4StacksScheme(Scheme):
    name = "mxfp4"
    default_roles = (Role.FUSED_EXPERTS,)
    loadable_roles = tuple(Role)

    def make_format(self) -> Format:
        return openai.TRANSFORMERS

    def format_for(self, weight: Candidate) -> Format:
        return openai.format_for(weight.name) or self.format

    def obstacle(self, weight: Candidate) -> str | None:
        if len(weight.shape) != 3 or openai.format_for(weight.name) is None:
            return "on this model, mxfp4 holds only the experts"
        return super().obstacle(weight)


@dataclass(frozen=True)
class Nvfp4Scheme(Scheme):
    """NVFP4, as compressed-tensors stores it."""

    name = "nvfp4"
    joined: tuple[tuple[str, ...], ...] = field(default=(), kw_only=True)

    def make_format(self) -> Format:
        return compressed_tensors.NVFP4.joining(self.joined)

    def for_component(self, component: Component) -> Scheme:
        return replace(self, joined=component.served.joined_leaves)

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        return f"{_USE_FP8}."


@dataclass(frozen=True)
class Nf4Scheme(Scheme):
    """bitsandbytes' 4-bit NormalFloat."""

    name = "nf4"
    loadable_roles = (Role.LINEAR, Role.CONV1D)
    double_quant: bool = False
    block_size: int = 64

    def __post_init__(self) -> None:
        _require_flag("double_quant", self.double_quant)
        if not is_block_size(self.block_size):
            sizes = ", ".join(map(str, BLOCK_SIZES))
            raise RefusedError(f"block_size: bitsandbytes takes one of {sizes}, found {self.block_size!r}.")

    def make_format(self) -> Format:
        group = nf4.GROUP if self.double_quant else 0
        return bitsandbytes.four_bit(nf4.Nf4(self.block_size, group))


@dataclass(frozen=True)
class MlxScheme(Scheme):
    """MLX's quantization, for mlx-lm: affine integers, or one of its three float formats."""

    name = mlx.NAME
    own_loader = "mlx-lm"
    default_roles = (*LINEAR_ROLES, Role.EMBEDDING, Role.HEAD)
    loadable_roles = tuple(Role)
    bits: Any = None
    group_size: Any = None
    mode: str = mlx.AFFINE
    is_arranged: bool = field(default=False, kw_only=True)
    """Whether the model is in mlx-lm's layout, which has no Conv1D weights."""

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in mlx.USUAL_SIZES:
            raise RefusedError(f"mode: MLX takes one of {', '.join(mlx.USUAL_SIZES)}, found {self.mode!r}.")
        choices = zip(
            ("bits", "group_size"), mlx.USUAL_SIZES[self.mode], (mlx_affine.BITS, mlx_affine.GROUPS), strict=True
        )
        for option, usual, allowed in choices:
            value = getattr(self, option)
            if value is None:
                object.__setattr__(self, option, usual)
            elif self.mode != mlx.AFFINE and (type(value) is not int or value != usual):
                raise RefusedError(f"{option}: MLX's mode {self.mode} takes only {usual}, found {value!r}.")
            elif self.mode == mlx.AFFINE and (type(value) is not int or value not in allowed):
                raise RefusedError(f"{option}: MLX takes one of {', '.join(map(str, allowed))}, found {value!r}.")

    def make_format(self) -> Format:
        return mlx.format_of(self.mode, self.bits, self.group_size)

    def for_component(self, component: Component) -> Scheme:
        return replace(self, is_arranged=component.metadata.get("format") == "mlx")

    def format_for(self, weight: Candidate) -> Format:
        return self.format if self.is_arranged else super().format_for(weight)

    def obstacle(self, weight: Candidate) -> str | None:
        if len(weight.shape) != 2 and not is_matrix_stack(weight.name):
            return "it is not a matrix"  # Its inputs may lie along either axis, so it goes expert by expert.
        return super().obstacle(weight)

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        fits = all(weight.shape[-1] % 32 == 0 for weight in unfit)
        return "Use group_size=32 (--group-size=32)." if fits else None


@dataclass(frozen=True)
class _Unstored(Convention):
    """Refuses to save weights in a format that exists only for fake quantization, such as nf4-nemo."""

    def describe(self, change: Change) -> Config:
        name = change.added[0].format.name
        raise RefusedError(
            f"{name} has no stored form. Use fake_quantize (--fake-quantize {name}) for its dense "
            "round trip, or quantize to nf4, which is bitsandbytes' format."
        )


class NemoNf4Scheme(Scheme):
    """The NF4 rounding of NeMo's QLoRA, for `fake_quantize` only."""

    name = "nf4-nemo"
    loadable_roles = tuple(Role)  # Its convention refuses the whole request.
    transposes_conv1d = False

    def make_format(self) -> Format:
        return Format(self.name, NemoNf4(), _Unstored(), ("{weight}",))


_ALL: tuple[type[Scheme], ...] = (
    Fp8Scheme,
    Fp8BlockScheme,
    Fp8GrokScheme,
    Int8Scheme,
    Int4Scheme,
    Mxfp4Scheme,
    Nvfp4Scheme,
    Nf4Scheme,
    NemoNf4Scheme,
    MlxScheme,
)
SCHEMES = {scheme.name: scheme for scheme in _ALL}
# llmcompressor's names, with the options that they imply. Its FP8_BLOCK needs no entry.
_ALIASES: dict[str, tuple[str, Config]] = {
    "fp8-dynamic": ("fp8", {}),
    "w8a16": ("int8", {}),
    "w4a16": ("int4", {}),
    "w4a16-asym": ("int4", {"asymmetric": True}),
    "mxfp4a16": ("mxfp4", {}),
    "nvfp4a16": ("nvfp4", {}),
}


def make_scheme(name: object, options: Mapping[str, Any]) -> Scheme | None:
    """Builds the quantization request for a format name such as `int4` or `w4a16`. None for an unknown name."""
    spelled = name.lower().replace("_", "-") if isinstance(name, str) else ""
    spelled, implied = _ALIASES.get(spelled, (spelled, {}))
    options = {**implied, **options}
    scheme = SCHEMES.get(spelled)
    if scheme is None:
        return None
    accepted = scheme.option_names()
    if unknown := [option for option in options if option not in accepted]:
        raise RefusedError(f"{scheme.name} has no option {some(unknown)}. It takes: {', '.join(accepted) or 'none'}.")
    return scheme(**options)


def _require_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise RefusedError(f"{option}: expected True or False, found {value!r}.")


def _outputs(matrix: Candidate) -> int:
    return matrix.shape[1 if matrix.role is Role.CONV1D else 0]


def _inputs(matrix: Candidate) -> int:
    return matrix.shape[0 if matrix.role is Role.CONV1D else 1]
