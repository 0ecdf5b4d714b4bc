"""Quantizes a GGUF that cannot be read as a transformers model, tensor by tensor, as `llama-quantize` does."""

from dataclasses import replace

import numpy as np

from lazyckpt.containers.gguf.header import GgufTensor, plain
from lazyckpt.containers.gguf.reader import OwnNames
from lazyckpt.containers.gguf.source import GgufSource
from lazyckpt.formats.conventions.gguf import tensors_of, weight_of
from lazyckpt.formats.ggml_mixes import MIXES, mix_named
from lazyckpt.formats.importance import Imatrix
from lazyckpt.model import ROOT, Component, Model
from lazyckpt.steps.quantize.by_llama_cpp_mix import own_places
from lazyckpt.steps.quantize.request import Request
from lazyckpt.steps.quantize.step import quantize


def quantize_under_own_names(model: Model, request: Request) -> Model:
    """Applies one of llama.cpp's mixes to a GGUF's tensors, and leaves its keys as they are but for the file's type."""
    source = model.container
    assert isinstance(source, GgufSource) and source.problem
    is_model = plain(source.keys.get("general.type", "model")) == "model" and not source.is_damaged
    # Only an imatrix knows the tensors by these names.
    if not is_model or not mix_named(request.format) or not isinstance(request.calibration, Imatrix | None):
        raise OwnNames.refusal(source.problem)

    places = own_places(source)
    before = {
        name: weight_of(name, place, [source.tensors[name].kind], source.tensors[name].pieces)
        for name, place in places.items()
    }
    result = quantize(replace(model, components={ROOT: Component.of(before.values())}), request)

    tensors = dict(source.tensors)
    for name, weight in result.root.weights.items():
        if weight is not before[name]:
            (kind,), (part,) = tensors_of(weight, places[name])
            tensors[name] = GgufTensor(weight.shape, kind, [part])
    file_type = MIXES[result.steps[-1].options["format"]].file_type
    keys = {**source.keys, "general.file_type": np.uint32(file_type), "general.quantization_version": np.uint32(2)}
    component = Component(OwnNames(tensors, source.problem), scaling=model.root.scaling)
    container = replace(source, keys=keys, tensors=tensors, component=component)
    return replace(result, components={ROOT: component}, container=container)
