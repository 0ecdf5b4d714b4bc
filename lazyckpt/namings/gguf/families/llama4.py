"""The GGUF record of Llama 4, most of whose layers attend within chunks."""

from typing import Any

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.arrangements import Chained, Halves, InputsLast
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.record import GgufArchitecture, Key, Limit
from lazyckpt.namings.gguf.rules import mlp, only
from lazyckpt.namings.naming import WeightRule

_STEP = "interleave_moe_layer_step"
_CHUNKED = "chunked_attention"


def _expert_layers(settings: Settings) -> list[int]:
    step = settings.count(_STEP)
    return list(keys.layer_numbers(settings)[step - 1 :: step])


def _respelled(stated: Settings) -> dict[str, Any]:
    """Fills in `no_rope_layers` and `layer_types` where the config leaves them out.

    In the first, a one marks a layer that has RoPE. Such layers attend within chunks.
    """
    period = stated.count("no_rope_layer_interval")
    usual = [int((layer + 1) % period > 0) for layer in keys.layer_numbers(stated)]
    rotates = keys.listed(stated, "no_rope_layers") if stated["no_rope_layers"] else usual
    kinds = [_CHUNKED if flag and stated["attention_chunk_size"] is not None else FULL_ATTENTION for flag in rotates]
    return {"no_rope_layers": rotates, "layer_types": stated["layer_types"] or kinds}


def _skips_each_fourth(settings: Settings) -> bool:
    return [not flag for flag in settings["no_rope_layers"]] == [
        layer % 4 == 3 for layer in keys.layer_numbers(settings)
    ]


def _chunks_three_in_four(settings: Settings) -> bool:
    return bool(settings["layer_types"] == keys.full_every(4, settings, _CHUNKED))


def _has_experts(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.count(_STEP) == 0


_EXPERTS = [
    WeightRule("feed_forward.router.weight", "ffn_gate_inp.weight", "experts hidden"),
    WeightRule(
        "feed_forward.experts.gate_up_proj",
        "ffn_gate_exps.weight ffn_up_exps.weight",
        "experts hidden gate_and_up",
        lambda settings: Chained(InputsLast(), Halves()),
    ),
    WeightRule(
        "feed_forward.experts.down_proj",
        "ffn_down_exps.weight",
        "experts intermediate_size hidden",
        lambda settings: InputsLast(),
    ),
    *mlp("feed_forward.shared_expert", "_shexp"),
]
_LLAMA4 = GgufArchitecture(
    "llama4",
    "Llama4ForCausalLM",
    [
        *rules.USUAL_NORMS,
        *rules.ATTENTION,
        *only(_has_experts, _EXPERTS),
        *only(lambda model, layer: not _has_experts(model, layer), mlp("feed_forward", "", "intermediate_size_mlp")),
    ],
    (
        *keys.HEADS,
        *keys.LOCAL_EXPERTS,
        keys.WIDTH._replace(setting="intermediate_size_mlp"),
        keys.EXPERT_WIDTH._replace(setting="intermediate_size"),
        Key(_STEP, _STEP),
    ),
    respelled=_respelled,
    fixed={
        "moe_layers": _expert_layers,
        "attention_chunk_size": 8192,
        # llama.cpp tells Maverick, which has no such norm, by its number of experts.
        "use_qk_norm": lambda settings: settings["num_local_experts"] != 128,
    },
    limits=[
        Limit(
            "no_rope_layers", "(or no_rope_layer_interval) that leave out RoPE in each fourth layer", _skips_each_fourth
        ),
        Limit(
            "layer_types",
            "that attend within an attention_chunk_size except in each fourth layer",
            _chunks_three_in_four,
        ),
        keys.both_kinds(_CHUNKED),
    ],
    inert=("no_rope_layers",),
    ropes=("default", "llama3"),
)

RECORDS = {"llama4_text": _LLAMA4}
