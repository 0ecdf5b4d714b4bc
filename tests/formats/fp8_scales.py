"""Random FP8 scales, and their spreading over the blocks of a weight."""

import torch

from tests.support import weights


def scales(*shape, dtype=torch.float32):
    return (weights(*shape, seed=1, dtype=torch.float32, scale=2).exp() / 100).to(dtype)


def spread(grid, block, shape):
    return grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
