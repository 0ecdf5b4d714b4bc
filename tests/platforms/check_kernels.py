"""On an emulated machine: every CPU kernel gives the bytes that it gave on x86-64 Linux."""

import functools
import pickle

import pytest

from lazyckpt_kernels import cpu
from lazyckpt_kernels.cpu import loader
from tests.kernels.cases import assert_same_results, call
from tests.platforms.jobs import reference_folder

CALLS = reference_folder() / "calls"


def recorded_calls(name):
    return pickle.loads((CALLS / name).read_bytes())


@pytest.mark.parametrize("name", sorted(path.name for path in CALLS.iterdir()))
def test_a_kernel_gives_the_same_bytes(name):
    for number, (arguments, expected) in enumerate(recorded_calls(name)):
        assert_same_results(arguments, call(cpu.kernel(name), arguments), expected, f"{name}, call {number}")


def test_the_loader_starts_the_compiler_on_this_machine(monkeypatch):
    """The others were compiled beforehand. This one is kept apart, and compiled again only when its source changes."""
    monkeypatch.setenv("LAZYCKPT_KERNEL_CACHE", str(loader.cache_folder() / "by-the-loader"))
    monkeypatch.setattr(loader, "_linker", functools.cache(loader._linker.__wrapped__))
    arguments, expected = recorded_calls("fp8.encode_rows")[0]
    kernel = loader.Kernel("fp8.encode_rows")
    assert_same_results(arguments, call(kernel, arguments), expected, "fp8.encode_rows")
    assert list(loader.cache_folder().glob("fp8_encode_rows_*.o"))
