"""Fills the kernel cache in one process, which is quicker than the loader's process for each kernel.

python -m tests.platforms.compiling SIGNATURES.json [HOST]

HOST is an Arm machine's `loader._host()` as JSON. Numba and LLVM then compile for that machine instead of this one.
"""

import json
import os
import platform
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from lazyckpt_kernels.cpu import compiler, loader

_MAC = "arm64-apple-macosx13.0.0", "apple-m1"
_C_LIBRARY = {"memcpy", "memmove", "memset", "bzero", "memset_pattern16"}


def pose_as(host):
    """Has llvmlite report another machine as this one. It must be called before Numba is imported."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = llvm.FeatureMap({item[1:]: item[0] == "+" for item in host.features.split(",") if item})
    llvm.get_process_triple = llvm.get_default_triple = lambda: host.triple
    llvm.get_host_cpu_name = lambda: host.processor
    llvm.get_host_cpu_features = lambda: features
    platform.machine = lambda: host.triple.partition("-")[0]
    assert loader._host() == host, loader._host()


def check_for_a_mac(name, symbol, module):
    """Generates a Mac's code for an Arm kernel, and requires that it calls nothing that the linker may not find."""
    triple, processor = _MAC
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    code = llvm.parse_assembly(str(module))
    code.triple, code.data_layout = triple, str(machine.target_data)
    assembly = machine.emit_assembly(code)
    labels = set(re.findall(r"^(\S+):", assembly, re.MULTILINE))
    called = set(re.findall(r"^\s+bl?\s+(\S+)$", assembly, re.MULTILINE)) - labels
    foreign = {item.removeprefix("_") for item in called} - _C_LIBRARY
    assert not foreign, f"{name} calls {sorted(foreign)} on a Mac."
    assert f"_{symbol}" in labels, f"{name} has no entry on a Mac."


def kinds_of(signature):
    """The inverse of `loader._signature`."""
    parts = (kind.partition(":") for kind in signature)
    return tuple((np.dtype(element), int(rank)) if rank else element for element, _, rank in parts)


def main(signatures, host=None):
    def compile_here(name, symbol, signature):
        print(f"  {name}({', '.join(signature)})", flush=True)
        module = compiler.build_module(name, symbol, signature)
        if host:
            check_for_a_mac(name, symbol, module)
        return loader.target_machine().emit_object(module)

    if host:
        pose_as(loader._Host(*json.loads(host)))
    os.environ["NUMBA_CPU_FEATURES"] = loader._host().features
    sys.modules["scipy"] = None
    loader._compile = compile_here
    for name, signature in json.loads(Path(signatures).read_bytes()):
        loader._object_code(name, kinds_of(signature))


if __name__ == "__main__":
    main(*sys.argv[1:])
