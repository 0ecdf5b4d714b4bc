"""Judges whether an engine follows every setting of a config, or lazyckpt refuses that setting by its name.

A tiny model's settings are changed in turn, and left out in turn. Each such model runs in transformers, and through
lazyckpt in the engine. The keys come from transformers' own classes, and not from lazyckpt's tables.
"""

import dataclasses
import enum
import functools
import inspect
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from lazyckpt import RefusedError

VOCABULARY = 400
IDS = [(7 * position * position + 11) % VOCABULARY for position in range(40)]
SHORT_WINDOW = 6
_MOST_PARAMETERS = 4_000_000
_ROPE = "rope_parameters"
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
# They concern training or generation.
_UNTRIED = re.compile(
    r".*(dropout|pdrop|_loss|jitter|initializer|init_std|_token_(id|index)$|router_logits).*|use_cache|_.*|.*_config"
)
_ORIGINAL = {"original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_ORIGINAL}
_SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "llama3", "factor": 6.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    _YARN,
    _YARN | {"attention_factor": 1.6},
    _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    _YARN | {"mscale": 1.0, "mscale_all_dim": 0.4},
    _YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "original_max_position_embeddings": 128},
]


class Outcome(enum.Enum):
    FOLLOWED = "followed"
    REFUSED = "refused"
    NO_EFFECT = "no effect"
    NEEDLESSLY_REFUSED = "refused, though it has no effect on this model"
    INVALID = "transformers cannot run it, or it is too large"
    SILENT = "SILENT DIFFERENCE"
    BROKEN = "THE ENGINE FAILS"
    UNNAMED = "REFUSED WITHOUT ITS NAME"


FAULTS = (Outcome.SILENT, Outcome.BROKEN, Outcome.UNNAMED)


class Case(NamedTuple):
    key: str
    label: str
    section: dict
    """The settings from which the model is built."""
    is_verbatim: bool = False
    """Whether config.json has just these keys. Otherwise it is as transformers saves it."""


class Finding(NamedTuple):
    key: str
    label: str
    outcome: Outcome
    detail: str = ""

    def __str__(self):
        return f"{self.label}: {self.outcome.value} {self.detail}"


def config_from(settings):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))


def auto_class_of(config):
    """The class that users load: with the towers, if the config has any."""
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # An encoder, which is run for its hidden states.
        return transformers.AutoModel
    is_plain = "vision_config" not in config.sub_configs and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_plain else transformers.AutoModelForImageTextToText


def random_model(config):
    """Norms start as ones and biases as zeros, which would hide a wrong place or order, so all are drawn anew."""
    torch.manual_seed(0)
    model = auto_class_of(config).from_config(config, attn_implementation="eager", dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("tid2eid"):  # Each token's experts.
                order = torch.rand(len(tensor), config.n_routed_experts, generator=generator).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
            if not tensor.is_floating_point():
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim < 2 or "norm" in name or name.endswith(("bias", "A_log")):
                tensor += noise * 0.3
            else:
                tensor.copy_(noise * 0.12)
    return model.eval()


def logits_of(model):
    with torch.no_grad():
        output = model(input_ids=torch.tensor([IDS]), use_cache=False)
    return output.get("logits", output[0])[0].numpy()


def difference(found, expected):
    """The relative error of a typical late position. One token whose router was near a tie does not count."""
    expected = expected[: len(found)]
    if found.shape != expected.shape:
        return np.inf
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.nan_to_num(np.quantile(errors, 0.75), nan=np.inf))


@functools.cache
def _model_source(model_type):
    folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[model_type])).parent
    return "".join(path.read_text() for path in sorted([*folder.glob("modeling_*"), *folder.glob("configuration_*")]))


def _keys_of(config):
    """The config class's own fields, and the keys that the model's code reads if they are there."""
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    own = [field.name for field in dataclasses.fields(config) if field.name not in common]
    optional = re.findall(r'getattr\((?:self\.)?config, "(\w+)"', _model_source(config.model_type))
    return [key for key in dict.fromkeys([*own, *([] if config.sub_configs else optional)]) if not _UNTRIED.match(key)]


