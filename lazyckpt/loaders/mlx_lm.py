"""mlx-lm, which alone reads MLX's formats."""

from collections.abc import Iterator

from lazyckpt.architectures import Role
from lazyckpt.errors import some
from lazyckpt.formats.conventions.mlx import NAME
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.model import Component, Format
from lazyckpt.model.configs import is_mlx_entry


class MlxLm(Loader):
    """mlx-lm, which runs models on Apple's hardware."""

    name = "mlx-lm"
    is_specialist = True
    excludes_others = True

    def reads(self, component: Component, folder: str) -> bool:
        return is_mlx_entry(component.quantization_config)

    def reads_format(self, format: Format) -> bool:
        return format.name == NAME

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        if format.name == NAME and weight.role is Role.ROUTER:
            return "mlx-lm needs some routers dense"
        return None

    def problems(self, component: Component) -> Iterator[Problem]:
        from lazyckpt.namings.mlx_models import MODELS, unfollowed_settings

        config = component.config or {}
        model_type = str(config.get("model_type"))
        if model_type not in MODELS:
            yield Problem(Outcome.UNKNOWN, f"How mlx-lm loads {model_type} is not known.")
        elif unfollowed := unfollowed_settings(config, component.settings):
            listed = some(f"{key} = {value!r:.120}" for key, value in unfollowed.items())
            cause = f"In a {model_type} model mlx-lm is not known to follow {listed}, so it may compute something else."
            remedy = "Write it for another engine."
            if list(unfollowed) == ["sliding_window"] and component.settings.get("sliding_window"):
                remedy = (
                    "The two agree within the window. To state that as the model's context, call with_config "
                    f"(--set max_position_embeddings={unfollowed['sliding_window']}) before quantize."
                )
            yield Problem(Outcome.WRONG, f"{cause} {remedy}")
