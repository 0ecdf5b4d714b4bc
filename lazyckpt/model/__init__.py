"""A checkpoint as a value: its weights, configs and side files, and the steps that led to it."""

from lazyckpt.model.model import ROOT, Component, Config, Model, Step, key_of

__all__ = ["ROOT", "Component", "Config", "Model", "Step", "key_of"]