def _other_values(key, value, source):
    if isinstance(value, bool):
        return [not value]
    if re.search(r"(^|_)act(ivation)?(_fn|_function)?$", key):
        return ["silu", "gelu_pytorch_tanh", "relu"]
    if isinstance(value, int):
        if key in ("vocab_size", "hidden_size", "max_position_embeddings"):
            return [value * 2]
        return [value * 2 if value < 100 else SHORT_WINDOW, value // 2, value + 1, 0, None]
    if isinstance(value, float):
        return [0.03 if abs(value) < 1e-3 else value * 3 if value < 2 else 0.5, None]
    if isinstance(value, list) and value and key.endswith("limit"):
        return [[0.0, 0.05]]
    if isinstance(value, list) and value:
        doubled = [[item * 2 for item in value]] if all(type(item) in (int, float) for item in value) else []
        return [
            value[1:] + value[:1],
            *([item] * len(value) for item in map(json.loads, dict.fromkeys(map(json.dumps, value)))),
            *doubled,
        ]
    # The words with which the code compares it.
    words = [word for line in re.findall(rf"{key} (?:==|!=|in) (.*)", source) for word in re.findall(r'"(\w+)"', line)]
    return [*dict.fromkeys(words), *([SHORT_WINDOW, 0.5, True, [1]] if value in (None, []) else [None])]


def _rope_changes(rope):
    """Other values for the RoPE parameters of all layers, or of one type of layer."""
    if rope and all(isinstance(part, dict | None) for part in rope.values()):
        for kind, part in rope.items():
            yield from ((key, f"{kind}: {text}", rope | {kind: new}) for key, text, new in _rope_changes(part or {}))
        return
    kept = {key: value for key, value in rope.items() if re.search("theta|partial|mrope|llama_4", key)}
    for scaling in _SCALINGS:
        yield "rope_type", json.dumps(scaling), kept | scaling
    for key, value in ({"partial_rotary_factor": 1.0} | rope).items():
        if key == "partial_rotary_factor":
            others = [0.5, 1.0]
        else:
            others = [value / 2] if type(value) is float else _other_values(key, value, "")[:1]
        yield from ((key, f"{key} = {other}", rope | {key: other}) for other in others if other not in (value, None))


def _with_depth(section, key, depth):
    """Lists with an entry for each layer are continued."""
    lists = {name: value for name, value in section.items() if isinstance(value, list) and len(value) == section[key]}
    by_layer = {name: value for name, value in lists.items() if "layer" in name}
    return section | {key: depth} | {name: (value * depth)[:depth] for name, value in by_layer.items()}


def cases_of(section, layer_counts=()):
    """The cases of a language model's settings, or of the top of a multimodal config."""
    config = config_from(section)
    saved = json.loads(config.to_json_string(use_diff=False))
    source = _model_source(config.model_type)
    for key in _keys_of(config):
        value = saved.get(key)
        if key == _ROPE:
            yield from (Case(name, text, section | {key: new}) for name, text, new in _rope_changes(value or {}))
        elif key in _DEPTHS:
            for depth in dict.fromkeys([1, value + 1, *layer_counts]):
                yield Case(key, f"{key} = {depth}", _with_depth(section | {key: value}, key, depth))
        elif not isinstance(value, dict):
            others = {json.dumps(other): other for other in _other_values(key, value, source)}
            others.pop(json.dumps(value), None)
            yield from (Case(key, f"{key} = {text:.60}", section | {key: other}) for text, other in others.items())
        if key in saved:
            rest = {name: value for name, value in saved.items() if name != key}
            yield Case(key, f"without {key}", rest, is_verbatim=True)


def _is_small(config):
    with torch.device("meta"):
        return auto_class_of(config).from_config(config).num_parameters() < _MOST_PARAMETERS


def _is_named(case, message, config):
    """Whether a refusal names the changed setting, under any of its spellings."""
    aliases = getattr(config.get_text_config(), "attribute_map", {})
    names = {case.key, *(name for pair in aliases.items() if case.key in pair for name in pair)}
    if case.key in (_ROPE, "rope_type"):
        names |= {"rope_", *re.findall(r"[a-z_]{6,}", case.label)}
    return any(name in message for name in names)


def _loads_whole(folder, config):
    """transformers saves some models under names that it does not read back."""
    try:
        return not auto_class_of(config).from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]
    except RuntimeError:
        return False


def write_case(folder, model, stated=None):
    model.save_pretrained(folder)
    if stated:
        (folder / "config.json").write_text(json.dumps(stated | {"architectures": [type(model).__name__]}))


def judge(settings, run, tolerance, layer_counts=(), choose=list):
    """Yields a `Finding` for the model of these `settings`, and one for each case that `choose` keeps.

    `run(folder)` converts a saved model, and returns the engine's logits for `IDS`, or for as many as fit the context
    that the output states. It raises `RefusedError` if lazyckpt refuses, and `AssertionError` if the engine fails.
    """
    cases = list(cases_of(settings, layer_counts))
    if "text_config" in settings:
        inner = cases_of(settings["text_config"], layer_counts)
        cases += (case._replace(section=settings | {"text_config": case.section}) for case in inner)
    usual = logits_of(random_model(config_from(settings)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in [Case("", "as it is", settings), *choose(cases)]:
            yield Finding(case.key, case.label, *_outcome(case, run, usual, tolerance))


def _outcome(case, run, usual, tolerance):
    try:
        config = config_from(case.section)
        if case.is_verbatim and not _is_small(config):
            return (Outcome.INVALID,)
        model = random_model(config)
        expected = logits_of(model)
    except Exception as error:
        return Outcome.INVALID, repr(error)[:200]
    if not np.isfinite(expected).all():
        return (Outcome.INVALID,)
    has_effect = not case.key or difference(expected, usual) > 1e-6
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        try:
            write_case(folder, model, case.section if case.is_verbatim else None)
        except RuntimeError as failure:  # transformers runs some models that it cannot save.
            return Outcome.INVALID, repr(failure)[:200]
        try:
            error = difference(run(folder), expected)
        except RefusedError as refusal:
            if not has_effect:
                return Outcome.NEEDLESSLY_REFUSED, str(refusal)
            if case.key and _is_named(case, str(refusal), config):
                return Outcome.REFUSED, str(refusal)
            return Outcome.UNNAMED if _loads_whole(folder, config) else Outcome.INVALID, str(refusal)
        except AssertionError as failure:
            return Outcome.BROKEN, str(failure)
    # Rounding errors grow from layer to layer.
    if not error < tolerance * max(1, config.get_text_config().num_hidden_layers / 4):
        return Outcome.SILENT, f"{error:.2g}"
    return Outcome.FOLLOWED if has_effect else Outcome.NO_EFFECT, f"{error:.2g}"
