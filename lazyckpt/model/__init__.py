"""A checkpoint as a value: its weights, configs and side files, and the steps that led to it."""

from lazyckpt.architectures.configs import Config
from lazyckpt.model.component import Component
from lazyckpt.model.model import ROOT, Conclusion, Model, Step, key_of
from lazyckpt.model.weights import Change, Codec, Convention, Dense, Format, Quantized, Weight

__all__ = [
    "ROOT",
    "Change",
    "Codec",
    "Component",
    "Conclusion",
    "Config",
    "Convention",
    "Dense",
    "Format",
    "Model",
    "Quantized",
    "Step",
    "Weight",
    "key_of",
]
