"""Follows mergekit's YAML recipes: `schema` checks one, `plan` merges its slices, and `tokens` aligns vocabularies."""

from lazyckpt.steps.merge.recipes.plan import merge_by_recipe
from lazyckpt.steps.merge.recipes.schema import parse_recipe

__all__ = ["merge_by_recipe", "parse_recipe"]
