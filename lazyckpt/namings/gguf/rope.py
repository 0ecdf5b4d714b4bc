"""Rotary position settings, as GGUF's keys and vectors, and back."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.record import GgufArchitecture, is_alike

Vectors: TypeAlias = Mapping[str, HostArray]

DIVISORS = "rope_freqs.weight"
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
VECTOR_NAMES = (DIVISORS, *_FACTORS.values())
LATENT_YARN = "latent yarn"
"""YaRN whose `mscale_all_dim` scales all of the attention's scores."""

_ORIGINAL = "original_max_position_embeddings"
_TYPE = "rope.scaling.type"
_FACTOR = "rope.scaling.factor"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
_ATTENTION = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_USUAL_BANDS = (8192, 1.0, 4.0)


def rope_of(settings: Settings) -> Settings:
    """The parameters of the layers with full attention, however the config spells them."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if isinstance(given, dict) and "full_attention" in given:
        given = given["full_attention"] or {}
    if not isinstance(given, dict):
        raise settings.unexpected("rope_scaling" if settings.get("rope_scaling") else "rope_parameters", "an object")
    rope = Settings.of(given, "the config's rope parameters")
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", settings.get("rope_theta"))
    rope.setdefault("partial_rotary_factor", settings.get("partial_rotary_factor") or 1.0)
    rope[_ORIGINAL] = settings.get(_ORIGINAL) or rope.get(_ORIGINAL) or settings.get("max_position_embeddings")
    if "long_factor" in rope and rope["rope_type"] in ("su", "yarn"):  # Its earlier names.
        rope["rope_type"] = "longrope"
    return rope


def local_theta(settings: Settings) -> float:
    """The base of the layers with a sliding window."""
    parameters = settings.get("rope_parameters")
    local = parameters.get("sliding_attention") if isinstance(parameters, dict) else None
    rope = Settings.of(local if isinstance(local, dict) else {}, "the config's rope parameters")
    if rope.get("rope_type", "default") != "default":
        raise RefusedError("llama.cpp cannot scale the positions of this model's sliding-window layers.")
    rope.setdefault("rope_theta", settings.get("rope_local_base_freq"))
    return rope.number("rope_theta")


def rotated_width(settings: Settings) -> int:
    return int(settings.count("head_dim") * rope_of(settings).number("partial_rotary_factor"))


def to_gguf(settings: Settings, record: GgufArchitecture, width: int) -> tuple[dict[str, Any], Vectors]:
    rope = rope_of(settings)
    kind = rope["rope_type"]
    if kind == "yarn" and LATENT_YARN in record.ropes:
        kind = LATENT_YARN
    if kind not in record.ropes:
        raise RefusedError(f"llama.cpp has no rope_type {rope['rope_type']!r} for {record.model_class}.")
    keys: dict[str, Any] = {"rope.freq_base": rope.number("rope_theta")}
    if kind == "llama3":
        bands = rope.count(_ORIGINAL), rope.number("low_freq_factor"), rope.number("high_freq_factor")
        return keys, {DIVISORS: _divisors(_turns(rope["rope_theta"], width), rope.number("factor"), *bands)}
    if kind == "linear":
        keys |= {_TYPE: kind, _FACTOR: rope.number("factor")}
    if kind in ("yarn", LATENT_YARN):
        keys |= _yarn_keys(rope, settings, record)
    if kind == "longrope":
        keys |= {_ORIGINAL_KEY: rope.count(_ORIGINAL), _ATTENTION: _long_attention(rope, settings)}
        return keys, {name: _factors(rope, setting, width) for setting, name in _FACTORS.items()}
    return keys, {}


def _stretch(rope: Settings, settings: Settings) -> float:
    if rope.get("factor") is None:
        return settings.count("max_position_embeddings") / rope.count(_ORIGINAL)
    return rope.number("factor")


def _yarn_scale(factor: float, multiplier: float = 1.0) -> float:
    return 0.1 * multiplier * math.log(factor) + 1 if factor > 1 else 1.0


def _truncates(record: GgufArchitecture) -> bool:
    return bool(record.defaults.get("rope_parameters", {}).get("truncate", True))


def _yarn_keys(rope: Settings, settings: Settings, record: GgufArchitecture) -> dict[str, Any]:
    """See https://arxiv.org/abs/2309.00071. llama.cpp has the ramp's ends built in, and rounds them outwards."""
    for name, value in _BETAS.items():
        if (rope.get(name) or value) != value:
            raise rope.unexpected(name, f"{value:g}, which llama.cpp has built in")
    if not rope.get("truncate", True) and _truncates(record):
        raise rope.unexpected("truncate", "true, which llama.cpp has built in")
    factor = _stretch(rope, settings)
    keys: dict[str, Any] = {_TYPE: "yarn", _FACTOR: factor, _ORIGINAL_KEY: rope.count(_ORIGINAL)}
    attention = _yarn_scale(factor)
    if rope.get("attention_factor") is not None:
        attention = rope.number("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        attention = _yarn_scale(factor, rope.number("mscale")) / _yarn_scale(factor, rope.number("mscale_all_dim"))
    if LATENT_YARN in record.ropes:
        if attention != 1:
            raise RefusedError("llama.cpp needs this model's mscale and mscale_all_dim to be equal, and not zero.")
        keys[_LOG_MULTIPLIER] = 0.1 * rope.number("mscale_all_dim")
    elif not is_alike(attention, _yarn_scale(factor)):
        keys[_ATTENTION] = attention / _yarn_scale(factor)
    return keys


def _long_attention(rope: Settings, settings: Settings) -> float:
    if rope.get("attention_factor") is not None:
        return rope.number("attention_factor")
    factor = _stretch(rope, settings)
    return math.sqrt(1 + math.log(factor) / math.log(rope.count(_ORIGINAL, least=2))) if factor > 1 else 1.0


def _factors(rope: Settings, name: str, width: int) -> HostArray:
    values = rope.get(name)
    if not isinstance(values, list) or len(values) != width // 2:
        raise rope.unexpected(name, f"a list of {width // 2} numbers")
    return np.array([Settings.of({name: value}, rope.label).number(name) for value in values], np.float32)


def _turns(theta: float, width: int) -> HostArray:
    """The turns that each pair of a head's elements makes from one token to the next."""
    return np.asarray(theta ** -(np.arange(0, width, 2) / width) / (2 * math.pi))


def _divisors(turns: HostArray, factor: float, context: int, low: float, high: float) -> HostArray:
    """Llama 3's: pairs with under `low` turns in the context slow by `factor`, and those over `high` not at all."""
    kept = np.clip((turns * context - low) / max(high - low, 1e-30), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)


def from_gguf(keys: Settings, vectors: Vectors, record: GgufArchitecture, width: int) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`, which every release of transformers reads."""
    theta = keys.number("rope.freq_base") if "rope.freq_base" in keys else 10000.0
    for name, vector in vectors.items():
        if vector.shape != (width // 2,) or not (np.isfinite(vector) & (vector > 0)).all():
            raise RefusedError(f"{name}: expected {width // 2} positive numbers.")
    kind = keys.get(_TYPE, "linear")
    scaling = None
    if DIVISORS in vectors:
        scaling = _bands(vectors[DIVISORS], _turns(theta, width))
    elif vectors.keys() == set(_FACTORS.values()):
        scaling = {setting: [float(str(value)) for value in vectors[name]] for setting, name in _FACTORS.items()}
        scaling |= {"rope_type": "longrope", _ORIGINAL: keys.count(_ORIGINAL_KEY)}
        scaling["attention_factor"] = keys.number(_ATTENTION) if _ATTENTION in keys else 1.0
    elif kind == "yarn":
        scaling = _yarn_scaling(keys, record)
    elif kind == "linear" and keys.get(_FACTOR):
        scaling = {"rope_type": "linear", "factor": keys.number(_FACTOR)}
    elif "rope_parameters" in record.defaults:
        scaling = {"rope_type": "default"}
    config = {"rope_theta": theta, "rope_scaling": scaling}
    if _ORIGINAL in record.defaults:
        config[_ORIGINAL] = keys.get(_ORIGINAL_KEY, keys.get("context_length"))
    return config


def _yarn_scaling(keys: Settings, record: GgufArchitecture) -> dict[str, Any]:
    factor = keys.number(_FACTOR)
    original = keys.count(_ORIGINAL_KEY if _ORIGINAL_KEY in keys else "context_length")
    scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, **_BETAS}
    if not _truncates(record):
        scaling["truncate"] = False
    if _LOG_MULTIPLIER in keys:
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * keys.number(_LOG_MULTIPLIER), 7))
    if _ATTENTION in keys:
        scaling["attention_factor"] = keys.number(_ATTENTION) * _yarn_scale(factor)
    return scaling


def _bands(divisors: HostArray, turns: HostArray) -> dict[str, Any]:
    """Settings that give these divisors. The file does not say which of several equivalent ones the model had."""
    factor = float(str(divisors.max()))
    for context, low, high in _candidate_bands(divisors.astype(np.float64), turns, factor):
        if 0 < low < high and np.allclose(_divisors(turns, factor, context, low, high), divisors, rtol=1e-5, atol=0):
            bands = {"low_freq_factor": low, "high_freq_factor": high, _ORIGINAL: context}
            return {"rope_type": "llama3", "factor": factor, **bands}
    raise RefusedError(f"{DIVISORS} scales positions in a way that no transformers config describes.")


def _candidate_bands(divisors: HostArray, turns: HostArray, factor: float) -> Iterator[tuple[int, float, float]]:
    """The share that is kept is linear in the turns. So the ramp passes through two points at or next to its ends."""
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
