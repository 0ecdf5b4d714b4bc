"""Converts rotary position embedding (RoPE) settings to a GGUF's keys and vectors, and back."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyckpt.architectures.settings import is_same
from lazyckpt.architectures.settings_rope import PARAMETERS, PARTIAL, SCALING, THETA, rope_of
from lazyckpt.architectures.settings_table import ALL_LAYERS, ConfigSchema
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.record import GgufArchitecture

Vectors: TypeAlias = Mapping[str, HostArray]

DIVISORS = "rope_freqs.weight"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
VECTOR_NAMES = (DIVISORS, *_FACTORS.values())
LATENT_YARN = "latent yarn"
"""YaRN whose `mscale_all_dim` scales all of the attention's scores."""
TUNED_YARN = "tuned yarn"
"""YaRN for which llama.cpp also reads the ends of the ramp."""
NTK_ALPHA = "dynamic with alpha"
"""Hunyuan's scaling, which only raises the base."""
ROTATED = "rope.dimension_count"
LOCAL_ROTATED = "rope.dimension_count_swa"
SECTIONS = "rope.dimension_sections"

_WIDEST_HEAD = 65536
_SLIDING = "sliding_attention"
_QUERY_GROWTH = "llama_4_scaling_beta"
_TEMPERATURE = "attention.temperature_scale"
_ORIGINAL = "original_max_position_embeddings"
_TYPE = "rope.scaling.type"
_FACTOR = "rope.scaling.factor"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_ATTENTION = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_USUAL_BANDS = (8192, 1.0, 4.0)


def parameters(settings: Settings, layer_type: str = "full_attention") -> Settings:
    """The RoPE parameters of one type of layer, which most models share among all layers."""
    own = settings[PARAMETERS] if "rope_type" in settings[PARAMETERS] else settings[PARAMETERS].get(layer_type, {})
    if layer_type in own:
        raise settings.unexpected(PARAMETERS, "one set of parameters for all layers")
    return Settings.of({"partial_rotary_factor": 1.0, **own}, "the config's rope parameters")


def refuse_ignored(stated: Mapping[str, Any], settings: Settings) -> None:
    """Refuses a top-level RoPE setting that transformers ignores, as this model sets RoPE per layer type."""
    used = parameters(settings)
    for key in (PARAMETERS, SCALING):
        given = dict(stated.get(key) or {})
        given.setdefault("rope_type", given.pop("type", None))
        for name, value in given.items():
            if value is not None and not isinstance(value, dict) and not is_same(value, used.get(name)):
                raise RefusedError(
                    f"This model has a RoPE for each type of layer, so transformers ignores {name} = {value!r:.40} "
                    f"in the config's {key}. State it for a type with with_config "
                    f"""(--set '{PARAMETERS}={{"full_attention": {{...}}}}')."""
                )


def local_theta(settings: Settings) -> float:
    """The RoPE base of the layers with a sliding window."""
    rope = parameters(settings, _SLIDING)
    if rope["rope_type"] != "default" or rope[PARTIAL] != parameters(settings)[PARTIAL]:
        raise RefusedError(f"llama.cpp has no rope_type or {PARTIAL} of their own for sliding-window layers.")
    return rope.number("rope_theta")


def local_width(settings: Settings) -> int:
    """How many elements of each head RoPE rotates in the layers with a sliding window."""
    width = int(settings.count("head_dim") * parameters(settings, _SLIDING).number(PARTIAL))
    if width % 2 or not 0 < width <= settings["head_dim"]:
        raise RefusedError(
            f"RoPE rotates pairs within a head, and {PARTIAL} of head_dim (by default hidden_size over "
            f"num_attention_heads) gives {width} elements."
        )
    return width


def unscaled_local_theta(settings: Settings) -> float:
    """The RoPE base of the layers with a sliding window, where those may rotate a share of their own."""
    rope = parameters(settings, _SLIDING)
    if rope.get("rope_type") != "default":
        raise rope.unexpected("rope_type", "'default' for the sliding-window layers, which llama.cpp has built in")
    return rope.number(THETA)


