"""The GGUF records of OLMo's models, and of EXAONE 4, which also normalizes after each block and not before."""

from dataclasses import replace

from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.record import STATED_WINDOW, GgufArchitecture, Key, Limit, common_keys
from lazyckpt.namings.gguf.rules import (
    head_norms,
    mlp,
    norms,
)

_LAYERS_OF_32B = 64
_NORMS_AFTER = norms(post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm")

_OLMO = GgufArchitecture(
    "olmo",
    "OlmoForCausalLM",
    [*rules.PAIRED_ATTENTION, *mlp()],
    (*keys.DENSE, Key("attention.clamp_kqv", "clip_qkv", float, is_nullable=True)),
    # Its norms have no weights, and this epsilon.
    [key for key in common_keys() if key.kind is int],
    [rule for rule in rules.outer_weights() if "norm" not in rule.name],
    derived={"attention.layer_norm_epsilon": keys.constant(1e-5)},
    fixed=keys.HEADS_FILL_WIDTH,
)
_OLMO2 = GgufArchitecture(
    "olmo2",
    "Olmo2ForCausalLM",
    [*_NORMS_AFTER, *rules.WHOLE_QK_NORMS, *rules.ATTENTION, *mlp()],
    keys.DENSE,
    fixed=keys.SILU | keys.HEADS_FILL_WIDTH,
    is_tied=False,
)
_OLMO3 = replace(
    _OLMO2,
    model_class="Olmo3ForCausalLM",
    keys=(*keys.DENSE, Key(keys.WINDOW, "sliding_window")),
    fixed=keys.HEADS_FILL_WIDTH | keys.windows(4),
    limits=[keys.positive("sliding_window"), keys.ONE_THETA],
    derived=keys.LOCAL_THETA,
    shares_theta=True,
)
_OLMOE = GgufArchitecture(
    "olmoe",
    "OlmoeForCausalLM",
    [*rules.USUAL_NORMS, *rules.WHOLE_QK_NORMS, *rules.ATTENTION, *rules.experts(width="intermediate_size")],
    (*keys.DENSE, Key("expert_count", "num_experts"), keys.USED_EXPERTS),
    fixed=keys.HEADS_FILL_WIDTH | keys.ALL_KEY_HEADS,
    inert=("sliding_window",),
    is_tied=False,
)


def _slides(settings: Settings) -> bool:
    """Whether llama.cpp gives an EXAONE 4 sliding windows, which it does by the number of layers."""
    return bool(settings["num_hidden_layers"] == _LAYERS_OF_32B)


_EXAONE4 = GgufArchitecture(
    "exaone4",
    "Exaone4ForCausalLM",
    [*_NORMS_AFTER, *head_norms(), *rules.ATTENTION, *mlp()],
    (*keys.DENSE, Key(keys.WINDOW, "sliding_window", is_nullable=True)),
    fixed={
        **keys.HEADS_FILL_WIDTH,
        "layer_types": lambda settings: keys.full_every(4 if _slides(settings) else 1, settings),
    },
    # With a window, only the sliding layers have RoPE, even if there are none.
    limits=[
        Limit(
            "sliding_window",
            f"set at num_hidden_layers = {_LAYERS_OF_32B}, and null otherwise",
            lambda settings: bool(settings.get(STATED_WINDOW)) == _slides(settings),
        )
    ],
    inert=("sliding_window_pattern",),
    ropes=("default", "linear", "yarn", "llama3"),
)

RECORDS = {"olmo": _OLMO, "olmo2": _OLMO2, "olmo3": _OLMO3, "olmoe": _OLMOE, "exaone4": _EXAONE4}
