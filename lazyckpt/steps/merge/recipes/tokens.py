"""Rearranges the embeddings and heads of a recipe's models, so that each row stands for the same token in all."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import concatenate, cut, reshape
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Dense, Model, Step
from lazyckpt.steps.edit.language_model import editable_language_model
from lazyckpt.steps.edit.resize_vocab import resize_vocab
from lazyckpt.steps.merge.nodes import weighted_sum
from lazyckpt.steps.merge.recipes.schema import Recipe, RecipeSlice
from lazyckpt.steps.merge.recipes.vocabulary import ABSENT, MergedVocabulary
from lazyckpt.steps.merge.tensors import common_dtype
from lazyckpt.steps.token_rows import TokenRows

MOST_RUNS = 10_000


def with_one_vocabulary(
    recipe: Recipe, models: Mapping[str, Model], slice_of: Callable[[str], RecipeSlice]
) -> dict[str, Model]:
    """Gives each merged model the recipe's tokenizer, and rows to match. `slice_of` says which slice has a table."""
    alignment = _Alignment(recipe, models, slice_of)
    return {label: alignment.aligned(label) for label in recipe.merged_models}


class _Alignment:
    """Chooses each model's row for each of the result's tokens.

    A model that lacks a token takes the base's row, or else the mean of the slice's models that have it.
    """

    def __init__(self, recipe: Recipe, models: Mapping[str, Model], slice_of: Callable[[str], RecipeSlice]) -> None:
        assert recipe.tokenizer
        self._recipe = recipe
        self._tokenizer = recipe.tokenizer
        self._models = models
        self._slice_of = slice_of
        self._labels = recipe.merged_models
        self._vocabulary = MergedVocabulary(recipe, models)

    def aligned(self, label: str) -> Model:
        model = self._models[label]
        root = editable_language_model(model, "tokenizer")
        tables = TokenRows(root)
        size = self._vocabulary.size
        weights = []
        hazards = []
        for name, axis in tables.axes.items():
            plan = self._plan(label, name)
            own = self._table(label, name)
            matrix = self._assembled(label, name, plan)
            shape = root.weights[name].shape
            spare = cast(cut(own, 0, range(tables.size or 0, own.shape[0])), matrix.dtype, name)
            joined = concatenate([matrix, spare], 0)
            weights.append(Dense(name, reshape(joined, (*shape[:axis], joined.shape[0], *shape[axis + 1 :]))))
            if any(source.model == label for source in self._slice_of(name).sources):
                hazards += self._untrained(name, plan)
        options = {
            "source": self._tokenizer.source,
            "tokens": {token: source._asdict() for token, source in self._tokenizer.tokens.items()},
            "size": size,
        }
        actions = dict.fromkeys(tables.axes, "aligned with the recipe's tokenizer")
        step = Step("align_tokens", options, actions, hazards=tuple(hazards))
        model = model.after(
            step, {ROOT: root.with_config(tables.config_for(size, root.config or {})).replacing(weights)}
        )
        model = self._vocabulary.given_to(label, model)
        if padding := -size % self._tokenizer.pad_to_multiple_of:
            model = resize_vocab(model, size + padding)
        giver = self._models.get(self._tokenizer.source)
        if giver is None or self._tokenizer.source in self._labels:
            return model
        return replace(
            model, sources=model.sources + giver.sources, local_inputs=model.local_inputs + giver.local_inputs
        )

    def _plan(self, label: str, name: str) -> HostArray:
        """For one model's table, an array `[models, tokens]` of the rows to average for each token, or `ABSENT`."""
        labels, rows = self._labels, self._vocabulary.rows
        of_slice = self._slice_of(name)
        donors = [source.model for source in of_slice.sources]
        plan = np.full((len(labels), self._vocabulary.size), ABSENT, np.int32)
        for givers in ([label], [donor for donor in donors if donor == of_slice.base], donors):
            is_open = (plan == ABSENT).all(axis=0)
            for giver in givers:
                plan[labels.index(giver), is_open] = rows[giver][is_open]
        for token, source in self._tokenizer.tokens.items():
            number = self._vocabulary.ids[token]
            if source.force or rows[label][number] == ABSENT:
                plan[:, number] = ABSENT
                if source.model:
                    plan[labels.index(source.model), number] = self._row_of(source.model, source.token)
        return plan

    def _row_of(self, label: str, token: str | int) -> int:
        row = token if isinstance(token, int) else self._vocabulary.id_in(label, token)
        if not 0 <= row < (TokenRows(self._models[label].root).size or 0):
            raise RefusedError(f"tokenizer.tokens: {label} has no row for the token {token!r:.100}.")
        return row

    def _untrained(self, name: str, plan: HostArray) -> list[Hazard]:
        """A hazard for the tokens that get zeros in a table although the recipe does not ask for that."""
        tokens = map(self._vocabulary.tokens.get, np.flatnonzero((plan == ABSENT).all(axis=0)).tolist())
        listed = some(repr(token) for token in tokens if token and token not in self._tokenizer.tokens)
        cause = f"tokenizer: no model from which {name} is merged has {listed}, so its rows for them would be zeros."
        remedy = "Give each a source under tokenizer.tokens, or choose another tokenizer."
        return [Hazard(Risk.TOKENIZER_MISMATCH, cause, remedy)] if listed else []

    def _table(self, label: str, name: str) -> Node:
        """One model's embedding, head or token bias, as a dense matrix with a row for each token."""
        root = self._models[label].root
        stored = name if name in root.weights else root.ties.embeddings.get(name, name)
        axis = TokenRows(root).axes.get(stored)
        if axis is None:
            raise RefusedError(f"tokenizer: {label} has no {name} with a row for each token, unlike another model.")
        weight = root.weights[stored]
        node = weight.node if isinstance(weight, Dense) else weight.decode(root.own_dtype())
        return reshape(node, (node.shape[axis], math.prod(node.shape) // node.shape[axis]))

    def _assembled(self, label: str, name: str, plan: HostArray) -> Node:
        """Joins the runs of rows that a `_plan` names into one matrix."""
        used = [number for number, rows in enumerate(plan) if (rows != ABSENT).any()]
        own = self._table(label, name)
        tables = [self._table(self._labels[number], name) for number in used]
        if any(table.shape[1] != own.shape[1] for table in tables):
            raise RefusedError(f"tokenizer: the rows of {name} have different lengths in the models.")
        dtype = self._recipe.dtype or common_dtype([own, *tables])
        plan = plan[used]
        is_absent = plan == ABSENT
        continues = np.where(is_absent[:, :-1], is_absent[:, 1:], plan[:, 1:] == plan[:, :-1] + 1).all(axis=0)
        edges = [0, *(np.flatnonzero(~continues) + 1).tolist(), plan.shape[1]]
        if len(edges) - 1 > MOST_RUNS:
            raise RefusedError(
                f"tokenizer: the vocabulary of {label} is unrelated to the result's. Its tokens fall into "
                f"{len(edges) - 1} runs of consecutive ids, and the limit is {MOST_RUNS}."
            )
        zeros = cast(constant(np.zeros((1, own.shape[1]), np.float32), FLOAT32), dtype, name)
        pieces = []
        for start, stop in itertools.pairwise(edges):
            firsts = zip(tables, plan[:, start].tolist(), strict=True)
            runs = [cut(table, 0, range(row, row + stop - start)) for table, row in firsts if row != ABSENT]
            pieces += [_mean(name, runs, dtype)] if runs else [zeros] * (stop - start)
        return concatenate(pieces, 0)


def _mean(name: str, runs: Sequence[Node], dtype: DType) -> Node:
    if len(runs) == 1:
        return cast(runs[0], dtype, name)
    floats = [cast(run, FLOAT32, name) for run in runs]
    return cast(weighted_sum(name, floats, [1 / len(runs)] * len(runs)), dtype, name)
