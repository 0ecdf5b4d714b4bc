"""Compiles one kernel to object code on standard output. The loader runs this as a child process.

python -m lazyckpt_kernels.cpu.compiler [--assembly] FAMILY.FUNCTION SYMBOL uint16:2 int float ...
"""

import gc
import importlib
import itertools
import sys
from typing import Any

from lazyckpt_kernels.cpu.loader import target_machine

_C_LIBRARY = {"memcpy", "memmove", "memset"}
_OBJECTS_PER_COLLECTION = 20_000  # Numba makes millions, and little of it is garbage.


def _entry_module(compiled: Any, symbol: str) -> str:
    """The LLVM text of a C function that calls a Numba function, and takes each array as a pointer and extents."""
    from llvmlite import ir
    from numba import types
    from numba.core.cgutils import intp_t

    context = compiled.target_context
    kinds = compiled.signature.args
    parameters = []
    for kind in kinds:
        if isinstance(kind, types.Array):
            parameters += [context.get_data_type(kind.dtype).as_pointer(), *[intp_t] * kind.ndim]
        else:
            parameters.append(context.get_value_type(kind))
    module = context.create_module("entry")
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    given = iter(entry.args)

    def argument(kind: Any) -> Any:
        if not isinstance(kind, types.Array):
            return next(given)
        data, *shape = itertools.islice(given, 1 + kind.ndim)
        itemsize = intp_t(kind.dtype.bitwidth // 8)
        strides = list(itertools.accumulate(reversed(shape[1:]), builder.mul, initial=itemsize))[::-1]
        array = context.make_array(kind)(context, builder)
        context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    function = context.declare_function(module, compiled.fndesc)
    values = [argument(kind) for kind in kinds]
    status, _ = context.call_conv.call_function(builder, function, compiled.signature.return_type, kinds, values)
    with builder.if_then(status.is_error):  # Unless the optimiser proves this dead, the kernel is refused.
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "exceptions"), [])
    builder.ret_void()
    return str(module)


def _numba_type(kind: str) -> Any:
    """The type for one word of a signature: `int`, `float`, or an array's element type and rank, as `uint16:2`."""
    from numba import types

    element, _, rank = kind.partition(":")
    if rank:
        return types.Array(getattr(types, element), int(rank), "C")
    return types.int64 if element == "int" else types.float64


def build_module(name: str, symbol: str, signature: list[str]) -> Any:
    """Builds a kernel's LLVM module, which exports one C function, called `symbol`."""
    import llvmlite.binding as llvm

    family, _, function = name.partition(".")
    kernel = getattr(importlib.import_module(f"lazyckpt_kernels.cpu.{family}"), function)
    kinds = tuple(map(_numba_type, signature))
    kernel.compile(kinds)
    compiled = kernel.overloads[kinds]

    # Numba's own `cfunc` would do, but it optimises the whole kernel again, and turns it into machine code again.
    code = llvm.parse_assembly(compiled.library.get_llvm_str())
    code.link_in(llvm.parse_assembly(_entry_module(compiled, symbol)))
    for item in (*code.functions, *code.global_variables):
        if item.name != symbol and not item.is_declaration:
            item.linkage = "internal"
    passes = llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(code, passes)

    external = {item.name for item in code.functions if item.is_declaration} - _C_LIBRARY
    if unresolved := sorted(item for item in external if not item.startswith("llvm.")):
        raise SystemExit(f"a kernel may not raise, allocate or call out, but {name} needs {unresolved}")
    return code


def main(arguments: list[str]) -> None:
    # Numba loads SciPy's BLAS when it can, at a cost in time and memory; no kernel uses it.
    sys.modules["scipy"] = None  # type: ignore[assignment]
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    assembly = arguments[0] == "--assembly"
    name, symbol, *signature = arguments[assembly:]
    code = build_module(name, symbol, signature)
    machine = target_machine()
    sys.stdout.buffer.write(machine.emit_assembly(code).encode() if assembly else machine.emit_object(code))


if __name__ == "__main__":
    main(sys.argv[1:])
