"""Brings a GGUF that Ollama, or an older or optional path of llama.cpp's converter, wrote into the usual form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.containers.gguf.header import GgufTensor, Keys, plain
from lazyckpt.containers.gguf.source import ARCHITECTURE
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml, ggml_types
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.views import reshape
from lazyckpt.namings.arrangements import Halves, LatentHeads
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.dialects import DIALECTS, EXPANDED_ATTENTION, TOWER_TENSORS, UNREAD_KEYS, Dialect
from lazyckpt.namings.gguf.reading import records_named
from lazyckpt.namings.gguf.rope import ROTATED

_PRE_TOKENIZER = "tokenizer.ggml.pre"
_FUSED_EXPERTS = "ffn_gate_up_exps.weight"
_EXPANSION = "attn_kv_b.weight"


class UsualForm(NamedTuple):
    """A GGUF's contents as llama.cpp's converter writes them today."""

    keys: Keys
    """Those that do not start with the architecture's name."""
    settings: dict[str, Any]
    """The others, without that name, as Python values."""
    tensors: Mapping[str, GgufTensor]


def usual_form(keys: Keys, tensors: Mapping[str, GgufTensor], notes: list[str]) -> UsualForm:
    """Renames and rearranges what other writers store otherwise. A tower is left out, with a note."""
    architecture = str(keys[ARCHITECTURE])
    prefix = f"{architecture}."
    others = {key: value for key, value in keys.items() if not key.startswith(prefix)}
    own = {key.removeprefix(prefix): plain(value) for key, value in keys.items() if key.startswith(prefix)}
    settings = Settings.of({key: value for key, value in own.items() if not _is_unset(key, value)}, "the GGUF's keys")
    if tower := [name for name in tensors if name.startswith(TOWER_TENSORS)]:
        notes.append(f"The vision or audio tower in this file is not read: {some(tower, 2)}.")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(TOWER_TENSORS)}

    dialect = DIALECTS.get(architecture)
    if dialect and dialect.marks and settings.keys().isdisjoint(dialect.marks):
        dialect = None
    if architecture == EXPANDED_ATTENTION.architecture and "attention.key_length_mla" not in settings:
        dialect = EXPANDED_ATTENTION
    if dialect:
        settings = _translated(settings, dialect)
        tensors = {_renamed(name, dialect): tensor for name, tensor in tensors.items()}
        others[ARCHITECTURE] = dialect.architecture
        if dialect.pre_tokenizer and plain(others.get(_PRE_TOKENIZER, "default")) == "default":
            others[_PRE_TOKENIZER] = dialect.pre_tokenizer

    usual: dict[str, GgufTensor] = {}
    records = [record for _, record in records_named(others[ARCHITECTURE])]
    is_usually_fused = any(rule.stored == _FUSED_EXPERTS for record in records for rule in record.rules)
    for name, tensor in tensors.items():
        if name.endswith(_FUSED_EXPERTS) and not is_usually_fused:
            usual |= _gate_and_up(name, tensor)
        elif name.endswith(_EXPANSION) and "attention.key_length_mla" in settings:
            usual = _keys_and_values(name, tensor, settings) | usual  # Some files have both forms.
        else:
            usual[name] = tensor
    return UsualForm(others, {key: value for key, value in settings.items() if not key.startswith(UNREAD_KEYS)}, usual)


def _is_unset(key: str, value: object) -> bool:
    """Whether a key is only the zero or empty text that Ollama writes for a RoPE parameter that the config omits."""
    return key.startswith("rope.scaling") and not isinstance(value, bool) and value in (0, "")


def _translated(settings: Settings, dialect: Dialect) -> Settings:
    renamed = {dialect.keys.get(key, key): value for key, value in settings.items() if key not in dialect.dropped}
    found = Settings.of(renamed, settings.label)
    return Settings.of({**dialect.implied(found), **found, **dialect.mended(found)}, settings.label)


def _renamed(name: str, dialect: Dialect) -> str:
    parts = name.split(".")
    for index, part in enumerate(parts):
        usual = dialect.tensors.get(part, part)
        # A name that only lacks its ending may have it already.
        parts[index] = part if usual.startswith(f"{part}.") and index + 1 < len(parts) else usual
    return ".".join(parts)


def _gate_and_up(name: str, tensor: GgufTensor) -> dict[str, GgufTensor]:
    """Splits a GGUF stack of experts whose gate and up projections are fused. Quantized rows stay as they are."""
    if len(tensor.shape) != 3 or tensor.shape[1] % 2:
        raise RefusedError(f"{name}: expected a stack of matrices with an even number of rows, found {tensor.shape}.")
    parts = zip(("gate", "up"), Halves().shapes(tensor.shape), Halves().forward(tensor.pieces[0]), strict=True)
    return {name.replace("gate_up", half): GgufTensor(shape, tensor.kind, [node]) for half, shape, node in parts}


def _keys_and_values(name: str, tensor: GgufTensor, settings: Settings) -> dict[str, GgufTensor]:
    """Decodes latent attention's one `attn_kv_b` matrix, and splits it into each head's keys and values."""
    key_width = settings.count("attention.key_length_mla") - settings.count(ROTATED)
    heads = LatentHeads(key_width, settings.count("attention.value_length_mla"))
    is_decodable = tensor.kind.dtype or tensor.kind.layout
    if len(tensor.shape) != 2 or key_width < 1 or tensor.shape[0] % (key_width + heads.value_width) or not is_decodable:
        raise RefusedError(
            f"{name} is {tensor.kind} of shape {list(tensor.shape)}, which does not fit the GGUF's keys."
        )
    kind = tensor.kind if tensor.kind.dtype else ggml_types.F32
    (node,) = tensor.pieces
    values = reshape(node if tensor.kind.dtype else ggml.decode(node, tensor.kind, FLOAT32, name), tensor.shape)
    parts = zip(("k_b", "v_b"), heads.forward(values), strict=True)
    return {name.replace("kv_b", part): GgufTensor(node.shape, kind, [node]) for part, node in parts}
