"""Runs Triton's kernels without a GPU: under its interpreter, or as far as its compiler.

TRITON_INTERPRET has to be set before Triton is imported, and then holds for the whole process. These switch for a
block instead, so they do not care who imported Triton first.
"""

import contextlib
import threading
import types
from unittest import mock

import numpy as np
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

_one_at_a_time = threading.RLock()
_rewritten = {}
# The interpreter patches the modules that it finds among a function's globals; Triton's own helpers use `core`.
_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def _rewrite(function):
    if function.fn not in _rewritten:
        _rewritten[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
    return _rewritten[function.fn]


def _fma(builder, first, second, addend):
    exact_product = first.data.astype(np.float64) * second.data
    return interpreter.TensorHandle((exact_product + addend.data).astype(np.float32), addend.dtype.scalar)


# Triton 3.6's interpreter rounds the product of an explicit fma. That the compiler does not is checked in the PTX.
if not hasattr(interpreter._interpreter, "fma_fp32"):
    interpreter.InterpreterBuilder.create_fma = _fma


@contextlib.contextmanager
def interpreted():
    def run(function, *arguments, grid, warmup, **options):
        interpreter.GridExecutor(_rewrite(function), function.arg_names, grid)(*arguments, **options)

    def call(function, *arguments, **options):
        return _rewrite(function)(*arguments, **options)

    patch_language = interpreter._patch_lang
    with (
        _one_at_a_time,
        np.errstate(all="ignore"),
        mock.patch.object(jit.JITFunction, "run", run),
        mock.patch.object(jit.JITFunction, "__call__", call),
        mock.patch.object(interpreter, "_patch_lang", lambda function: patch_language(_LANGUAGE)),
    ):
        yield


@contextlib.contextmanager
def compiled_for(target):
    """Yields a list that gains each compiled kernel, specialised and configured as its launch would be."""
    kernels, run = [], jit.JITFunction.run
    active = types.SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )

    def compile_only(function, *arguments, grid, warmup, **options):
        kernels.append(run(function, *arguments, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(jit, "driver", types.SimpleNamespace(active=active)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield kernels
