"""Sorts an adapter's tensors into factors, replacements and token rows, going by their keys.

The keys may be spelled as PEFT, mistral-finetune, kohya, diffusers or mlx-lm spells them. PEFT's format:
https://huggingface.co/docs/peft/developer_guides/checkpoint
"""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import transpose

NOT_GATHERED = "Weights that were trained with DeepSpeed ZeRO-3 or FSDP must be gathered before they are saved."

_PEFT_PREFIX = "base_model.model."
# A raw state dict keeps the adapter's name, such as `default`.
_NAMED = r"(?:\.(?!weight$|bias$)[^.]+)?"
# How a key ends, for each role that a tensor can have in its module.
_ROLES = {
    "down": rf"lora_A{_NAMED}\.weight|(?:lora_|lora\.|lora_linear_layer\.)down\.weight",
    "up": rf"lora_B{_NAMED}\.weight|(?:lora_|lora\.|lora_linear_layer\.)up\.weight",
    "embedding_down": rf"lora_embedding_A{_NAMED}",
    "embedding_up": rf"lora_embedding_B{_NAMED}",
    "magnitudes": rf"lora_magnitude_vector{_NAMED}(?:\.weight)?",
    "bias": rf"lora_B{_NAMED}\.bias",
    "alpha": "alpha",
    "tokens": rf"trainable_tokens_delta{_NAMED}",
    "training": r"(?:trainable_tokens_original|lora_velora_\w+|lora_monteclora_\w+|original_module)(?:\..+)?",
}
_ANY_ROLE = "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items())
_KEY = re.compile(rf"(?P<module>.+?)\.(?:{_ANY_ROLE})")
# Parts of a key that mark another kind of adapter, such as AdaLoRA, LoHa, LoKr or OFT.
_FOREIGN = re.compile(r"\.(lora_\w+|dora_scale|hada_\w+|lokr_\w+|oft_\w+|diff|diff_b)(?:\.|$)")
# What PEFT puts into the path of a module that it wraps.
_WRAPPER = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save(?:\.default)?)(?=\.|$)")
# diffusers once kept the factors in attention processors.
_PROCESSOR = re.compile(r"(?:\.processor)?\.to_(q|k|v|out)_lora\.(down|up)\.weight$")

_KOHYA_SCOPES = {
    "unet": "unet",
    "transformer": "transformer",
    "te": "text_encoder",
    "te1": "text_encoder",
    "te2": "text_encoder_2",
    "te3": "text_encoder_3",
}
_KOHYA = re.compile(rf"lora_({'|'.join(_KOHYA_SCOPES)})_([^.]+)")
_SCOPE = re.compile(r"(unet|transformer(?:_2)?|text_encoder(?:_\d)?|diffusion_model)\.(.+)")
_MLX_LETTERS = {"lora_a": "A", "lora_b": "B"}
_MLX_EXPERTS = {".switch_mlp.": ".experts.", ".experts.switch_glu.": ".experts."}


class Address(NamedTuple):
    """What an adapter's key refers to: a module or tensor path, and for a diffusion pipeline a model such as `unet`."""

    scope: str
    """The component of a pipeline that the key names, or nothing."""
    path: str
    flat: bool = False
    """Whether the dots of the module's path have become underscores, as in kohya's keys."""

    def child(self, name: str) -> "Address":
        return self._replace(path=f"{self.path}.{name}")


class AdapterTensor(NamedTuple):
    """One tensor of a LoRA adapter, and its name in the adapter's file."""

    key: str
    node: Node


@dataclass(slots=True)
class Factors:
    """The LoRA tensors that adapt one module. `down` is PEFT's A, and `up` its B."""

    module: Address
    depth: int
    """How many wrappers lie around this one. PEFT nests them to adapt several parameters of one module."""
    down: AdapterTensor
    up: AdapterTensor
    embedding: bool = False
    """Whether the module is an embedding, whose weight is the transpose of the product."""
    magnitudes: AdapterTensor | None = None
    """DoRA's length for each output."""
    bias: AdapterTensor | None = None
    """What PEFT's `lora_bias` adds to the module's bias."""
    alpha: AdapterTensor | None = None
    """kohya's numerator of the scale."""

    @property
    def keys(self) -> list[str]:
        """The names of the adapter tensors that are merged into the module's weight. The bias is not among them."""
        tensors = (self.down, self.up, self.magnitudes, self.alpha)
        return [tensor.key for tensor in tensors if tensor]

    def misfit(self, name: str, shape: tuple[int, ...]) -> RefusedError:
        """The error for factors whose product does not have the shape of the weight `name`."""
        return RefusedError(
            f"{self.down.key} has shape {list(self.down.node.shape)} and {self.up.key} {list(self.up.node.shape)}, "
            f"whose product does not fit {name} of shape {list(shape)}. {cause_of_misfit(shape)}"
        )


