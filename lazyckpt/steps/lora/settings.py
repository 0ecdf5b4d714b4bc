"""Finds what an adapter says of itself, wherever its layout keeps that, and so the scale of each update."""

import re
from numbers import Real
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import BOOL, COMPLEX64, FLOAT4_PAIR
from lazyckpt.graph.peek import peek
from lazyckpt.model import Model
from lazyckpt.steps.lora.adapter import Adapter, AdapterTensor, Factors
from lazyckpt.steps.lora.peft_config import EXPERT_ORDERS, GROUPED_BY_EXPERT, RANK_MAJOR, PeftConfig, is_number
from lazyckpt.storage.jsonfile import parse_object, read_object
from lazyckpt.storage.remote.downloads import download_pool
from lazyckpt.storage.source import ByteSource

PEFT_FILE = "adapter_config.json"
HEADER_ENTRY = "lora_adapter_metadata"  # Where diffusers keeps a PEFT config for each component.
_MLX_SECTION = "lora_parameters"  # mlx-lm's own config has the same file name as PEFT's.
_MISTRAL_FILE = "params.json"
_MISTRAL_KEY = re.compile(r"(?:layers\.\d+\.(?:attention|feed_forward)\.|output\.lora_)")
_MISTRAL_SCALE = 2.0


class AdapterSettings:
    """An adapter's configs and scales. A given `scaling` replaces every scale, and `strength` multiplies it."""

    def __init__(
        self, source: Model, adapter: Adapter, scaling: object, strength: object, expert_order: object
    ) -> None:
        self.files: dict[str, ByteSource] = {}
        """The files beside the adapter that were read."""
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.scaling = None if scaling is None else _checked_number("scaling", scaling)
        self.strength = _checked_number("strength", strength)
        if expert_order is not None and expert_order not in EXPERT_ORDERS:
            raise RefusedError(f"expert_order: expected {' or '.join(EXPERT_ORDERS)}, found {expert_order!r}.")
        self.given_expert_order = None if expert_order is None else str(expert_order)
        self._uniform = self.scaling
        """The scale of every update, if they all have the same."""
        self._source = source
        self.trained_on = ""
        """The name or path of the base, if the adapter records it."""
        self._configs = self._read_configs(adapter)
        warnings = (text for config in self._configs.values() for text in config.warnings)
        self.warnings += dict.fromkeys(warnings)
        self._alphas: dict[str, float] = {}
        if self._uniform is None:
            self._alphas = _read_alphas(adapter)
            self._settle_default(adapter)

    def config(self, scope: str) -> PeftConfig | None:
        """The PEFT config for one model of a diffusion pipeline, such as `unet`, or else the whole adapter's."""
        return self._configs.get(scope) or self._configs.get("")

    def scale(self, factors: Factors, rank: int, parameter: str = "") -> float:
        """The scale of one module's LoRA update, usually alpha over rank, times the user's `strength`.

        `parameter` names what is adapted within the module, where PEFT targets a parameter.
        """
        scale = self._own_scale(factors, rank, parameter) * self.strength
        if not is_number(scale):
            raise RefusedError(f"With strength {self.strength}, the scale of {factors.down.key} exceeds float32.")
        return scale

    def expert_order(self, factors: Factors, parameter: str, count: int) -> str:
        """Which columns of LoRA's B belong to which fused expert. Refuses to guess if that is unsafe."""
        config = self.config(factors.module.scope)
        given = self.given_expert_order
        recorded = config.expert_order(parameter) if config else None
        if config and given and recorded and given != recorded:
            raise RefusedError(
                f"{config.label} records lora_B_layout {recorded} for {parameter}, but expert_order is {given}. "
                "Leave the option out, or correct the config."
            )
        if order := given or recorded:
            return order
        if count in (1, factors.down.node.shape[0]):  # With one expert, or a rank of one, the orders are the same.
            return RANK_MAJOR
        if config is None or config.is_from_unsloth:
            source = "comes from Unsloth" if config else f"has no {PEFT_FILE}"
            raise RefusedError(
                f"The adapter {source}, and does not record the order of its fused experts. The wrong one scrambles "
                f"every delta, so pass expert_order (--lora-expert-order): PEFT trains {RANK_MAJOR}, and Unsloth's "
                f"releases without that record mostly trained {GROUPED_BY_EXPERT}."
            )
        return RANK_MAJOR

    def _own_scale(self, factors: Factors, rank: int, parameter: str) -> float:
        if self._uniform is not None:
            return self._uniform
        if factors.alpha:
            return self._alphas[factors.alpha.key] / rank
        scope, name, _ = factors.module
        config = self.config(scope)
        if config is None:
            return 1.0
        if scope and scope not in self._configs:
            name = f"{scope}.{name}"
        if parameter:
            name = f"{name}.{parameter}"
        return config.scale(name, rank)

    def _read_configs(self, adapter: Adapter) -> dict[str, PeftConfig]:
        """The PEFT config for each pipeline component, from the adapter's header or the file beside it."""
        if text := self._source.root.metadata.get(HEADER_ENTRY):
            label = f"The adapter's {HEADER_ENTRY}"
            scopes: dict[str, dict[str, Any]] = {}
            for key, value in parse_object(text.encode(errors="replace"), label).items():
                scope, _, name = key.rpartition(".")
                scopes.setdefault(scope, {})[name] = value
            return {scope: PeftConfig(values, label) for scope, values in scopes.items()}
        # A config beside a file in kohya's layout belongs to some other adapter.
        if any(factors.module.flat for factors in adapter.factors):
            return {}
        if file := self._beside(PEFT_FILE):
            values = read_object(file)
            self.trained_on = str(values.get("base_model_name_or_path") or values.get("model") or "")
            if _MLX_SECTION not in values:
                return {"": PeftConfig(values, file.label)}
            if self._uniform is None:
                self._uniform = _mlx_scale(values[_MLX_SECTION], file.label)
        return {}

    def _settle_default(self, adapter: Adapter) -> None:
        """Decides the scale of factors with neither an alpha nor a config, or refuses to guess it."""
        unscaled = [item for item in adapter.factors if not item.alpha and not self.config(item.module.scope)]
        if not unscaled:
            return
        if all(_MISTRAL_KEY.match(factors.down.key) for factors in adapter.factors):
            self._uniform = self._mistral_scale()
            return
        for factors in unscaled:
            if not factors.module.scope and not factors.down.key.endswith("down.weight"):
                raise RefusedError(
                    f"The scale of {factors.down.key} is unknown, since no {PEFT_FILE} lies beside the adapter. "
                    "Put that file there, or pass scaling (--lora-scaling): lora_alpha / r for plain LoRA."
                )
        self.notes.append(f"The adapter gives no alpha for {len(unscaled)} of its modules, so their scale is 1.")

    def _mistral_scale(self) -> float:
        """The scale that mistral-finetune recorded beside the adapter."""
        file = self._beside(_MISTRAL_FILE)
        section = read_object(file).get("lora") if file else None
        scale = section.get("scaling") if isinstance(section, dict) else section
        if file is None or scale is None:
            raise RefusedError(
                f"The adapter's scale is unknown, since no {_MISTRAL_FILE} beside it gives lora.scaling. Put that file "
                f"there, or pass scaling (--lora-scaling). mistral-finetune's default is {_MISTRAL_SCALE}."
            )
        if not isinstance(section, dict) or not is_number(scale):
            raise RefusedError(f"{file.label}: expected lora.scaling to be a number, found {scale!r}.")
        return float(scale)

    def _beside(self, name: str) -> ByteSource | None:
        """Opens a file in the LoRA adapter's folder, if it exists, and records it as an input of the job."""
        if file := self._source.neighbour(name):
            self.files[name] = file
        return file