def rotated_width(settings: Settings, record: GgufArchitecture) -> int:
    """How many elements of each head RoPE rotates. Refuses a share that llama.cpp does not follow."""
    share = parameters(settings).number(PARTIAL)
    width = int(settings.count("head_dim") * share)
    if share != 1 and not record.rotates_part:
        raise RefusedError(f"llama.cpp runs {record.name} only with {PARTIAL} = 1.0, and this model has {share}.")
    if width % 2 or not 0 < width <= min(settings["head_dim"], _WIDEST_HEAD):
        raise RefusedError(
            f"RoPE rotates pairs within a head, and {PARTIAL} of head_dim (by default hidden_size over "
            f"num_attention_heads) gives {width} elements."
        )
    return width


def to_gguf(
    settings: Settings, schema: ConfigSchema, record: GgufArchitecture, plain_keys: Mapping[str, Any]
) -> tuple[dict[str, Any], Vectors]:
    """Converts a model's RoPE settings to GGUF metadata and frequency tensors, given its other GGUF keys."""
    width = Settings(plain_keys).count(ROTATED, most=_WIDEST_HEAD)
    rope = parameters(settings)
    kind = rope["rope_type"]
    if kind == "yarn":
        kind = next((variant for variant in (LATENT_YARN, TUNED_YARN) if variant in record.ropes), kind)
    if kind == "dynamic" and rope.get("alpha"):
        kind = NTK_ALPHA
    if kind not in record.ropes:
        raise RefusedError(f"llama.cpp has no rope_type {rope['rope_type']!r} for {record.model_class}.")
    keys: dict[str, Any] = {SECTIONS: sections(settings, record.sections)} if record.sections else {}
    keys["rope.freq_base"] = rope.number(THETA)
    if _QUERY_GROWTH in _unstated(schema) and rope.get(_QUERY_GROWTH):
        keys |= {_TEMPERATURE: rope.number(_QUERY_GROWTH), _ORIGINAL_KEY: rope.count(_ORIGINAL)}
        if LATENT_YARN in record.ropes:
            keys["attention.temperature_length"] = rope.count(_ORIGINAL)
    if kind == NTK_ALPHA:
        keys["rope.freq_base"] *= rope.number("alpha") ** (width / max(width - 2, 1))
    if kind == "llama3":
        return keys, {DIVISORS: llama3_divisors(rope, width)}
    if kind == "linear":
        keys |= {_TYPE: kind, _FACTOR: rope.number("factor")}
    if kind in ("yarn", LATENT_YARN, TUNED_YARN):
        keys |= _yarn_keys(rope, schema, record)
    if kind == "longrope":
        keys |= {_ORIGINAL_KEY: rope.count(_ORIGINAL), _ATTENTION: _long_attention(rope)}
        return keys, {name: _factors(rope, setting, width) for setting, name in _FACTORS.items()}
    return keys, {}


def llama3_divisors(rope: Settings, width: int) -> HostArray:
    """The divisor of each frequency under Llama 3's RoPE scaling, for `width` rotated elements."""
    bands = rope.count(_ORIGINAL), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _divisors(_turns(rope.number(THETA), width), rope.number("factor"), *bands)


def llama3_scaling(divisors: HostArray, theta: float, width: int) -> dict[str, Any]:
    """The Llama 3 `rope_scaling` that gives a GGUF's divisors for `width` rotated elements. Refuses if none does."""
    _refuse_misshapen(DIVISORS, divisors, width)
    return _bands(divisors, _turns(theta, width))