@dataclass
class Adapter:
    """A LoRA adapter's tensors, sorted into low-rank factors, whole replacement weights and trained token rows."""

    factors: list[Factors] = field(default_factory=list)
    replacements: dict[Address, AdapterTensor] = field(default_factory=dict)
    """Tensors that take the place of the base's, such as those of `modules_to_save`."""
    token_rows: dict[Address, AdapterTensor] = field(default_factory=dict)
    """New rows of an embedding or head, from PEFT's trainable tokens."""
    unused: dict[str, str] = field(default_factory=dict)
    """By key, why a tensor has no bearing on the merged model."""
    unwrapped_extras: frozenset[str] = frozenset()
    """The keys from further files that PEFT has not marked as the weight beneath a module's factors."""

    def __len__(self) -> int:
        return len(self.factors) + len(self.replacements) + len(self.token_rows)

    def by_scope(self) -> dict[str, "Adapter"]:
        """Splits a LoRA adapter by the diffusion pipeline's model that each key names, such as `unet`."""
        scopes: defaultdict[str, Adapter] = defaultdict(lambda: Adapter(unwrapped_extras=self.unwrapped_extras))
        for factors in self.factors:
            scopes[factors.module.scope].factors.append(factors)
        for address, tensor in self.replacements.items():
            scopes[address.scope].replacements[address] = tensor
        for address, tensor in self.token_rows.items():
            scopes[address.scope].token_rows[address] = tensor
        return dict(scopes)

    def with_replacements(self, other: "Adapter") -> "Adapter":
        """This adapter, plus the replacement weights from a second file that lies beside it."""
        for address, tensor in other.replacements.items():
            if address in self.replacements:
                raise _twice(self.replacements[address].key, tensor.key)
        return replace(
            self,
            replacements=self.replacements | other.replacements,
            unused=self.unused | other.unused,
            unwrapped_extras=self.unwrapped_extras | other.unwrapped_extras,
        )


def cause_of_misfit(base_shape: tuple[int, ...], saved_shape: tuple[int, ...] | None = None) -> str:
    """A hint for the error that an adapter tensor has the wrong shape, such as that ZeRO-3 saved it empty."""
    if 0 in base_shape:
        return f"The base's tensor was saved empty. {NOT_GATHERED}"
    if saved_shape is not None and 0 in saved_shape:
        return f"It was saved empty. {NOT_GATHERED}"
    if saved_shape is not None and len(saved_shape) == 1 < len(base_shape):
        return f"It was saved flattened. {NOT_GATHERED}"
    return "Is the adapter for another base?"


def read_adapter(tensors: Mapping[str, Node], *, scoped: bool) -> Adapter:
    """Sorts an adapter file's tensors into LoRA factors and replacement weights. Refuses a file with no LoRA.

    With `scoped` the base model may be a diffusion pipeline, so a leading `transformer.` names one of its models.
    """
    adapter = _sort(tensors, scoped=scoped)
    if not adapter.factors and not adapter.token_rows:
        raise RefusedError(
            f"The adapter holds no LoRA factors, such as lora_A or lora_down: found {some(tensors) or 'no tensor'}. "
            + ("Is it a whole model, or another kind of adapter?" if tensors else NOT_GATHERED)
        )
    return adapter


def read_replacements(tensors: Mapping[str, Node], path: str, *, scoped: bool) -> Adapter:
    """Reads an extra weight file in an adapter's folder, such as trained embeddings. Refuses LoRA factors in it."""
    found = _sort(tensors, scoped=scoped)
    if found.factors or found.token_rows:
        raise RefusedError("It is an adapter of its own.")
    if not found.replacements:
        raise RefusedError("No weight was found in it.")
    replacements = {
        address: AdapterTensor(f"{path}/{key}", node) for address, (key, node) in found.replacements.items()
    }
    return Adapter(
        replacements=replacements,
        unused={f"{path}/{key}": fate for key, fate in found.unused.items()},
        unwrapped_extras=frozenset(key for key, _ in replacements.values() if ".base_layer." not in key),
    )


def _sort(tensors: Mapping[str, Node], *, scoped: bool) -> Adapter:
    adapter = Adapter()
    modules: dict[tuple[Address, int], dict[str, AdapterTensor]] = {}
    for key, node in tensors.items():
        spelled, node = _as_in_peft(key, node, tensors)
        tensor = AdapterTensor(key, node)
        match = _KEY.fullmatch(_without_processor(spelled))
        if match is None:
            _add_replacement(adapter, tensor, scoped=scoped)
            continue
        role = str(match.lastgroup)
        address = _address(match["module"], scoped=scoped)
        if role == "training":
            adapter.unused[key] = "left out, as only training uses it"
            continue
        if node.dtype not in (*DENSE_FLOATS, *BYTE_FLOATS) and role != "alpha":
            raise RefusedError(f"{key}: expected floats, found {node.dtype}.")
        if role == "tokens":
            first = adapter.token_rows.setdefault(address.child("weight"), tensor)
        else:
            depth = match["module"].count(".base_layer")
            roles = modules.setdefault((address, depth), {})
            first = roles.setdefault(role, tensor)
        if first is not tensor:
            raise _twice(first.key, key)
    for (address, depth), roles in modules.items():
        if roles.keys() == {"alpha"}:  # A parameter of the model's own may have that name.
            _add_replacement(adapter, roles["alpha"], scoped=scoped)
        else:
            adapter.factors.append(_factors(address, depth, roles))
    return adapter


