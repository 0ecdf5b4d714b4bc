"""The GGUF records of the encoders that embedding models are built on: BERT, RoBERTa and ModernBERT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lazyckpt.architectures.settings_rules import FULL_ATTENTION, SLIDING_ATTENTION
from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.scaling import scaled
from lazyckpt.graph.views import concatenate, cut
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rope
from lazyckpt.namings.gguf.record import GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, biases, layer_norms, norms, only, weights
from lazyckpt.namings.naming import WeightRule

TOKEN_TYPES = "token_type_count"
"""llama.cpp reads this key among the tokenizer's, under `tokenizer.ggml`."""

_BIDIRECTIONAL = {"attention.causal": lambda settings: False}
_FIRST_POSITION = 2  # RoBERTa counts positions from just past the id of its padding token.


@dataclass(frozen=True)
class WithoutFirstRows(Arrangement):
    """Cuts off the first rows of a position embedding, which no token gets. They come back as zeros."""

    count: int

    def forward(self, weight: Node) -> Sequence[Node]:
        return (cut(weight, 0, range(self.count, weight.shape[0])),)

    def backward(self, tensors: Sequence[Node]) -> Node:
        (rows,) = tensors
        zeros = cast(scaled(cut(rows, 0, range(1)), 0), rows.dtype, "the position embedding")
        return concatenate([*[zeros] * self.count, rows], 0)

    def shapes(self, shape: Shape) -> Sequence[Shape]:
        return ((shape[0] - self.count, *shape[1:]),)

    @property
    def moves_whole_rows(self) -> bool:
        return False


_MATRICES = weights(
    WeightRule("attention.self.query", "attn_q", "hidden hidden"),
    WeightRule("attention.self.key", "attn_k", "hidden hidden"),
    WeightRule("attention.self.value", "attn_v", "hidden hidden"),
    WeightRule("attention.output.dense", "attn_output", "hidden hidden"),
    WeightRule("intermediate.dense", "ffn_up", "intermediate_size hidden"),
    WeightRule("output.dense", "ffn_down", "hidden intermediate_size"),
)
_POSITIONS = WeightRule(
    "embeddings.position_embeddings.weight", "position_embd.weight", "max_position_embeddings hidden"
)
_EMBEDDINGS = [
    WeightRule("embeddings.word_embeddings.weight", GGUF_EMBEDDING, "vocab_size hidden"),
    WeightRule("embeddings.token_type_embeddings.weight", "token_types.weight", "type_vocab_size hidden"),
    *layer_norms(token_embd_norm="embeddings.LayerNorm"),
]
_BERT = GgufArchitecture(
    "bert",
    "BertModel",
    [
        *_MATRICES,
        *biases(_MATRICES),
        *layer_norms(attn_output_norm="attention.output.LayerNorm", layer_output_norm="output.LayerNorm"),
    ],
    (keys.WIDTH, Key(TOKEN_TYPES, "type_vocab_size")),
    keys.layer_norm_keys("layer_norm_eps"),
    [*_EMBEDDINGS, _POSITIONS],
    "encoder.layer",
    derived=_BIDIRECTIONAL,
    fixed={"position_embedding_type": "absolute"},
    limits=[keys.gelu("hidden_act")],
    inert=("hidden_act", "embedding_size"),
    ropes=(),
    task_heads=("pooler.", "cls.", "lm_head."),
    aliases={"roberta.": "", "bert.": "", "LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
)
_ROBERTA = replace(
    _BERT,
    model_class="RobertaModel",
    outer=[*_EMBEDDINGS, _POSITIONS._replace(arrangement=lambda settings: WithoutFirstRows(_FIRST_POSITION))],
    derived={
        **_BIDIRECTIONAL,
        "context_length": lambda settings: (
            settings.count("max_position_embeddings", least=_FIRST_POSITION + 1) - _FIRST_POSITION
        ),
    },
    recovered={"max_position_embeddings": lambda stated: stated.count("context_length") + _FIRST_POSITION},
    limits=[*_BERT.limits, Limit("pad_token_id", "= 1", lambda settings: settings.get("pad_token_id", 1) == 1)],
)

_PERIOD = "global_attn_every_n_layers"


def _period(settings: Settings) -> int:
    """How often a ModernBERT layer attends to all tokens, starting with the first layer."""
    return [*keys.layers_of_kind(settings, FULL_ATTENTION)[1:], True].index(True) + 1


def _layer_types(stated: Settings) -> list[str]:
    period = stated.count(keys.PATTERN) if keys.PATTERN in stated else 3
    return [SLIDING_ATTENTION if layer % period else FULL_ATTENTION for layer in range(stated.count("block_count"))]


_MODERNBERT = GgufArchitecture(
    "modern-bert",
    "ModernBertModel",
    [
        *only(lambda settings, layer: layer > 0, norms(attn_norm="attn_norm")),
        *norms(ffn_norm="mlp_norm"),
        *weights(
            WeightRule("attn.Wqkv", "attn_qkv", "3*hidden hidden"),
            WeightRule("attn.Wo", "attn_output", "hidden hidden"),
            WeightRule("mlp.Wi", "ffn_up", "gate_and_up hidden"),
            WeightRule("mlp.Wo", "ffn_down", "hidden intermediate_size"),
        ),
    ],
    (keys.WIDTH, Key(keys.WINDOW, "local_attention")),
    keys.layer_norm_keys("norm_eps"),
    [
        WeightRule("embeddings.tok_embeddings.weight", GGUF_EMBEDDING, "vocab_size hidden"),
        *norms(token_embd_norm="embeddings.norm", output_norm="final_norm"),
    ],
    "layers",
    derived={
        **_BIDIRECTIONAL,
        keys.PATTERN: _period,
        "rope.freq_base_swa": rope.local_theta,
        "hidden_activation": lambda settings: "gelu",
    },
    recovered={"layer_types": _layer_types, _PERIOD: lambda stated: stated.get(keys.PATTERN, 3)},
    limits=[keys.gelu("hidden_activation"), keys.positive("local_attention"), keys.both_kinds(SLIDING_ATTENTION)],
    inert=("hidden_activation", "classifier_*", "decoder_bias", "sparse_pred*", "deterministic_flash_attn"),
    ropes=("default",),
    unread=("classifier.*",),
    task_heads=("head.", "decoder."),
    aliases={"model.": ""},
)

RECORDS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, model_class="XLMRobertaModel"),
    "modernbert": _MODERNBERT,
}
