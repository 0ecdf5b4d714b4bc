"""Heads for speculative decoding, and how to recognise the decoder-only language model that one needs."""

import re
from collections.abc import Collection, Iterable, Mapping

from lazyckpt.architectures.configs import Config, language_setting, sections
from lazyckpt.architectures.record import Shaped
from lazyckpt.graph.regions import Shape

EAGLE3 = "eagle3"
HEAD_EMBEDDING = "embed_tokens.weight"
HEAD_OUTPUT = "lm_head.weight"
HEAD_FUSION = "fc.weight"
"""The matrix that reduces the base's hidden states, side by side, to one."""
LAYER_MODEL_TYPE = "llama"
"""What an EAGLE-3 head's decoder layers are."""
HEAD_CLASS = "LlamaForCausalLMEagle3"
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("short_factor", "long_factor"),
}
"""Each kind of RoPE scaling that such a layer has, and the keys that it requires."""

EMBEDDED_PREFIX = "eagle_module."
"""Where ModelOpt keeps a head among its base's tensors."""
EMBEDDED_OUTPUT_HEAD = f"{EMBEDDED_PREFIX}lm_head."
EMBEDDED_STATE_FILE = "modelopt_state.pth"

_EMBEDDED_HEAD = re.compile(r"(?:^|\.)(eagle|medusa|dflash)_(?:module|heads?)\.")
_DRAFT_CLASS = re.compile(r"eagle3|^eagle|eagle$|medusa|dflash|speculator", re.IGNORECASE)
_EAGLE3_NORMS = ("layers.0.hidden_norm.weight", "midlayer.hidden_norm.weight")
_FIRST_QUERY = "layers.0.self_attn.q_proj.weight"

_WRAPPERS = r"(?:(?:module|model|transformer|gpt_neox|backbone|decoder|language_model|text_model|llm|thinker)\.)*"
_EMBEDDING_NAMES = r"embed_tokens|tok_embeddings|wte|embed_in|embed|embeddings?|(?:embedding\.)?word_embeddings"
DECODER_EMBEDDING = re.compile(rf"{_WRAPPERS}(?:{_EMBEDDING_NAMES})\.weight")
DECODER_HEAD = re.compile(rf"{_WRAPPERS}(?:lm_head|output|output_layer|embed_out|head)\.weight")
DRAFT_TABLE = re.compile(r"(?:layers\.\d+|mtp)\.(?:.*\.)?(?:embed_tokens|head|lm_head)\.weight$")
"""Matches a multi-token layer's own embedding and head."""
DECODER_LAYER = re.compile(rf"{_WRAPPERS}(?:layers|h|blocks)\.(\d{{1,6}})\.")
DECODER_MLP_INPUT = re.compile(rf"{DECODER_LAYER.pattern}(?:mlp\.up_proj|feed_forward\.w3)\.weight")
LLAMA_LIKE_EMBEDDINGS = (".embed_tokens.weight", ".embeddings.weight")
"""How the embedding's name ends in the models that are laid out as ModelOpt expects."""
TIED_KEYS = ("tie_word_embeddings", "tied_embeddings", "share_embeddings_and_output_weights")

_CAUSAL_CLASS = re.compile(r".*(?:ForCausalLM|LMHeadModel|ForConditionalGeneration|ForImageTextToText)")
_NEMO_ENCODER = re.compile(r"bert|t5|bart|\.asr\.|\.tts\.", re.IGNORECASE)
_ENCODER_TENSOR = re.compile(
    r"(?:^|\.)(?:encoder_attn|EncDecAttention|inter_attention|token_type_embeddings|tokentype_embeddings|mask_emb)\b"
)


def other_than_decoder(config: Config, names: Iterable[str]) -> str | None:
    """Says what kind of model this is, such as "an encoder-decoder model". None for a decoder-only LM."""
    if language_setting(config, "is_encoder_decoder"):
        return "an encoder-decoder model"
    classes = [str(name) for section in sections(config) for name in _listed(section.get("architectures"))]
    is_causal = any(map(_CAUSAL_CLASS.fullmatch, classes)) or "AutoModelForCausalLM" in _listed(config.get("auto_map"))
    if classes and not is_causal:
        return f"a {classes[0]}"
    nemo_class = str(config.get("target") or config.get("_target_") or "")
    if _NEMO_ENCODER.search(nemo_class):
        return f"a {nemo_class.rpartition('.')[2]}"
    if name := next(filter(_ENCODER_TENSOR.search, names), None):
        return f"a model with an encoder ({name})"
    return None


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | dict) else []


