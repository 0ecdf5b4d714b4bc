"""Numba kernels. Call them through `kernel`, which does not import Numba."""

from lazyckpt_kernels.cpu.loader import CompileError, compile_together, kernel

__all__ = ["CompileError", "compile_together", "kernel"]
