"""The GGUF records of Llama, and of the dense decoders that differ little from it."""

from dataclasses import replace

from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.gguf import keys, rope, rules
from lazyckpt.namings.gguf.record import GgufArchitecture, Key
from lazyckpt.namings.gguf.rules import (
    biases,
    flagged,
    head_norms,
    mlp,
    only,
    plain_mlp,
    renamed,
)

_PLAIN = [*rules.USUAL_NORMS, *rules.PAIRED_ATTENTION, *mlp()]
_ATTENTION_BIASES = only(flagged("attention_bias"), biases(rules.PAIRED_ATTENTION))
_WITH_LLAMA3 = ("default", "linear", "yarn", "llama3")

LLAMA = GgufArchitecture(
    "llama",
    "LlamaForCausalLM",
    [*_PLAIN, *_ATTENTION_BIASES, *only(flagged("mlp_bias"), biases(mlp()))],
    keys.DENSE,
    fixed=keys.SILU,
    flags={"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"},
    ropes=_WITH_LLAMA3,
)
_MISTRAL = replace(
    LLAMA,
    model_class="MistralForCausalLM",
    rules=_PLAIN,
    recovered={"sliding_window": keys.constant(None)},
    flags={},
    ignores_window=True,
)
_MIXTRAL = replace(
    _MISTRAL,
    model_class="MixtralForCausalLM",
    rules=[*rules.USUAL_NORMS, *rules.PAIRED_ATTENTION, *rules.NUMBERED_EXPERTS],
    keys=(*keys.DENSE, *keys.LOCAL_EXPERTS),
    recovered={},
    aliases={".mlp.": ".block_sparse_moe."},
)
_MINISTRAL3 = replace(
    _MISTRAL, name="mistral3", model_class="Ministral3ForCausalLM", ropes=("default", "linear", rope.TUNED_YARN)
)
_EXAONE = replace(
    LLAMA,
    model_class="ExaoneForCausalLM",
    rules=renamed(
        LLAMA.rules,
        input_layernorm="ln_1",
        post_attention_layernorm="ln_2",
        self_attn="attn.attention",
        o_proj="out_proj",
        gate_proj="c_fc_0",
        up_proj="c_fc_1",
        down_proj="c_proj",
    ),
    outer=rules.outer_weights("transformer.wte", "transformer.ln_f"),
    layers="transformer.h",
)
_SMOLLM3 = GgufArchitecture(
    "smollm3",
    "SmolLM3ForCausalLM",
    _PLAIN,
    keys.DENSE,
    fixed={
        **keys.NO_WINDOW,
        **keys.windows(1),
        "no_rope_layer_interval": 4,
        "no_rope_layers": lambda settings: [int(kind != FULL_ATTENTION) for kind in keys.full_every(4, settings)],
    },
)
_ARCEE = GgufArchitecture(
    "arcee",
    "ArceeForCausalLM",
    [*rules.USUAL_NORMS, *rules.PAIRED_ATTENTION, *plain_mlp()],
    keys.DENSE,
    ropes=_WITH_LLAMA3,
)
_ERNIE4_5 = GgufArchitecture(
    "ernie4_5", "Ernie4_5ForCausalLM", [*rules.USUAL_NORMS, *rules.ATTENTION, *mlp()], keys.DENSE
)
_SEED_OSS = GgufArchitecture(
    "seed_oss",
    "SeedOssForCausalLM",
    [*rules.POST_ATTENTION_NORMS, *rules.ATTENTION, *only(flagged("attention_bias"), biases(rules.QKV)), *mlp()],
    keys.DENSE,
    flags={"attention_bias": "attn_q.bias"},
)
HUNYUAN = GgufArchitecture(
    "hunyuan-dense",
    "HunYuanDenseV1ForCausalLM",
    [*rules.USUAL_NORMS, *rules.ATTENTION, *head_norms("query_layernorm", "key_layernorm"), *mlp()],
    keys.DENSE,
    ropes=("default", "linear", "yarn", rope.NTK_ALPHA),
)
_PHI3 = GgufArchitecture(
    "phi3",
    "Phi3ForCausalLM",
    [*rules.USUAL_NORMS, *rules.JOINED_QKV, *rules.JOINED_MLP, *rules.OUTPUT],
    (*keys.DENSE, Key(keys.WINDOW, "sliding_window", is_nullable=True)),
    # Older releases of llama.cpp need the key, and take zero for no window.
    derived={keys.WINDOW: lambda settings: settings.get("sliding_window") or 0},
    fixed=keys.SILU | keys.HEADS_FILL_WIDTH,
    inert=("original_max_position_embeddings",),  # It is read as a parameter of RoPE.
    unread=("context_length",),  # Other writers state more than the window, and so does the config that is read back.
    ropes=("default", "longrope"),
    rotates_part=True,
    ignores_window=True,
)

RECORDS = {
    "llama": LLAMA,
    "mixtral": _MIXTRAL,
    "mistral": _MISTRAL,
    "ministral3": _MINISTRAL3,
    "exaone": _EXAONE,
    "internlm3": replace(LLAMA, model_class="InternLM3ForCausalLM"),
    "iquestcoder": replace(LLAMA, model_class="IQuestCoderForCausalLM"),
    "smollm3": _SMOLLM3,
    "arcee": _ARCEE,
    "ernie4_5": _ERNIE4_5,
    "seed_oss": _SEED_OSS,
    "hunyuan_v1_dense": HUNYUAN,
    "phi3": _PHI3,
}
