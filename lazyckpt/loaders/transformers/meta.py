"""Has transformers load a checkpoint's names and shapes on the meta device, to list what does not fit.

This is the only module that imports a loader, and only `Checkpoint.check` reaches it.
"""

import contextlib
import functools
import importlib.util
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.model import Component
from lazyckpt.model.configs import with_quantization_config
from lazyckpt.namings import expert_stacks

# These can name code or kernels to fetch.
_UNSAFE_KEY = re.compile(r"auto_map|custom_pipelines|fusion_config|.*_implementation\w*")
_COUNT_KEY = re.compile(r"(?:layers?|depths?|blocks)$")
_MOST_LAYERS = 2_000
_CACHE_SCALE = re.compile(r"\.[qkv]_(?:scale|zero_point)$")


@dataclass(frozen=True)
class Misfits:
    """The missing, unexpected and misshapen tensors, by the names that they have in transformers' model."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)
    """The shape that was found, and the one that the model has."""
    failure: str | None = None
    """Why the tensors could not be compared, though the config was accepted."""

    def by_label(self) -> dict[str, list[str]]:
        return {"missing": self.missing, "unexpected": self.unexpected, "misshapen": list(self.misshapen)}

    def problems(self) -> Iterator[Problem]:
        if self.failure:
            yield Problem(Outcome.UNKNOWN, f"transformers could not load these on the meta device ({self.failure}).")
        if self.misshapen:
            shapes = (f"{name} is {found}, not {expected}" for name, (found, expected) in self.misshapen.items())
            yield Problem(Outcome.FAILS, f"transformers refuses shapes that are not the config's: {some(shapes)}.")
        if self.missing:
            yield Problem(Outcome.WRONG, f"transformers finds no tensor for {some(self.missing)}, and makes one up.")
        if self.unexpected:
            yield Problem(Outcome.LOADS, f"transformers has no place for {some(self.unexpected)}, and ignores it.")


def note_on_missing_packages() -> Problem | None:
    """A note naming the packages to install for transformers to load on the meta device. None if all are there."""
    lacking = [name for name in ("torch", "transformers", "accelerate") if not importlib.util.find_spec(name)]
    cause = (
        "transformers itself was not asked, so this verdict rests on headers and tables. "
        f"To have it list the tensors that do not fit, run: pip install {' '.join(lacking)}"
    )
    return Problem(Outcome.LOADS, cause, is_remark=True) if lacking else None


def misfits_of(component: Component) -> Misfits | None:
    """Has transformers load a model on the meta device, to list its missing, unexpected and misshapen tensors."""
    try:
        tensors = _dense_tensors(component)
        settings = vetted(with_quantization_config(component.config or {}, {}))
    except RefusedError:
        return None
    with offline_and_quiet():
        return _load(settings, component.modules.model_class, tensors)


def _dense_tensors(component: Component) -> Mapping[str, Node]:
    if not component.quantization_config:
        return component.tensors
    dtype = component.own_dtype()
    tensors = {name: weight.node for name, weight in component.dense.items() if not _CACHE_SCALE.search(name)}
    tensors |= {name: weight.decode(dtype) for name, weight in component.quantized.items()}
    layout = component.architecture.experts
    if layout and component.quantization_config.get("quant_method") in (layout.methods or ()):
        return expert_stacks.fused(tensors, layout)
    return tensors


def vetted(section: Mapping[str, Any]) -> dict[str, Any]:
    """Strips a config of keys that would fetch code, such as `auto_map`. Refuses one with over 2,000 layers."""
    kept = {}
    for key, value in section.items():
        if _COUNT_KEY.search(key) and isinstance(value, int) and value > _MOST_LAYERS:
            raise RefusedError(f"{key} is {value}.")
        if not _UNSAFE_KEY.fullmatch(key):
            kept[key] = _vetted_value(value)
    return kept


def _vetted_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_vetted_value, value))
    if not isinstance(value, dict):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # As transformers writes what JSON cannot hold.
        return float(value["__float__"])
    return vetted(value)


@contextlib.contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Keeps transformers off the Hub, where it would seek a backbone's config, and silences its output."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    disabled_level = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        progress: Any = importlib.import_module("transformers.utils.logging")
        hook = progress.set_tqdm_hook(lambda factory, args, options: factory(*args, **options | {"disable": True}))
        constants.HF_HUB_OFFLINE = True
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline
            logging.disable(disabled_level)
            progress.set_tqdm_hook(hook)


def _own_from_pretrained(model_class: Any) -> Any:
    """transformers' own `from_pretrained`, even if ModelOpt has replaced it by one that needs a path."""
    original = getattr(model_class, "_modelopt_cache", {}).get("from_pretrained")
    if original is None:
        return model_class.from_pretrained
    return functools.partial(original.__func__, model_class)


def _load(settings: dict[str, Any], class_name: str, tensors: Mapping[str, Node]) -> Misfits | None:
    torch: Any = importlib.import_module("torch")
    transformers: Any = importlib.import_module("transformers")
    try:
        model_class = getattr(transformers, class_name)
        if not issubclass(model_class, transformers.PreTrainedModel):
            return None
        config = model_class.config_class.from_dict(settings)
    except Exception:  # The class is not transformers' own, or needs a package that is not installed.
        return None
    state = {
        name: torch.empty(node.shape, dtype=torch.float32 if node.dtype in DENSE_FLOATS else torch.int64, device="meta")
        for name, node in tensors.items()
    }
    try:
        _, found = _own_from_pretrained(model_class)(
            None,
            config=config,
            state_dict=state,
            device_map="meta",
            dtype=torch.float32,
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # A model's own code may raise anything.
        return Misfits(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    misshapen = {name: (list(shape), list(expected)) for name, shape, expected in sorted(found["mismatched_keys"])}
    return Misfits(sorted(found["missing_keys"]), sorted(found["unexpected_keys"]), misshapen)