def is_head(config: Config | None) -> bool:
    """Whether a config describes a standalone draft head for speculative decoding, such as EAGLE-3."""
    config = config or {}
    has_own_key = "speculators_model_type" in config or "draft_vocab_size" in config
    return has_own_key or "Eagle3" in str(config.get("architectures"))


def has_fusion_layer(names: Collection[str]) -> bool:
    """Whether the tensors include `fc.weight`, which marks an EAGLE draft head even if its config does not."""
    return "fc.weight" in names or "model.fc.weight" in names


def has_embedded_head(names: Iterable[str]) -> bool:
    return any(name.startswith(EMBEDDED_PREFIX) for name in names)


def needed_by_draft_head(config: Config | None, names: Iterable[str], files: Collection[str]) -> str | None:
    """Names, for a message, the state file or config that a speculative draft head here needs. Else None."""
    if EMBEDDED_STATE_FILE in files and has_embedded_head(names):
        return "the state file that its draft head needs"
    if "Eagle3" in str((config or {}).get("architectures")):
        return "the config that a draft head needs"
    return None


def standard_name(name: str) -> str:
    """Normalizes an EAGLE draft head's tensor name: `midlayer.`, as SpecForge writes it, becomes `layers.0.`."""
    return re.sub(r"^midlayer\.", "layers.0.", name)


def is_projection_bias(name: str) -> bool:
    """Whether a draft head's tensor is the bias of an attention or MLP projection."""
    return name.endswith("_proj.bias")


def eagle3_shapes(layer: Config, aux_count: int) -> dict[str, Shape]:
    """The tensors of an EAGLE-3 head, apart from its embedding, output head and token maps.

    `layer` is the config of its decoder layers, and `aux_count` the number of hidden states it reads.
    """
    hidden = layer["hidden_size"]
    width = layer["intermediate_size"]
    queries = layer["num_attention_heads"] * layer["head_dim"]
    keys = layer["num_key_value_heads"] * layer["head_dim"]
    shapes: dict[str, Shape] = {
        HEAD_FUSION: (hidden, aux_count * hidden),
        "layers.0.hidden_norm.weight": (hidden,),
    }
    for number in range(layer["num_hidden_layers"]):
        # The first layer sees the embedding beside the hidden state.
        inputs = 2 * hidden if number == 0 else hidden
        modules = {
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (width, hidden),
            "mlp.up_proj": (width, hidden),
            "mlp.down_proj": (hidden, width),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }
        for module, shape in modules.items():
            shapes[f"layers.{number}.{module}.weight"] = shape
    shapes["norm.weight"] = (hidden,)
    return shapes


def embedded_algorithms(tensors: Mapping[str, Shaped]) -> list[str]:
    """Names the speculative decoding methods, such as eagle3, whose draft heads are among these tensors."""
    kinds = {match[1] for match in map(_EMBEDDED_HEAD.search, tensors) if match}
    algorithms = sorted(kinds)
    if "eagle" in kinds and _has_embedded_eagle3(tensors):
        algorithms[algorithms.index("eagle")] = EAGLE3
    return algorithms


def _has_embedded_eagle3(tensors: Mapping[str, Shaped]) -> bool:
    """Whether the draft head among a model's tensors is EAGLE-3, and not the first EAGLE."""
    if any(EMBEDDED_PREFIX + name in tensors for name in _EAGLE3_NORMS):
        return True
    for name, tensor in tensors.items():
        if name.endswith(EMBEDDED_PREFIX + HEAD_FUSION):
            return len(tensor.shape) == 2 and tensor.shape[1] >= 3 * tensor.shape[0]
    return False


def algorithm_of(config: Config, names: Collection[str], *, in_subfolder: bool) -> str | None:
    """Names the speculative decoding method, such as eagle3, if a folder is a draft head. Else None."""
    if declared := config.get("speculators_model_type"):
        return str(declared)
    if any(name in names for name in _EAGLE3_NORMS):
        return EAGLE3
    if "medusa_num_heads" in config:
        return "medusa"
    if HEAD_FUSION in names and _FIRST_QUERY in names:
        return "dflash" if "dflash_config" in config else "eagle"
    # At the root, a class's name proves nothing: some whole models are called Eagle.
    classes = config.get("architectures")
    if in_subfolder and isinstance(classes, list):
        for name in classes:
            if match := _DRAFT_CLASS.search(str(name)):
                return match[0].lower()
    return None