def _without_processor(key: str) -> str:
    """Renames a LoRA key of diffusers' old attention processors after the projection that it adapts."""

    def respell(match: re.Match[str]) -> str:
        projection, factor = match.groups()
        if key.startswith("text_encoder"):
            module = f"{projection}_proj"
        elif projection == "out":
            module = "to_out.0"
        else:
            module = f"to_{projection}"
        return f".{module}.lora_{factor}.weight"

    return _PROCESSOR.sub(respell, key)


def _address(name: str, *, scoped: bool) -> Address:
    """Parses an adapter's key into a diffusion model's name, such as `unet`, and a module path without PEFT's parts."""
    name = _WRAPPER.sub("", name)
    if match := _KOHYA.fullmatch(name):
        return Address(_KOHYA_SCOPES[match[1]], match[2], flat=True)
    match = _SCOPE.fullmatch(name)
    if match and (scoped or match[1] != "transformer"):
        return Address(match[1], match[2].removeprefix(_PEFT_PREFIX))
    return Address("", name.removeprefix(_PEFT_PREFIX))


def _add_replacement(adapter: Adapter, tensor: AdapterTensor, *, scoped: bool) -> None:
    if foreign := _FOREIGN.search(tensor.key):
        raise RefusedError(
            f"{tensor.key}: {foreign[1]} belongs to a kind of adapter that lazyckpt cannot merge. "
            "Merge it with the tool that trained it."
        )
    address = _address(tensor.key, scoped=scoped)
    first = adapter.replacements.setdefault(address, tensor)
    if first is tensor:
        return
    # When PEFT saves a resized embedding that is also in modules_to_save, it writes the trained copy twice.
    copies = [copy for copy in (first, tensor) if ".modules_to_save." in copy.key]
    if len(copies) != 1 or first.node.shape != tensor.node.shape:
        raise _twice(first.key, tensor.key)
    kept = tensor if copies[0] is first else first
    adapter.replacements[address] = kept
    adapter.unused[copies[0].key] = f"left out, as it repeats {kept.key}"


def _twice(first: str, second: str) -> RefusedError:
    return RefusedError(f"The adapter holds both {first} and {second}, for one place. Save one adapter to a file.")


def _factors(module: Address, depth: int, roles: dict[str, AdapterTensor]) -> Factors:
    """Builds one module's `Factors` from its adapter tensors. Refuses anything but one pair of A and B."""
    keys = [tensor.key for tensor in roles.values()]
    embedding = "embedding_down" in roles
    prefix = "embedding_" if embedding else ""
    down = roles.pop(f"{prefix}down", None)
    up = roles.pop(f"{prefix}up", None)
    if down is None or up is None or roles.keys() - {"magnitudes", "bias", "alpha"}:
        raise RefusedError(f"{module.path}: expected one pair of factors, A and B, found {some(keys, 5)}.")
    for key, node in (down, up):
        if len(node.shape) < 2 or not node.nbytes:
            raise RefusedError(f"{key}: expected a matrix, found shape {list(node.shape)}. {NOT_GATHERED}")
    alpha = roles.get("alpha")
    if alpha and math.prod(alpha.node.shape) != 1:
        raise RefusedError(f"{alpha.key}: expected one number, found shape {list(alpha.node.shape)}.")
    return Factors(module, depth, down, up, embedding, **roles)


def _as_in_peft(key: str, node: Node, keys: Container[str]) -> tuple[str, Node]:
    """Converts one tensor of an mlx-lm adapter to PEFT's name and orientation. Any other is returned as it is.

    Its `lora_a` and `lora_b` are the transposes of PEFT's, and `m` holds DoRA's magnitudes:
    https://github.com/ml-explore/mlx-lm/blob/main/mlx_lm/tuner/lora.py
    """
    module, _, leaf = key.rpartition(".")
    is_embedding = "embed" in module.rpartition(".")[2]
    if leaf == "m" and f"{module}.lora_a" in keys:
        if is_embedding:
            raise RefusedError(f"{key}: mlx-lm's DoRA of an embedding is not supported. Fuse it with mlx_lm.fuse.")
        return f"{module}.lora_magnitude_vector", node
    if leaf not in _MLX_LETTERS:
        return key, node
    letter = _MLX_LETTERS[leaf]
    if len(node.shape) != 2:  # A stack, with one matrix for each expert, is not transposed.
        for in_mlx, in_transformers in _MLX_EXPERTS.items():
            module = module.replace(in_mlx, in_transformers)
        return f"{module}.lora_{letter}.weight", node
    return f"{module}.lora_embedding_{letter}" if is_embedding else f"{module}.lora_{letter}.weight", transpose(node)
