"""mlx-lm, which alone reads MLX's formats."""

import shlex
from collections.abc import Iterator

from lazyckpt.architectures import Role
from lazyckpt.architectures.configs import language_path
from lazyckpt.errors import RefusedError
from lazyckpt.formats.conventions.mlx import NAME
from lazyckpt.formats.mlx_folder import is_dense_mlx, with_transformers_names
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import Component, Format
from lazyckpt.model.configs import is_mlx_entry


class MlxLm(Loader):
    """mlx-lm, which runs models on Apple's hardware."""

    name = "mlx-lm"
    library = "mlx"
    is_specialist = True
    excludes_others = True

    def reads(self, component: Component, folder: str) -> bool:
        try:
            return is_mlx_entry(component.quantization_config) or is_dense_mlx(component)
        except RefusedError:  # Its weights are in a format that lazyckpt does not know.
            return False

    def example(self, usage: Usage) -> Example | None:
        command = ["mlx_lm.generate", "--model", usage.folder, "--prompt", "Hello"]
        return Example("sh", shlex.join(command)) if usage.kind.generates_text else None

    def in_transformers_layout(self, component: Component) -> Component:
        return with_transformers_names(component)

    def reads_format(self, format: Format) -> bool:
        return format.name == NAME

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        if format.name == NAME and weight.role is Role.ROUTER:
            return "mlx-lm needs some routers dense"
        return None

    def problems(self, component: Component) -> Iterator[Problem]:
        from lazyckpt.namings.mlx.table import not_followed, records_of  # Here, so that other jobs start sooner.

        config = component.config or {}
        model_type = config.get("model_type")
        records = records_of(config)
        if records is None:
            yield Problem(Outcome.UNKNOWN, f"How mlx-lm loads {model_type} is not known.")
        elif unfollowed := records.unfollowed(config):
            remedy = "Write it for another engine."
            if list(unfollowed) == ["sliding_window"] and (window := records.translated(config).ignored_window):
                remedy = (
                    "The two agree within the window. To state that as the model's context, call with_config "
                    f"(--set {language_path(config)}max_position_embeddings={window}) before quantize."
                )
            yield Problem(Outcome.WRONG, f"{not_followed(config, unfollowed)} {remedy}")