def _refuse_misshapen(name: str, vector: HostArray, width: int) -> None:
    if not vector.size or vector.shape != (width // 2,) or not (np.isfinite(vector) & (vector > 0)).all():
        raise RefusedError(f"{name}: expected {width // 2} positive numbers.")


def sections(settings: Settings, usual: Sequence[int]) -> list[int]:
    """M-RoPE's `mrope_section`, padded to GGUF's four entries: how many rotated pairs each position axis gets."""
    sizes = parameters(settings).get("mrope_section", settings.get("mrope_section", list(usual)))
    if not isinstance(sizes, list):
        raise parameters(settings).unexpected("mrope_section", "a list")
    return [Settings(mrope_section=size).count("mrope_section", least=0) for size in [*sizes, 0, 0, 0, 0][:4]]


def _yarn_scale(factor: float, multiplier: float = 1.0) -> float:
    return 0.1 * multiplier * math.log(factor) + 1 if factor > 1 else 1.0


def _unstated(schema: ConfigSchema) -> Mapping[str, Any]:
    """The RoPE parameters that transformers assumes when a config of this type has none."""
    return schema.rope[ALL_LAYERS].unstated if ALL_LAYERS in schema.rope else {}


def _states_ramp(record: GgufArchitecture) -> bool:
    """Whether this architecture's GGUF may have keys for YaRN's `beta_fast` and `beta_slow`."""
    return TUNED_YARN in record.ropes or record.deviation is unread_ramp


def unread_ramp(settings: Settings) -> tuple[str, str] | None:
    """The cause and remedy if a model has YaRN betas of its own, where llama.cpp does not read their GGUF keys."""
    full = parameters(settings)
    betas = {name: full[name] for name in _BETAS if full.get("rope_type") == "yarn" and full.get(name)}
    if not betas:
        return None
    stated = " and ".join(f"{name} = {value}" for name, value in betas.items())
    options = " ".join(f"--yarn-{name.replace('_', '-')} {value}" for name, value in betas.items())
    return (
        f"This model's {PARAMETERS} have {stated}. The GGUF states that, but llama.cpp takes 32 and 1 for beta_fast "
        "and beta_slow, which shifts some of RoPE's frequencies.",
        f"Run it with {options}.",
    )


def _yarn_keys(rope: Settings, schema: ConfigSchema, record: GgufArchitecture) -> dict[str, Any]:
    """The GGUF metadata for YaRN (arxiv.org/abs/2309.00071). Refuses betas or a `truncate` that llama.cpp lacks."""
    betas = {name: rope.number(name) for name, usual in _BETAS.items() if (rope.get(name) or usual) != usual}
    for name, value in _BETAS.items():
        if name in betas and not _states_ramp(record):
            raise rope.unexpected(name, f"{value:g}, which llama.cpp has built in")
    if not rope.get("truncate", True) and _unstated(schema).get("truncate", True):
        raise rope.unexpected("truncate", "true, which llama.cpp has built in")
    factor = rope.number("factor")
    keys: dict[str, Any] = {_TYPE: "yarn", _FACTOR: factor, _ORIGINAL_KEY: rope.count(_ORIGINAL)}
    keys |= {f"rope.scaling.yarn_{name}": value for name, value in betas.items()}
    attention = _yarn_scale(factor)
    if rope.get("attention_factor") is not None:
        attention = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        attention = _yarn_scale(factor, rope.number("mscale")) / _yarn_scale(factor, rope.number("mscale_all_dim"))
    if LATENT_YARN in record.ropes:
        if attention != 1:
            raise RefusedError(
                "For this model's rope_type, llama.cpp needs mscale and mscale_all_dim to be equal and not zero, "
                "and no attention_factor."
            )
        keys[_LOG_MULTIPLIER] = 0.1 * rope.number("mscale_all_dim")
    elif TUNED_YARN in record.ropes and rope.get("mscale") == 1 and "attention_factor" not in rope:
        keys[_LOG_MULTIPLIER] = rope.number("mscale_all_dim")
    elif not is_same(attention, _yarn_scale(factor)):
        keys[_ATTENTION] = attention / _yarn_scale(factor)
    return keys


def _long_attention(rope: Settings) -> float:
    if rope.get("attention_factor") is not None:
        return rope.number("attention_factor")
    factor = rope.number("factor")
    return math.sqrt(1 + math.log(factor) / math.log(rope.count(_ORIGINAL, least=2))) if factor > 1 else 1.0


def _factors(rope: Settings, name: str, width: int) -> HostArray:
    values = rope.get(name)
    if not isinstance(values, list) or len(values) != width // 2:
        raise rope.unexpected(name, f"a list of {width // 2} numbers")
    return np.array([Settings.of({name: value}, rope.label).number(name) for value in values], np.float32)


def _turns(theta: float, width: int) -> HostArray:
    """RoPE's frequencies, in full turns per token, for each rotated pair of an attention head's elements."""
    return np.asarray(theta ** -(np.arange(0, width, 2) / width) / (2 * math.pi))


def _divisors(turns: HostArray, factor: float, context: int, low: float, high: float) -> HostArray:
    """Computes Llama 3's RoPE frequency divisors: `factor` for low frequencies, 1 for high, and a ramp between."""
    kept = np.clip((turns * context - low) / max(high - low, 1e-30), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)


def from_gguf(keys: Settings, vectors: Vectors, schema: ConfigSchema, record: GgufArchitecture) -> dict[str, Any]:
    """The config's entries for a GGUF's RoPE. They are `rope_theta` and `rope_scaling`, where those can say it all."""
    head_size = keys.count("attention.key_length_mla" if "attention.key_length_mla" in keys else "attention.key_length")
    width = keys.count(ROTATED, most=_WIDEST_HEAD) if ROTATED in keys else head_size
    theta = keys.number("rope.freq_base") if "rope.freq_base" in keys else 10000.0
    vectors = {name: vectors[name] for name in VECTOR_NAMES if name in vectors}
    for name, vector in vectors.items():
        _refuse_misshapen(name, vector, width)
    kind = keys.get(_TYPE, "linear")
    scaling = None
    if DIVISORS in vectors:
        scaling = _bands(vectors[DIVISORS], _turns(theta, width))
    elif vectors.keys() == set(_FACTORS.values()):
        scaling = {setting: [float(str(value)) for value in vectors[name]] for setting, name in _FACTORS.items()}
        scaling |= {"rope_type": "longrope", _ORIGINAL: keys.count(_ORIGINAL_KEY)}
        scaling["attention_factor"] = keys.number(_ATTENTION) if _ATTENTION in keys else 1.0
    elif kind == "yarn":
        scaling = _yarn_scaling(keys, schema, record)
    elif kind == "linear" and keys.get(_FACTOR):
        scaling = {"rope_type": "linear", "factor": keys.number(_FACTOR)}
    elif _unstated(schema).get("rope_type", "default") != "default":
        scaling = {"rope_type": "default"}
    if _QUERY_GROWTH in _unstated(schema):
        growth = keys.number(_TEMPERATURE) if _TEMPERATURE in keys else 0.0
        original = keys.get(_ORIGINAL_KEY, keys.get("context_length"))
        scaling = {**(scaling or {}), _QUERY_GROWTH: growth, _ORIGINAL: original}

    share = {PARTIAL: _share(width, head_size)} if record.rotates_part else {}
    by_label = {label: {"rope_type": "default", THETA: theta, **share, **(scaling or {})} for label in schema.rope}
    if _SLIDING in by_label:
        local = keys.number("rope.freq_base_swa") if "rope.freq_base_swa" in keys else None
        usual = theta if record.shares_theta else 10000.0
        if LOCAL_ROTATED in keys:
            share = {PARTIAL: _share(keys.count(LOCAL_ROTATED), head_size)}
        by_label[_SLIDING] = {"rope_type": "default", THETA: local or usual, **share}
    config = _spelled(by_label, scaling, schema)
    if _ORIGINAL in schema.defaults:
        config[_ORIGINAL] = keys.get(_ORIGINAL_KEY, keys.get("context_length"))
    if record.sections and keys.get(SECTIONS) != [*record.sections, 0]:
        config["mrope_section"] = keys.get(SECTIONS)  # Text alone does not depend on it, but a projector does.
    return config


def _share(width: int, head_size: int) -> float:
    """The `partial_rotary_factor` from which transformers, which rounds down, gets `width` rotated elements."""
    share = width / head_size
    return share if int(head_size * share) == width else math.nextafter(share, 1)


def _spelled(by_label: Mapping[str, Any], scaling: dict[str, Any] | None, schema: ConfigSchema) -> dict[str, Any]:
    """Writes the RoPE parameters of each type of layer as config keys, in transformers 4's spelling if it has one."""
    newer = {PARAMETERS: by_label.get(ALL_LAYERS, by_label)}
    older: dict[str, Any] = {}
    for label, rope in by_label.items():
        older |= {key: rope[name] for name, key in schema.rope[label].older_keys.items() if name in rope}
    older[SCALING] = scaling
    return older if is_same(rope_of(older, schema.rope, None), rope_of(newer, schema.rope, None)) else newer


def _yarn_scaling(keys: Settings, schema: ConfigSchema, record: GgufArchitecture) -> dict[str, Any]:
    factor = keys.number(_FACTOR)
    original = keys.count(_ORIGINAL_KEY if _ORIGINAL_KEY in keys else "context_length")
    scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, **_BETAS}
    if not _unstated(schema).get("truncate", True):
        scaling["truncate"] = False
    if _states_ramp(record):
        scaling |= {name: keys.get(f"rope.scaling.yarn_{name}", usual) for name, usual in _BETAS.items()}
    if TUNED_YARN in record.ropes:
        if _LOG_MULTIPLIER in keys:
            scaling |= {"mscale": 1.0, "mscale_all_dim": keys.number(_LOG_MULTIPLIER)}
    elif _LOG_MULTIPLIER in keys:
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * keys.number(_LOG_MULTIPLIER), 7))
    if _ATTENTION in keys:
        scaling["attention_factor"] = keys.number(_ATTENTION) * _yarn_scale(factor)
    return scaling


