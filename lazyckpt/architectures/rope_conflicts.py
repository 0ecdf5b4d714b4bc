"""Finds a `rope_scaling` that was added by hand beside `rope_parameters`, so that loaders forget the RoPE base."""

from collections.abc import Iterator

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import rope_schemas, schema_for
from lazyckpt.architectures.settings_rope import PARAMETERS, SCALING, forgotten_parameters


def rope_conflicts(config: Config, path: str = "", usual_line: str = "") -> Iterator[tuple[str, str]]:
    """Yields a cause and a remedy for each section of the config whose `rope_scaling` hides its RoPE base."""
    inner = {key: part for key, part in config.items() if key.endswith("config") and isinstance(part, dict)}
    has_both = config.get(SCALING) and config.get(PARAMETERS)
    if has_both and (names := forgotten_parameters(config, rope_schemas(schema_for(config, usual_line)))):
        stated = [f"{path}{name}={config[PARAMETERS][name]!r:.40}" for name in names]
        yield (
            f"The config's {path}{SCALING} replaces all of its {PARAMETERS}, so loaders forget {' and '.join(stated)}.",
            f"State that again with with_config (--set {' --set '.join(stated)}).",
        )
    schema = schema_for(config, usual_line) if any(SCALING in part for part in inner.values()) else None
    for key, part in inner.items():
        yield from rope_conflicts(part, f"{path}{key}.", schema.parts.get(key, "") if schema else "")
