"""Sorts an adapter's tensors by their keys, in the spellings of PEFT, mistral-finetune, kohya and diffusers."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS
from lazyckpt.graph.node import Node

_PEFT_PREFIX = "base_model.model."
_NAMED = r"(?:\.(?!weight$|bias$)[^.]+)?"  # A raw state dict keeps the adapter's name, such as `default`.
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
_KEY = re.compile(rf"(?P<module>.+?)\.(?:{'|'.join(f'(?P<{role}>{ending})' for role, ending in _ROLES.items())})")
_FOREIGN = re.compile(r"\.(lora_\w+|dora_scale|hada_\w+|lokr_\w+|oft_\w+|diff|diff_b)(?:\.|$)")
_WRAPPER = re.compile(r"\.(?:base_layer|token_adapter|modules_to_save(?:\.default)?)(?=\.|$)")
# diffusers once kept the factors in attention processors.
_PROCESSOR = re.compile(r"(?:\.processor)?\.to_(q|k|v|out)_lora\.(down|up)\.weight$")

_KOHYA_SCOPES = {"unet": "unet", "transformer": "transformer", "te": "text_encoder", "te1": "text_encoder"}
_KOHYA_SCOPES |= {"te2": "text_encoder_2", "te3": "text_encoder_3"}
_KOHYA = re.compile(rf"lora_({'|'.join(_KOHYA_SCOPES)})_([^.]+)")
_SCOPE = re.compile(r"(unet|transformer(?:_2)?|text_encoder(?:_\d)?|diffusion_model)\.(.+)")


class Address(NamedTuple):
    """A module or tensor as the adapter names it."""

    scope: str
    """The component of a pipeline that the key names, or nothing."""
    path: str
    flat: bool = False
    """Whether the dots of the module's path have become underscores, as in kohya's keys."""

    def child(self, name: str) -> "Address":
        return self._replace(path=f"{self.path}.{name}")


class Entry(NamedTuple):
    key: str
    node: Node


@dataclass(slots=True)
class Factors:
    """The tensors that adapt one module. `down` is PEFT's A, and `up` its B."""

    module: Address
    depth: int
    """How many wrappers lie around this one. PEFT nests them to adapt several parameters of one module."""
    down: Entry
    up: Entry
    embedding: bool = False
    magnitudes: Entry | None = None
    bias: Entry | None = None
    alpha: Entry | None = None

    @property
    def keys(self) -> list[str]:
        return [entry.key for entry in (self.down, self.up, self.magnitudes, self.alpha) if entry]

    def misfit(self, name: str, shape: tuple[int, ...]) -> RefusedError:
        return RefusedError(
            f"{self.down.key} has shape {list(self.down.node.shape)} and {self.up.key} {list(self.up.node.shape)}, "
            f"whose product does not fit {name} of shape {list(shape)}. Is the adapter for another base?"
        )


@dataclass
class Adapter:
    factors: list[Factors] = field(default_factory=list)
    replacements: dict[Address, Entry] = field(default_factory=dict)
    token_rows: dict[Address, Entry] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """Why a tensor has no bearing on the merged model."""

    def __len__(self) -> int:
        return len(self.factors) + len(self.replacements) + len(self.token_rows)

    def by_scope(self) -> dict[str, "Adapter"]:
        scopes: defaultdict[str, Adapter] = defaultdict(Adapter)
        for factors in self.factors:
            scopes[factors.module.scope].factors.append(factors)
        for address, entry in self.replacements.items():
            scopes[address.scope].replacements[address] = entry
        for address, entry in self.token_rows.items():
            scopes[address.scope].token_rows[address] = entry
        return dict(scopes)


