"""Applies channel scaling to a model's norms and biases."""

from collections.abc import Mapping

from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Dense, Model
from lazyckpt.model.folds import Fold, divided


def with_scaled_vectors(model: Model, exponents: Mapping[Fold, Node]) -> Model:
    """Divides the norms and biases of these folds by their factors. The caller replaces the folds' matrices."""
    weights = model.root.dense
    scaled = (
        Dense(name, divided(weights[name].node, name, fold, own))
        for fold, own in exponents.items()
        for name in (fold.writer, fold.bias)
        if name and len(weights[name].shape) == 1
    )
    return model.with_components({ROOT: model.root.replacing(scaled)})