def _bands(divisors: HostArray, turns: HostArray) -> dict[str, Any]:
    """Recovers a Llama 3 `rope_scaling` that reproduces a GGUF's RoPE frequency divisors. Refuses if none does."""
    factor = float(str(divisors.max()))
    for context, low, high in _candidate_bands(divisors.astype(np.float64), turns, factor):
        if 0 < low < high and np.allclose(_divisors(turns, factor, context, low, high), divisors, rtol=1e-5, atol=0):
            bands = {"low_freq_factor": low, "high_freq_factor": high, _ORIGINAL: context}
            return {"rope_type": "llama3", "factor": factor, **bands}
    raise RefusedError(
        f"{DIVISORS} scales positions in a way for which no factors and {_ORIGINAL} of a llama3 rope_type were found."
    )


def _candidate_bands(divisors: HostArray, turns: HostArray, factor: float) -> Iterator[tuple[int, float, float]]:
    """Guesses Llama 3's RoPE context length and low and high frequency factors from a GGUF's divisors."""
    yield _USUAL_BANDS
    if factor <= 1:
        return
    context = _USUAL_BANDS[0]
    kept = (factor / divisors - 1) / (factor - 1)
    first_slowed = int(np.argmax(divisors > 1))
    slowest = int(np.argmax(divisors))
    for fast, slow in itertools.product((first_slowed, first_slowed - 1), (slowest - 1, slowest)):
        if 0 <= fast < slow and kept[fast] > kept[slow]:
            span = context * (turns[fast] - turns[slow]) / (kept[fast] - kept[slow])
            low = context * turns[slow] - kept[slow] * span
            yield context, float(low), float(low + span)
