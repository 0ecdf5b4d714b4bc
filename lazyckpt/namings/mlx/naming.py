"""`MlxNaming`: converts between a model's weights as transformers stores them, and as mlx-lm and mlx-vlm hold them."""

import re
from collections.abc import Iterable, Mapping, Sequence

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.experts import DOWN, GATE, GATE_UP, PROJECTIONS, UP
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import LATENT_KEYS, LATENT_MATRIX
from lazyckpt.architectures.record import ExpertLayout, Shaped
from lazyckpt.architectures.settings import ModelSettings
from lazyckpt.architectures.text_models import TextModel
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.namings.arrangements import Arrangement, LatentHeads
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.mlx.arrangements import rule
from lazyckpt.namings.mlx.multimodal import LANGUAGE_MODEL, language
from lazyckpt.namings.mlx.record import MlxModel, code_of
from lazyckpt.namings.mlx.table import records_of
from lazyckpt.namings.naming import EXPERT, Location, TableNaming, WeightRule


def _latent_heads(settings: Settings) -> Arrangement:
    """Builds mlx-lm's per-head split of `kv_b_proj`. Without head sizes in the config, it can only merge them back."""
    return LatentHeads(*(settings.count(key) if key in settings else 0 for key in ("qk_nope_head_dim", "v_head_dim")))


_LATENT_RULE = WeightRule(LATENT_MATRIX, f"{LATENT_KEYS} unembed_out.weight", arrangement=_latent_heads)