def read_adapter(tensors: Mapping[str, Node], scoped: bool) -> Adapter:
    """Unless the base is `scoped` into a pipeline's components, `transformer.` is just part of a name."""
    adapter = Adapter()
    modules: dict[tuple[Address, int], dict[str, Entry]] = {}
    for key, node in tensors.items():
        entry, match = Entry(key, node), _KEY.fullmatch(_modern(key))
        if match is None:
            _add_replacement(adapter, entry, scoped)
            continue
        role, address = str(match.lastgroup), _address(match["module"], scoped)
        if role == "training":
            adapter.unused[key] = "left out, as only training uses it"
            continue
        if node.dtype not in (*DENSE_FLOATS, *BYTE_FLOATS) and role != "alpha":
            raise RefusedError(f"{key}: expected floats, found {node.dtype}.")
        if role == "tokens":
            first = adapter.token_rows.setdefault(address.child("weight"), entry)
        else:
            first = modules.setdefault((address, match["module"].count(".base_layer")), {}).setdefault(role, entry)
        if first is not entry:
            raise _twice(first.key, key)
    for (address, depth), roles in modules.items():
        if roles.keys() == {"alpha"}:  # A parameter of the model's own may have that name.
            _add_replacement(adapter, roles["alpha"], scoped)
        else:
            adapter.factors.append(_factors(address, depth, roles))
    if not adapter.factors and not adapter.token_rows:
        raise RefusedError(
            f"The adapter holds no LoRA factors, such as lora_A or lora_down: found {some(tensors) or 'no tensor'}. "
            "Is it a whole model, or another kind of adapter?"
        )
    return adapter


def _modern(key: str) -> str:
    def respell(match: re.Match[str]) -> str:
        projection = match[1]
        if key.startswith("text_encoder"):
            return f".{projection}_proj.lora_{match[2]}.weight"
        return f".to_{'out.0' if projection == 'out' else projection}.lora_{match[2]}.weight"

    return _PROCESSOR.sub(respell, key)


def _address(name: str, scoped: bool) -> Address:
    name = _WRAPPER.sub("", name)
    if match := _KOHYA.fullmatch(name):
        return Address(_KOHYA_SCOPES[match[1]], match[2], flat=True)
    if (match := _SCOPE.fullmatch(name)) and (scoped or match[1] != "transformer"):
        return Address(match[1], match[2].removeprefix(_PEFT_PREFIX))
    return Address("", name.removeprefix(_PEFT_PREFIX))


def _add_replacement(adapter: Adapter, entry: Entry, scoped: bool) -> None:
    if foreign := _FOREIGN.search(entry.key):
        raise RefusedError(
            f"{entry.key}: {foreign[1]} belongs to a kind of adapter that lazyckpt cannot merge. "
            "Merge it with the tool that trained it."
        )
    address = _address(entry.key, scoped)
    first = adapter.replacements.setdefault(address, entry)
    if first is entry:
        return
    # When PEFT saves a resized embedding that is also in modules_to_save, it writes the trained copy twice.
    copies = [copy for copy in (first, entry) if ".modules_to_save." in copy.key]
    if len(copies) != 1 or first.node.shape != entry.node.shape:
        raise _twice(first.key, entry.key)
    kept = adapter.replacements[address] = entry if copies[0] is first else first
    adapter.unused[copies[0].key] = f"left out, as it repeats {kept.key}"


def _twice(first: str, second: str) -> RefusedError:
    return RefusedError(f"The adapter holds both {first} and {second}, for one place. Save one adapter to a file.")


def _factors(module: Address, depth: int, roles: dict[str, Entry]) -> Factors:
    keys = [entry.key for entry in roles.values()]
    embedding = "embedding_down" in roles
    down, up = (roles.pop(f"embedding_{role}" if embedding else role, None) for role in ("down", "up"))
    if down is None or up is None or roles.keys() - {"magnitudes", "bias", "alpha"}:
        raise RefusedError(f"{module.path}: expected one pair of factors, A and B, found {some(keys, 5)}.")
    for key, node in (down, up):
        if len(node.shape) < 2 or not node.nbytes:
            raise RefusedError(
                f"{key}: expected a matrix, found shape {list(node.shape)}. An adapter that was trained with "
                "DeepSpeed ZeRO-3 or FSDP must be gathered before it is saved."
            )
    if (alpha := roles.get("alpha")) and math.prod(alpha.node.shape) != 1:
        raise RefusedError(f"{alpha.key}: expected one number, found shape {list(alpha.node.shape)}.")
    return Factors(module, depth, down, up, embedding, **roles)
