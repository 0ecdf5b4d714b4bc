"""mlx-lm, which alone reads MLX's formats."""

from collections.abc import Iterator

from lazyckpt.architectures import ExpertLayout, Role, mlx
from lazyckpt.formats.conventions.mlx import NAME
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.model import Component, Format
from lazyckpt.model.configs import is_mlx_entry


class MlxLm(Loader):
    name = "mlx-lm"
    is_specialist = True

    def reads(self, component: Component, folder: str) -> bool:
        return is_mlx_entry(component.quantization_config)

    def reads_format(self, format: Format) -> bool:
        return format.name == NAME

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        return False

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        if format.name == NAME and weight.role is Role.ROUTER:
            return "mlx-lm needs some routers dense"
        return None

    def problems(self, component: Component) -> Iterator[Problem]:
        config = component.config or {}
        if config.get("model_type") not in mlx.MODEL_TYPES:
            yield Problem(Outcome.UNKNOWN, f"How mlx-lm loads {config.get('model_type')} is not known.")
        elif ignored := list(mlx.ignored_settings(config)):
            cause = f"For this model mlx-lm ignores the config's {' and '.join(ignored)}, and so computes otherwise."
            yield Problem(Outcome.WRONG, cause)
