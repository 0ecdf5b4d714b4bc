"""The settings by which a config tells one layer from another, and how they follow when layers are rearranged."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.record import Architecture, Cycle
from lazyckpt.architectures.sizes import LAYER_COUNTS, is_size, is_whole
from lazyckpt.errors import RefusedError

# Lists of the numbers of the layers that have some property, counted from 0.
_NUMBER_LISTS = (
    *("mlp_only_layers", "moe_layers", "cross_attention_layers", "rope_scaling_layers"),
    *("full_attn_idxs", "attn_layer_indices", "attn_layer_idx", "local_layer_ids"),
)
# Counts of the first layers that have some property.
_LEADING_COUNTS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers", "moe_layer_start_index")
# Layers that are this far apart are alike.
_PERIOD = re.compile(r"(?:period|interval|pattern|layer_freq|sparse_step|layer_step|every_n_layers|group_size)$")
# Loaders go by the list where a config has one, and work it out from these settings where not.
_SPELLED_OUT_BY = {
    "sliding_window_pattern": "layer_types",
    "_sliding_window_pattern": "layer_types",
    "full_attention_interval": "layer_types",
    "max_window_layers": "layer_types",
    "first_k_dense_replace": "mlp_layer_types",
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
}
# With these, layers share weights or states, have columns in other tensors, or are scaled by their count.
_ENTANGLING = (
    *("num_kv_shared_layers", "kv_source_layers", "hidden_size_per_layer_input", "ple_layer_ids"),
    *("num_mem_blocks", "scale_depth", "n_layers_per_attn_res_block", "n_recurrent_layers"),
)
_LETTERS = "hybrid_override_pattern"  # A letter for the kind of each layer.
_OVERRIDES = "per_layer_config"

_ABOUT_LAYERS = re.compile(r"layer|period|interval|pattern|sparse_step|first_k|block_types|rescale_every")
_HARMLESS = re.compile(r"norm|drop|mtp|nextn|vis|audio|feature|vocab|_offset$|layer_scale|weighted_layer")
# Lists that may have as many items as there are layers by chance.
_NOT_BY_LAYER = re.compile(r"token|architectures|_limit$|_factor$|section|^mtp|^block_types|^attention_types|ignore")


class LayerSettings:
    """Rewrites a config's per-layer settings when, of its `count` layers, those in `picked` are kept."""

    def __init__(self, section: Config, architecture: Architecture, count: int, picked: Sequence[int]) -> None:
        self._architecture = architecture
        self._count = count
        self._picked = list(picked)
        self._moves = self._picked != list(range(len(picked)))
        self._section = dict(section)
        for cycle in architecture.layer_cycles:
            if not section.get(cycle.key):
                self._section[cycle.key] = _spelled_out(cycle, section, count)

    def changes(self) -> dict[str, Any]:
        """Computes the config's per-layer settings for the kept layers. Refuses any that cannot be rewritten."""
        self._refuse_for_architecture()
        changes = {}
        for key, value in self._section.items():
            if key in _ENTANGLING and value:
                raise RefusedError(f"keep_layers: the config's {key} ties this model's layers to one another.")
            followed = self._followed(key, value)
            if followed is None:
                self._refuse_unless_it_holds(key, value)
            else:
                changes[key] = followed
        if "attention_types" in self._section and "attention_layers" in changes:  # The same list, as repeats.
            changes["attention_types"] = [[changes["attention_layers"], 1]]
        last = self._architecture.last_layer_type
        if last and changes.get("layer_types", [last])[-1] != last:
            raise RefusedError(f"keep_layers: loaders give this model's last layer {last}, so end with such a layer.")
        return changes

    def _refuse_for_architecture(self) -> None:
        architecture = self._architecture
        if architecture.scales_by_depth or (self._moves and architecture.goes_by_layer_number):
            advice = "" if architecture.scales_by_depth else " Only its first layers can be kept, in their order."
            raise RefusedError(
                f"keep_layers: what a layer of a {architecture.model_type} model computes depends on its place.{advice}"
            )
        for key in architecture.derived_layer_lists:
            if self._moves and not self._section.get(key) and not self._section.get(_LETTERS):
                raise RefusedError(
                    f"keep_layers: loaders work out this model's {key} from the layers' numbers, since its config "
                    "leaves that list out. Add it with with_config (--set) first."
                )

    def _followed(self, key: str, value: Any) -> Any:
        """The value of a per-layer setting for the kept layers. None if it cannot be rewritten."""
        picked = self._picked
        if key in LAYER_COUNTS and value == self._count:
            return len(picked)
        if key in _NUMBER_LISTS and isinstance(value, list):
            return [new for new, old in enumerate(picked) if old in value]
        if key in _LEADING_COUNTS and is_whole(value):
            leading = sum(old < value for old in picked)
            return leading if all(old < value for old in picked[:leading]) else None
        if key == "moe_layer_end_index" and value in (-1, self._count - 1):
            return len(picked) - 1
        if key == _OVERRIDES and isinstance(value, dict):
            by_number = {str(number).lstrip("0") or "0": settings for number, settings in value.items()}
            return {str(new): by_number[str(old)] for new, old in enumerate(picked) if str(old) in by_number}
        if isinstance(value, str) and key == _LETTERS and len(value) == self._count:
            return "".join(value[old] for old in picked)
        if isinstance(value, list) and self._is_by_layer(key, len(value)):
            return [*(value[old] for old in picked), *value[self._count :]]
        return None

    def _is_by_layer(self, key: str, length: int) -> bool:
        """Whether a config's list has one item per decoder layer, plus perhaps the multi-token prediction layers."""
        if _NOT_BY_LAYER.search(key):
            return False
        extra = self._section.get("num_nextn_predict_layers")
        return length == self._count or (is_size(extra) and length - self._count == extra)

    def _refuse_unless_it_holds(self, key: str, value: Any) -> None:
        if not self._moves or self._section.get(_SPELLED_OUT_BY.get(key, "")):
            return
        if key == "max_window_layers" and not self._section.get("use_sliding_window", True):
            return
        for name, setting in _settings_within(key, value):
            if not _ABOUT_LAYERS.search(name) or _HARMLESS.search(name) or not setting or isinstance(setting, float):
                continue
            period = len(setting) if name.endswith(("block_types", "pattern")) and hasattr(setting, "__len__") else None
            if _PERIOD.search(name) and is_size(setting):
                period = setting
            if period and all(new % period == old % period for new, old in enumerate(self._picked)):
                continue
            advice = "Keep the first layers, in their order."
            if period:
                advice = f"Move layers by multiples of {period}."
            elif name in _LEADING_COUNTS:
                advice = f"The layers below {setting} must come before all others."
            raise RefusedError(
                f"keep_layers: the config's {name} is {setting!r:.80}, which tells layers by their numbers, "
                f"and cannot describe this order. {advice}"
            )


def _settings_within(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
    elif "model_type" not in value and not key.startswith(("quantization", "compression", "label", "id2")):
        yield from ((f"{key}.{inner}", setting) for inner, setting in value.items())


def _spelled_out(cycle: Cycle, section: Config, count: int) -> list[Any]:
    stated: Any = section.get(cycle.period_key)
    period = int(stated) if is_size(stated) else cycle.period
    return [cycle.last if (number + 1) % period == 0 else cycle.usual for number in range(count)]
