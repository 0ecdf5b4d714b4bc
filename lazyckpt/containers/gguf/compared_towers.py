"""Brings the `mmproj` file that lies beside a GGUF into a comparison."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lazyckpt.containers.gguf.header import GgufTensor, read_header
from lazyckpt.containers.gguf.projector import Projector, take_projector
from lazyckpt.containers.gguf.source import GgufSource
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import ggml
from lazyckpt.formats.conventions.gguf import language_model
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.model import ROOT, Component, Dense, Model

_FOLDER = "mmproj"


def take_towers(first: Model, second: Model) -> list[tuple[Model, dict[str, Component]]]:
    """Splits each of two models into its vision tower, under llama.cpp's names, and the rest.

    Both stay whole unless each has a tower: in an `mmproj` file, or among its weights.
    """
    models = first, second
    ours, theirs = map(_projector_of, models)
    if ours is None or theirs is None:
        return [(model, {}) for model in models]
    # They are as coarse as the language model's embedding, which is compared in its own place.
    rows = {*ours.token_rows, *theirs.token_rows}
    return [
        (_without(model, projector.written), {_FOLDER: _component(projector.tensors, rows)})
        for model, projector in ((first, ours), (second, theirs))
    ]


def _projector_of(model: Model) -> Projector | None:
    if isinstance(model.container, GgufSource):
        file = model.companion()
        return Projector(tensors=read_header(file).tensors) if file else None
    try:
        return take_projector(model, language_model(model.root))
    except RefusedError:  # The comparison then warns that the tower was not compared.
        return None


def _without(model: Model, names: Collection[str]) -> Model:
    if not names:
        return model
    kept = [weight for name, weight in model.root.weights.items() if name not in names]
    return replace(model, components={**model.components, ROOT: model.root.with_weights(kept)})


def _component(tensors: Mapping[str, GgufTensor], skipped: Collection[str]) -> Component:
    weights = (
        Dense(name, part if kind.dtype else ggml.decode(part, kind, FLOAT32, name))
        for name, (_, kind, (part,)) in tensors.items()
        if name not in skipped
    )
    return Component.of(weights, None)
