"""How a GGUF holds the multi-token prediction (MTP, NextN) layers with which llama.cpp drafts tokens.

Each is one more block after the model's last layer: a decoder layer, with two norms and a projection before it that
join a hidden state to the next token's embedding, and a norm after it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lazyckpt.architectures.configs import Config, sections, with_stated_setting
from lazyckpt.architectures.settings_rules import FULL_ATTENTION
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import keys
from lazyckpt.namings.gguf.record import TENSOR_NAMES, GgufArchitecture
from lazyckpt.namings.gguf.rules import norms, weights
from lazyckpt.namings.naming import LAYER, WeightRule

COUNT_KEY = "nextn_predict_layers"
"""The GGUF key that says how many of the last blocks are multi-token layers."""

_INDEX = "{index}"
_APPENDED = f"model.layers.{LAYER}."


def _own_weights(
    prefix: str = _APPENDED,
    *,
    joining: Sequence[str] = ("enorm", "hnorm", "eh_proj"),
    last_norm: str = "shared_head.norm",
    stored_last_norm: str = "nextn.shared_head_norm",
    plus_one: bool = False,
) -> list[WeightRule]:
    """Maps the norms of the embedding and of the hidden state, their projection, and the last norm to GGUF names."""
    embedding_norm, hidden_norm, projection = joining
    modules = {"nextn.enorm": embedding_norm, "nextn.hnorm": hidden_norm, stored_last_norm: last_norm}
    found = [
        *norms(plus_one=plus_one, shape="hidden", **modules),
        *weights(WeightRule(projection, "nextn.eh_proj", "hidden 2*hidden")),
    ]
    return [rule.under(prefix, "") for rule in found]


def _tables(head: str = "shared_head.head") -> list[WeightRule]:
    """Maps a multi-token layer's own embedding and output head to GGUF names."""
    return weights(
        WeightRule(f"{_APPENDED}embed_tokens", "nextn.embed_tokens", "vocab_size hidden"),
        WeightRule(_APPENDED + head, "nextn.shared_head_head", "vocab_size hidden"),
    )


@dataclass(frozen=True)
class MultiTokenLayout:
    """Where one model type keeps its multi-token layers, and what kind of decoder layer they have.

    In names, `{layer}` is the layer's number after the main layers, and `{index}` its number from zero.
    """

    own: Sequence[WeightRule] = field(default_factory=lambda: [*_own_weights(), *_tables()])
    """The weights that a main layer lacks."""
    decoder: str = _APPENDED
    """How the names of the decoder layer's weights start."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of a part of a weight's name."""
    optional: tuple[str, ...] = ("nextn.embed_tokens", "nextn.shared_head_head")
    """How the GGUF names start of the weights that a layer may lack."""
    kinds: Mapping[str, Any] = field(default_factory=dict)
    """The entry of these layers in each list that the config has by layer."""
    padded: Sequence[str] = ()
    """The lists to which a published config adds the entries of these layers. Those take the place of `kinds`."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Settings under which the main layers' rules give these layers' weights."""
    listed_keys: Sequence[str] = ()
    """The GGUF keys that have an entry for each block."""
    count_setting: str = "num_nextn_predict_layers"
    most: int = 1
    """How many of them llama.cpp can draft with."""
    applies: Callable[[Settings], bool] = lambda settings: True
    """Whether llama.cpp can draft for a model of these settings."""

    def rules(self, record: GgufArchitecture, index: int) -> list[WeightRule]:
        """The name mappings of one multi-token layer, before their conditions are judged."""
        decoder = (rule.under(self.decoder, "") for rule in record.rules)
        numbered = (rule._replace(name=rule.name.replace(_INDEX, str(index))) for rule in (*decoder, *self.own))
        return [rule.under("", f"blk.{LAYER}.") for rule in numbered]

    def prefixes(self, layer_count: int, index: int) -> tuple[str, ...]:
        """How the transformers names of one multi-token layer's weights start."""
        starts = (self.decoder, *(rule.name for rule in self.own))
        return tuple(start.format(layer=layer_count + index, index=index) for start in starts)

    def may_be_in(self, names: Iterable[str], layer_count: int) -> bool:
        """Whether some name looks like one of the first multi-token layer. It is quick for a model of many experts."""
        marker = f".{layer_count}." if self.decoder == _APPENDED else self.decoder.partition("layers")[0]
        return any(marker in name and "experts" + marker not in name for name in names)

    def count_in(self, names: Iterable[str], layer_count: int) -> int:
        """How many multi-token layers these weights belong to, up to `most`. A layer counts even if it is partial."""
        starts = [self.prefixes(layer_count, index) for index in range(self.most)]
        return max((count for name in names for count, own in enumerate(starts, 1) if name.startswith(own)), default=0)

    def extended(self, settings: Settings, config: Config, count: int) -> Settings:
        """The settings of a model whose last `count` layers are like the multi-token layers."""
        layers = settings["num_hidden_layers"]
        found = Settings({**settings, "num_hidden_layers": layers + count, **self.overrides})
        for name, kind in self.kinds.items():
            if isinstance(settings.get(name), list):
                stated = sections(config)[-1].get(name) if name in self.padded else None
                own = stated[layers:] if isinstance(stated, list) else []
                found[name] = [*keys.listed(settings, name), *[*own, *[kind] * count][:count]]
        return found

    def keys_of(self, record: GgufArchitecture, extended: Settings, count: int) -> dict[str, Any]:
        """The GGUF keys that are added, or that differ from those of the main model alone."""
        lists = {name: record.derived[name](extended) for name in self.listed_keys}
        blocks = {"block_count": extended.count("num_hidden_layers", most=keys.MOST_LAYERS), COUNT_KEY: count}
        return blocks | {name: value for name, value in lists.items() if value is not None}

    def config_with(
        self, count: int, config: Config, record: GgufArchitecture, stated: Config, tensors: Iterable[str]
    ) -> Config:
        """Adds `count` multi-token layers to the config of a GGUF's main model, from the file's keys and tensors."""
        blocks = {"block_count": sections(config)[-1]["num_hidden_layers"] + count, TENSOR_NAMES: tensors}
        whole = Settings.of({**stated, **blocks}, "the GGUF's keys")
        for name in self.padded:
            config = with_stated_setting(config, name, record.recovered[name](whole))
        return with_stated_setting(config, self.count_setting, count)


