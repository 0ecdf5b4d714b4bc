"""Numba kernels. Call them through `kernel`, which does not import Numba."""

from lazyckpt_kernels.cpu.loader import CompileError, kernel

__all__ = ["CompileError", "kernel"]
