"""`Checkpoint.from_recipe`: reads a mergekit recipe, opens the models that it names, and merges them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from lazyckpt.containers.yamlfile import read_yaml
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import HazardError
from lazyckpt.model import Model
from lazyckpt.steps.merge.recipes import merge_by_recipe, parse_recipe
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.locate import locate
from lazyckpt.storage.sizes import format_size

MAX_RECIPE_BYTES = 250_000
MAX_RECIPE_VALUES = 100_000


def model_from_recipe(
    path: str | os.PathLike[str],
    open_model: Callable[[str, str | None], Model],
    *,
    token: str | bool | None,
    seed: int,
    rounding: str,
) -> Model:
    """The merged model that the recipe at `path` describes. No weight is read."""
    folder, entry = locate(path, token=token)
    if entry is None:
        raise RefusedError(f"{folder.label}: expected a recipe's YAML file, found a folder.")
    file = folder.file(entry)
    if file.size > MAX_RECIPE_BYTES:
        raise RefusedError(
            f"{file.label} has {format_size(file.size)}; the limit for a recipe is {format_size(MAX_RECIPE_BYTES)}."
        )
    document = read_yaml(file, most_values=MAX_RECIPE_VALUES)
    with _naming(file.label):
        recipe = parse_recipe(document)
        opened = {}
        for label, name in recipe.names.items():
            with _naming(label):
                opened[label] = open_model(name.path, name.adapter)
        model = merge_by_recipe(recipe, opened, seed=seed, rounding=rounding)
    # The file is no source of the model, so a job resumes under any spelling of its recipe. No output may replace it.
    kept = [file.path.resolve()] if isinstance(file, LocalFile) else []
    return replace(model, local_inputs=(*model.local_inputs, *kept))


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    """Puts `subject`, such as a file's name, before the message of a refusal."""
    try:
        yield
    except HazardError:
        raise
    except RefusedError as error:
        raise RefusedError(f"{subject}: {error}") from error
