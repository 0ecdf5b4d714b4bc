"""Inputs and loading checks for the NF4 and integer formats."""

import importlib.metadata
import runpy

import torch

from lazyckpt import Checkpoint
from tests.support import computed, weights, write_checkpoint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def awkward(dtype, rows=24, columns=256):
    """Ordinary values, and rows of zeros, signed zeros, one sign, exact ties, subnormals and extremes."""
    weight, steps, info = weights(rows, columns, dtype=dtype), torch.arange(columns), torch.finfo(dtype)
    weight[1] = 0
    weight[2] = -0.0
    weight[3, ::2] = -0.0
    weight[4] = weight[4].abs()
    weight[5] = -weight[5].abs()
    weight[6] = (steps % 31 - 15) / 2
    weight[7] = torch.where(steps % 16 == 0, 127.5, steps - 127.5)
    weight[8] = weights(columns, dtype=dtype, scale=1.0) * info.tiny
    weight[9] = (steps % 5 - 2) * info.tiny * info.eps
    weight[10] = -(steps % 2) * info.tiny * info.eps
    weight[11] = torch.logspace(-8, 2, columns)
    weight[12, 0] = 30000
    weight[13] = 0.25
    weight[14, : columns // 2] = 0
    return weight


def opened(folder, tensors, config=None):
    return Checkpoint.open(write_checkpoint(folder, {k: v.contiguous() for k, v in tensors.items()}, config))


def decoded(folder, tensors, config=None, dtype=None):
    return computed(opened(folder, tensors, config).dequantize(dtype))


def file_of(distribution, path):
    """What one file of an installed tool defines. These packages, as wholes, need an older transformers."""
    return runpy.run_path(str(importlib.metadata.distribution(distribution).locate_file(path)))