def _mlx_scale(section: object, label: str) -> float:
    scale = section.get("scale") if isinstance(section, dict) else None
    if scale is None or not is_number(scale):
        raise RefusedError(f"{label}: expected {_MLX_SECTION}.scale to be a number, found {scale!r}.")
    return float(scale)


def _checked_number(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not -3e38 < value < 3e38:  # type: ignore[operator]
        raise RefusedError(f"{option}: expected a finite number, found {value!r}.")
    return float(value)


def _read_alphas(adapter: Adapter) -> dict[str, float]:
    """The value of each alpha tensor by its key. On the Hub each is a request, so many run at once."""
    tensors = [factors.alpha for factors in adapter.factors if factors.alpha]
    with download_pool() as pool:
        alphas = pool.map(_read_alpha, tensors)
        return {tensor.key: alpha for tensor, alpha in zip(tensors, alphas, strict=True)}


def _read_alpha(tensor: AdapterTensor) -> float:
    key, node = tensor
    if node.dtype in (BOOL, COMPLEX64, FLOAT4_PAIR):
        raise RefusedError(f"{key}: expected a number, found {node.dtype}.")
    alpha = float(peek(node).reshape(1).view(node.dtype.numpy)[0])
    if not is_number(alpha):
        raise RefusedError(f"{key}: expected a finite number, found {alpha}.")
    return alpha