class MlxNaming(TableNaming):
    """Converts weights to MLX's layout, with stacked experts and channels-last convolutions, and back.

    `layout` says what transformers calls the experts' matrices. `stored` are the weights of the MLX folder that is to
    be converted back, if there is one. A weight that no rule or prefix covers is the same in both layouts.
    """

    remedy = "The model is arranged for mlx-lm. Call dequantize (--dequantize) first, and quantize it again after."
    """What to tell the user of a transform that needs transformers' layout."""

    def __init__(
        self, config: Config | None, layout: ExpertLayout | None, stored: Mapping[str, Shaped] | None = None
    ) -> None:
        self.records = records = records_of(config)
        model = records.language if records else MlxModel()
        rules = [*model.rules, *_expert_rules(model, layout or ExpertLayout())]
        if records is None or "embed_q" in code_of(records.name).names:
            rules.append(_LATENT_RULE.under("{parent}", "{parent}"))
        self._prefixes = model.prefixes
        self.lacks_tower = False
        """Whether the way back ends in a multimodal model for whose tower the folder has no weights."""
        self.config_in_transformers = config and model.restore(config)
        if records and records.multimodal:
            rules += records.multimodal.rules
            self._prefixes = records.multimodal.prefixes
            if stored and all(self.with_mlx_prefix(name).startswith(LANGUAGE_MODEL) for name in stored):
                self._stand_alone(config or {}, is_tied=not any("lm_head." in name for name in stored))
        if stored and any(map(_is_convolution_of_transformers, stored.items())):
            # From that shape mlx-lm too concludes that norms and convolutions are as transformers has them.
            rules = [each for each in rules if each.name != each.stored]
        settings = ModelSettings(self.config_in_transformers)
        super().__init__("mlx-lm", rules, Settings(settings.language))

    def _stand_alone(self, config: Config, *, is_tied: bool) -> None:
        """Makes the way back end in a language model of its own, for a multimodal folder that has no tower."""
        assert self.records is not None and self.records.multimodal is not None
        self.lacks_tower = True
        if not self.records.multimodal.has_text_class:
            return
        if isinstance(config.get("text_config"), dict):
            text_type = self.records.language.config_type or self.records.name
            config = {**config, "text_config": {**config["text_config"], "model_type": text_type}}
        try:
            self.config_in_transformers = TextModel(Modules(config), config, is_tied=is_tied).config
        except RefusedError:  # transformers has no class for it.
            return
        self.lacks_tower = False
        self._prefixes = language("model.")

    def loads(self, config: Config) -> bool:
        """Whether mlx-lm is known to load a model of this config's type."""
        return records_of(config) is not None

    def with_mlx_prefix(self, name: str) -> str:
        """Changes how a weight's name begins, such as `model.visual.`, to how it does in MLX."""
        for prefix in self._prefixes:
            if found := re.match(prefix.pattern, name):
                return prefix.in_mlx + name[found.end() :]
        return name

    def with_transformers_prefix(self, name: str) -> str:
        """Changes how a weight's name begins, such as `vision_tower.`, to how it does in transformers' checkpoints."""
        name = self.with_mlx_prefix(name)
        prefix = next((prefix for prefix in self._prefixes if name.startswith(prefix.in_mlx)), None)
        return name if prefix is None else prefix.in_transformers + name.removeprefix(prefix.in_mlx)

    def locations(self, name: str) -> Sequence[Location]:
        moved = self.with_mlx_prefix(name)
        return super().locations(moved) or ([] if moved == name else [Location((moved,), Arrangement(), None)])

    def place_of(self, name: str) -> tuple[tuple[str, ...], int | None]:
        """The MLX tensors that hold a transformers weight, and its index in them. All its spellings share these."""
        found = self.locations(name)
        return (found[0].tensors, found[0].position) if found else ((name,), None)

    def has_rule(self, name: str) -> bool:
        """Whether MLX changes more of this transformers weight than how its name begins."""
        return bool(super().locations(self.with_mlx_prefix(name)))

    def all_backward(self, tensors: Mapping[str, Node], *, keeps_stacks: bool = False) -> dict[str, dict[str, Node]]:
        """Converts an MLX folder's tensors to transformers' weights, keyed by the first tensor each one replaces.

        With `keeps_stacks`, a stack of experts is not split into a matrix for each.
        """
        rules = [each for each in self.rules if not (keeps_stacks and EXPERT in each.name)]
        endings = _endings(rules)
        covered = {name: node for name, node in tensors.items() if name.endswith(endings)}
        try:
            changes = TableNaming(self.label, rules, self.settings).all_backward(covered)
        except (ValueError, IndexError) as error:
            raise RefusedError(f"A weight does not have the shape that mlx-lm gives it: {error}.") from error
        if not self._prefixes:
            return changes
        moved = {name: {name: node} for name, node in tensors.items() if self.with_transformers_prefix(name) != name}
        return {
            tensor: {self.with_transformers_prefix(name): node for name, node in weights.items()}
            for tensor, weights in (moved | changes).items()
        }

    def changes_any(self, names: Iterable[str]) -> bool:
        """Whether any of these weights of an MLX folder has another name, shape or value in transformers."""
        endings = _endings(self.rules)
        return any(name.endswith(endings) or self.with_transformers_prefix(name) != name for name in names)

    def strangers(self, tensors: Iterable[str]) -> list[str]:
        """The tensors of the language model, by their names in MLX, for which mlx-lm has no module."""
        if self.records is None:
            return []
        known = {*code_of(self.records.name).names, "weight", "bias", "language_model"}
        own = (name for name in tensors if not self.records.multimodal or name.startswith(LANGUAGE_MODEL))
        return [name for name in own if not all(word in known or word.isdigit() for word in name.split("."))]


def _endings(rules: Iterable[WeightRule]) -> tuple[str, ...]:
    return tuple(name.rpartition("}")[2] for each in rules for name in each.stored.split())


def _expert_rules(model: MlxModel, layout: ExpertLayout) -> list[WeightRule]:
    experts, stacks = model.experts
    leaves = {layout.gate: GATE, layout.up: UP, layout.down: DOWN} | PROJECTIONS
    return [
        rule(f"{experts}.{{expert}}.{leaf}.weight", f"{stacks}.{projection}.weight")
        for leaf, projection in leaves.items()
        if projection != GATE_UP
    ]


def _is_convolution_of_transformers(item: tuple[str, Shaped]) -> bool:
    name, weight = item
    return name.endswith(".conv1d.weight") and weight.shape[-1:] != (1,)
