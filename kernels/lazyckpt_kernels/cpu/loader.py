"""Loads kernels as machine code from a disk cache, compiling them on first use.

Importing Numba and reading its own cache costs more time and memory than a small conversion. So Numba
runs in a short-lived child process, and the job links only the object code that comes out.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SOURCES = Path(__file__).parent
_SIBLING_IMPORT = re.compile(rb"^from lazyckpt_kernels\.cpu\.(\w+) import", re.MULTILINE)
_SCALARS = {"int": ctypes.c_int64, "float": ctypes.c_double}
_DIGEST_BYTES = 32
_linking = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork waits for a kernel in the making. Its child would inherit LLVM half loaded, and the compiler's pipe.
    os.register_at_fork(before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release)


class CompileError(RuntimeError):
    """A kernel could not be turned into machine code."""


class _Host(NamedTuple):
    """All that object code depends on beside its source. A container may share the cache of another system."""

    llvmlite: str
    triple: str
    processor: str
    features: str


class Kernel:
    """One kernel, specialised for the argument types of each call. Calls release the GIL."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._functions: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *arguments: Any) -> None:
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                values.append(self._address(argument))
                values += argument.shape
            else:
                values.append(argument)
        key = _kinds(arguments)
        if key not in self._functions:
            with _linking:
                if key not in self._functions:
                    self._functions[key] = _link(self._name, key)
        self._functions[key](*values)

    def _address(self, array: np.ndarray[Any, Any]) -> int:
        flags = array.flags
        if not flags.c_contiguous:
            raise ValueError(f"{self._name} takes contiguous arrays only")
        if flags.writeable and array.size:  # It takes a third as long as NumPy's own way.
            return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
        address: int = array.ctypes.data
        return address

    def is_compiled(self, *arguments: Any) -> bool:
        """Whether the cache has code for these argument types. LLVM is not loaded, so any processor's counts."""
        kinds = _kinds(arguments)
        return kinds in self._functions or any(cache_folder().glob(f"{_symbol_stem(self._name, kinds)}_*.o"))


@functools.cache
def kernel(name: str) -> Kernel:
    """The kernel called `family.function`."""
    return Kernel(name)


def compile_together(calls: Iterable[tuple[str, Sequence[Any]]], at_once: int) -> None:
    """Fills the cache for some calls, each a kernel's name and arguments, with up to `at_once` compilers running.

    It only saves time, so it gives up at any failure. The kernel's first call then compiles it, or names the cause.
    """
    wanted = list(dict.fromkeys((name, _kinds(tuple(arguments))) for name, arguments in calls))
    if min(len(wanted), at_once) < 2:
        return
    with _linking, contextlib.suppress(CompileError, OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        while wanted and os.access(cache_folder(), os.W_OK):
            batch, wanted = wanted[:at_once], wanted[at_once:]
            with contextlib.ExitStack() as running:
                compilers = {}
                for name, kinds in batch:
                    symbol = _symbol(name, kinds)
                    compilers[symbol] = running.enter_context(_compiler(name, symbol, _signature(kinds)))
                for symbol, object_code in compilers.items():
                    _write_cached(symbol, object_code())


def cache_folder() -> Path:
    if override := os.environ.get("LAZYCKPT_KERNEL_CACHE"):
        return Path(override)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lazyckpt", "kernels")


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_kind(argument) for argument in arguments])


def _kind(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim
    return "float" if isinstance(argument, float | np.floating) else "int"


def _signature(kinds: tuple[Any, ...]) -> list[str]:
    return [kind if isinstance(kind, str) else f"{kind[0].name}:{kind[1]}" for kind in kinds]


def _symbol_stem(name: str, kinds: tuple[Any, ...]) -> str:
    sources = _source_digest(name.partition(".")[0]), _source_digest("compiler")
    return f"{name.replace('.', '_')}_{_short_digest((_signature(kinds), sources))}"


def _symbol(name: str, kinds: tuple[Any, ...]) -> str:
    return f"{_symbol_stem(name, kinds)}_{_short_digest(_host())}"


def _short_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]


def _link(name: str, kinds: tuple[Any, ...]) -> Callable[..., None]:
    try:
        import llvmlite.binding as llvm
    except OSError as error:
        raise CompileError(f"could not load LLVM for kernel {name}: {error.__context__ or error}") from error

    symbol, code = _object_code(name, kinds)
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    parameters: list[Any] = []
    for kind in kinds:
        parameters += [_SCALARS[kind]] if isinstance(kind, str) else [ctypes.c_void_p] + [ctypes.c_int64] * kind[1]
    return ctypes.CFUNCTYPE(None, *parameters)(linker.get_function_address(symbol))


def _object_code(name: str, kinds: tuple[Any, ...]) -> tuple[str, bytes]:
    """A kernel's symbol and its object code for this machine, from the cache or else from the compiler."""
    symbol = _symbol(name, kinds)
    code = _read_cached(symbol)
    if code is None:
        code = _compile(name, symbol, _signature(kinds))
        _write_cached(symbol, code)
    return symbol, code


def target_machine() -> Any:
    import llvmlite.binding as llvm

    host = _host()
    return llvm.Target.from_triple(host.triple).create_target_machine(
        cpu=host.processor, features=host.features, opt=3, codemodel="jitdefault", jit=True
    )


@functools.cache
def _host() -> _Host:
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every platform reports them.
        features = ""
    if "+avx2" in features:
        features += ",+prefer-no-gather,+prefer-no-scatter"  # Intel's microcode has made them slower than loads.
    return _Host(llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@functools.cache
def _source_digest(module: str) -> str:
    text = (_SOURCES / f"{module}.py").read_bytes()
    imported = "".join(_source_digest(sibling.decode()) for sibling in _SIBLING_IMPORT.findall(text))
    return hashlib.sha256(text + imported.encode()).hexdigest()


def _read_cached(symbol: str) -> bytes | None:
    try:
        stored = (cache_folder() / f"{symbol}.o").read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _write_cached(symbol: str, code: bytes) -> None:
    # A read-only home only means compiling again next time.
    with contextlib.suppress(OSError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{symbol}.{os.getpid()}.part"
        try:
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(folder / f"{symbol}.o")  # Windows refuses while another job reads the same kernel.
        finally:
            partial.unlink(missing_ok=True)


def _compile(name: str, symbol: str, signature: list[str]) -> bytes:
    with _compiler(name, symbol, signature) as object_code:
        return object_code()


@contextlib.contextmanager
def _compiler(name: str, symbol: str, signature: list[str]) -> Iterator[Callable[[], bytes]]:
    """Starts the compiler's process for one kernel, and yields a function that waits for its object code."""
    # Numba's own switches would change or disable the code that is cached for everyone.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    search_path = [str(_SOURCES.parents[1]), *(entry for entry in sys.path if entry)]
    environment |= {"PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"}
    environment["NUMBA_CPU_FEATURES"] = _host().features
    command = [sys.executable, "-P", "-m", "lazyckpt_kernels.cpu.compiler", name, symbol, *signature]
    try:
        pipe = subprocess.PIPE
        child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise CompileError(f"could not start the compiler for kernel {name}: {error}") from error

    def object_code() -> bytes:
        code, messages = child.communicate()
        if child.returncode or not code:
            said = messages.decode(errors="replace").strip()
            cause = said.rpartition("\n")[2] or f"exit status {child.returncode}"
            failure = CompileError(f"could not compile kernel {name}({', '.join(signature)}): {cause}")
            failure.add_note(said[-3000:])
            raise failure
        return code

    with child:
        try:
            yield object_code
        finally:
            child.kill()  # It has ended, unless the job is being stopped.
