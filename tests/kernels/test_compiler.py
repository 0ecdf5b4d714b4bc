"""The compiler refuses a kernel that could fail without anyone hearing of it."""

import pytest

from lazyckpt_kernels.cpu import compiler, dense, numerics


def test_a_kernel_that_may_raise_is_refused(monkeypatch):
    def strided(values, step):
        for index in range(0, values.size, step):  # A step of zero raises.
            values[index] = 0

    monkeypatch.setattr(dense, "strided", numerics.jit(strided), raising=False)
    with pytest.raises(SystemExit, match="may not raise"):
        compiler.build_module("dense.strided", "entry", ["float32:1", "int"])