_USUAL = MultiTokenLayout()
_LATENT = replace(_USUAL, applies=lambda settings: bool(settings.get("q_lora_rank")))
_QWEN = MultiTokenLayout(
    _own_weights(
        "mtp.", joining=("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"), last_norm="norm", plus_one=True
    ),
    f"mtp.layers.{_INDEX}.",
    aliases={"model.mtp.": "mtp."},
    overrides={"layer_types": None, "full_attention_interval": 1},
    count_setting="mtp_num_hidden_layers",
)
_CLAMP_KEYS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
_LING_CLAMPS = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
_STEP_CLAMPS = ("swiglu_limits", "swiglu_limits_shared")
_MOST_CHAINED = 16

LAYOUTS = {
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
    "glm4_moe": _USUAL,
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "deepseek_v32": _LATENT,
    "glm_moe_dsa": replace(_LATENT, kinds={"indexer_types": "full"}, optional=(*_USUAL.optional, "indexer.")),
    "hy_v3": MultiTokenLayout(
        [*_own_weights(last_norm="final_layernorm"), *_tables()],
        kinds={"mlp_layer_types": "sparse"},
        most=_MOST_CHAINED,
    ),
    "bailing_hybrid": MultiTokenLayout(
        _own_weights(last_norm="final_layernorm", stored_last_norm="layer_output_norm"),
        kinds={"layer_types": FULL_ATTENTION, **dict.fromkeys(_LING_CLAMPS, 0.0)},
        listed_keys=(keys.KEY_HEADS.gguf, *_CLAMP_KEYS),
    ),
    "step3p5": MultiTokenLayout(
        [
            *_own_weights(last_norm="transformer.shared_head.norm", plus_one=True),
            *_tables("transformer.shared_head.output"),
        ],
        kinds={"layer_types": FULL_ATTENTION, "mlp_layer_types": "dense", **dict.fromkeys(_STEP_CLAMPS, 0.0)},
        padded=("layer_types", "mlp_layer_types", "rope_theta", "partial_rotary_factors", *_STEP_CLAMPS),
        listed_keys=("attention.head_count", keys.PATTERN, *_CLAMP_KEYS),
        most=_MOST_CHAINED,
    ),
}
"""By the type of the language model. A GGUF of another type leaves its multi-token layers out."""
