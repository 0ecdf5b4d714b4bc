"""The record of channel scaling, read and then applied to small weights."""

import json

import numpy as np

from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.peek import peek
from lazyckpt.graph.stored import constant
from lazyckpt.model import Dense
from lazyckpt.model.channel_scaling import read_scaling
from lazyckpt.model.rescaling import Rescaling
from lazyckpt.storage.source import MemorySource
from tests.fuzz import Target, mutate_json

_SHAPES = {"norm": (4,), "norm_bias": (4,), "qkv": (8, 4), "qkv_bias": (8,), "out": (4, 4)}
_FOLDS = [
    {"writer": "norm", "readers": ["qkv"], "bias": "norm_bias", "plus_one": True, "exponents": "0Wa="},
    {
        "writer": "qkv",
        "readers": ["out"],
        "bias": "qkv_bias",
        "first_row": 6,
        "head_size": 2,
        "repeats": 2,
        "exponents": "Vb",
    },
]


def seeds(folder):
    return [json.dumps({"version": 1, "folds": _FOLDS}).encode()]


def run(folder, data):
    if scaling := read_scaling(MemorySource(data, "record")):
        written = peek(scaling.as_json()).tobytes()
        assert peek(read_scaling(MemorySource(written, "copy")).as_json()).tobytes() == written
        weights = {name: Dense(name, constant(np.ones(shape, np.float32), FLOAT32)) for name, shape in _SHAPES.items()}
        undoing = Rescaling(scaling, None, weights)
        for name, weight in weights.items():
            peek(undoing.weight(name, weight.node))


TARGETS = {"channel-scaling": Target(seeds, run, mutate_json)}
