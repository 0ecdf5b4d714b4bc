"""Compiles one kernel to object code on standard output. The loader runs this as a child process.

python -m lazyckpt_kernels.cpu.compiler [--assembly] FAMILY.FUNCTION SYMBOL uint16:2 int float ...
"""

import importlib
import sys
from typing import Any

from lazyckpt_kernels.cpu.loader import target_machine

_C_LIBRARY = {"memcpy", "memmove", "memset"}


def _array_view() -> Any:
    """Makes `view(pointer, shape)`, which stands in for `numba.carray` where there is no reference counting."""
    import numba
    from numba.core import cgutils
    from numba.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array_type = signature.return_type
        shape = cgutils.unpack_tuple(builder, arguments[1])
        itemsize = context.get_constant(numba.intp, array_type.dtype.bitwidth // 8)
        strides = [itemsize]
        for extent in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], extent))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(array, data=arguments[0], shape=shape, strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    def view(typing_context: Any, pointer: Any, shape: Any) -> Any:
        return numba.types.Array(pointer.dtype, shape.count, "C")(pointer, shape), generate

    return intrinsic(view)


def build_module(name: str, symbol: str, signature: list[str]) -> Any:
    """Builds a kernel's LLVM module, which exports a C function that takes each array as a pointer and extents."""
    import llvmlite.binding as llvm
    import numba

    family, _, function = name.partition(".")
    parameters = []
    types = []
    arguments = []
    for position, kind in enumerate(signature):
        element, _, rank = kind.partition(":")
        parameters.append(f"p{position}")
        if rank:
            extents = [f"p{position}_{axis}" for axis in range(int(rank))]
            parameters += extents
            types += [numba.types.CPointer(getattr(numba.types, element))] + [numba.int64] * len(extents)
            arguments.append(f"view(p{position}, ({', '.join(extents)},))")
        else:
            types.append(numba.int64 if element == "int" else numba.float64)
            arguments.append(f"p{position}")
    module = importlib.import_module(f"lazyckpt_kernels.cpu.{family}")
    scope = {"view": _array_view(), "kernel": getattr(module, function)}
    exec(f"def entry({', '.join(parameters)}): kernel({', '.join(arguments)})", scope)
    entry = numba.cfunc(numba.void(*types), error_model="numpy", _nrt=False)(scope["entry"])

    code = llvm.parse_assembly(entry.inspect_llvm())
    for item in (*code.functions, *code.global_variables):
        if item.name == entry.native_name:
            item.name = symbol
        elif not item.is_declaration:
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
    assembly = arguments[0] == "--assembly"
    name, symbol, *signature = arguments[assembly:]
    code = build_module(name, symbol, signature)
    machine = target_machine()
    sys.stdout.buffer.write(machine.emit_assembly(code).encode() if assembly else machine.emit_object(code))


if __name__ == "__main__":
    main(sys.argv[1:])
