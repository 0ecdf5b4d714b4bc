"""How mlx-lm holds the weights of the models that `mlx_models.py` lists. Others it may change as they load."""

from collections.abc import Mapping
from typing import Any

from lazyckpt.architectures.experts import DOWN, GATE, GATE_UP, PROJECTIONS, UP
from lazyckpt.architectures.names import LATENT_KEYS, LATENT_MATRIX
from lazyckpt.architectures.record import ExpertLayout
from lazyckpt.namings.arrangements import Arrangement, LatentHeads
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.naming import TableNaming, WeightRule


def _latent_heads(settings: Settings) -> Arrangement:
    """Builds mlx-lm's per-head split of `kv_b_proj`. Without head sizes in the config, it can only merge them back."""
    return LatentHeads(*(settings.count(key) if key in settings else 0 for key in ("qk_nope_head_dim", "v_head_dim")))


_LATENT_RULE = WeightRule(LATENT_MATRIX, f"{LATENT_KEYS} unembed_out.weight", arrangement=_latent_heads)


class MlxNaming(TableNaming):
    """mlx-lm's layout: a stack for each projection of the experts, and latent attention split by head.

    `layout` says what transformers calls the experts' matrices. A weight that no rule covers is the same in both.
    """

    def __init__(self, settings: Mapping[str, Any], layout: ExpertLayout | None) -> None:
        layout = layout or ExpertLayout()
        leaves = {layout.gate: GATE, layout.up: UP, layout.down: DOWN} | PROJECTIONS
        stacks = [
            WeightRule(f"experts.{{expert}}.{leaf}.weight", f"switch_mlp.{projection}.weight")
            for leaf, projection in leaves.items()
            if projection != GATE_UP
        ]
        rules = [rule.under("{parent}", "{parent}") for rule in (*stacks, _LATENT_RULE)]
        super().__init__("mlx-lm", rules, Settings(settings))
