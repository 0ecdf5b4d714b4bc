"""The GGUF records of Gemma 1 to 3."""

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.record import Derived, GgufArchitecture, Key
from lazyckpt.namings.gguf.rules import head_norms, mlp, norms


def _query_scalar(layers_of_27b: int) -> Derived:
    """Gemma's `query_pre_attn_scalar` as llama.cpp assumes it. It tells the 27B model by its number of layers."""

    def scalar(settings: Settings) -> int:
        if settings["num_hidden_layers"] == layers_of_27b:
            return settings.count("hidden_size") // settings.count("num_attention_heads")
        return settings.count("head_dim")

    return scalar


def _without_full_attention(settings: Settings) -> tuple[str, str] | None:
    if settings.count("num_hidden_layers") >= 6:
        return None
    cause = "No layer of this Gemma 3 has full attention, and llama.cpp aborts on that."
    return cause, "Keep at least six layers (num_hidden_layers)."


_NORMS = norms(
    plus_one=True,
    attn_norm="input_layernorm",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}

_GEMMA = GgufArchitecture(
    "gemma",
    "GemmaForCausalLM",
    [*norms(plus_one=True, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"), *rules.ATTENTION, *mlp()],
    keys.DENSE,
    outer=rules.outer_weights(plus_one=True),
    is_tied=True,
)
_GEMMA2 = GgufArchitecture(
    "gemma2",
    "Gemma2ForCausalLM",
    [*_NORMS, *rules.ATTENTION, *mlp()],
    (
        *keys.DENSE,
        Key(keys.WINDOW, "sliding_window", absent=4096),
        Key("attn_logit_softcapping", "attn_logit_softcapping", float, absent=50.0),
        Key("final_logit_softcapping", "final_logit_softcapping", float, absent=30.0),
    ),
    fixed={**_FIXED, **keys.windows(2), "query_pre_attn_scalar": _query_scalar(46)},
    limits=[keys.positive("sliding_window")],
    ropes=("default",),
    outer=rules.outer_weights(plus_one=True),
    is_tied=True,
)
_GEMMA3 = GgufArchitecture(
    "gemma3",
    "Gemma3ForCausalLM",
    [*_NORMS, *rules.ATTENTION, *head_norms(plus_one=True), *mlp()],
    (
        *keys.DENSE,
        Key(keys.WINDOW, "sliding_window"),
        Key("final_logit_softcapping", "final_logit_softcapping", float, is_nullable=True),
    ),
    derived=keys.LOCAL_THETA,
    fixed={
        **_FIXED,
        "sliding_window_pattern": 6,
        **keys.windows(6),
        "query_pre_attn_scalar": _query_scalar(62),
        "attn_logit_softcapping": None,
    },
    limits=[keys.positive("sliding_window")],
    ropes=("default", "linear"),
    outer=rules.outer_weights(plus_one=True),
    obstacle=_without_full_attention,
)

RECORDS = {"gemma": _GEMMA, "gemma2": _GEMMA2, "gemma3_text": _GEMMA3}
