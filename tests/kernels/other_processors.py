"""Compiles the CPU kernels for Arm, on Linux and on macOS. Nothing is run there.

python -m tests.kernels.other_processors [KERNEL ...]
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from benchmarks.measure import ROOT, checkout_environment

PROCESSORS = {"aarch64-unknown-linux-gnu": "generic", "arm64-apple-macosx13.0.0": "apple-m1"}
_C_LIBRARY = {"memcpy", "memmove", "memset", "bzero", "memset_pattern16"}
_MIXES = ("q8_0", "q4_0", "q4_k_s", "q6_k", "iq4_xs", "mxfp4_moe")


def called_kernels():
    """Those that the package names."""
    families = "|".join(path.stem for path in (ROOT / "kernels/lazyckpt_kernels/cpu").glob("*.py"))
    source = "".join(path.read_text() for path in (ROOT / "lazyckpt").rglob("*.py"))
    return set(re.findall(rf'"((?:{families})\.(?!\w*(?:weight|bias|json))\w+)"', source)) - {"dense.find_nan"}


def signatures():
    """One for each kernel: that of its first case, or else of a job that calls it."""
    from lazyckpt_kernels.cpu import loader
    from tests.kernels.cases import CASES, call

    found = {}
    run = loader.Kernel.__call__

    def recording(kernel, *arguments):
        found.setdefault(kernel._name, loader._signature(loader._kinds(arguments)))
        run(kernel, *arguments)

    with mock.patch.object(loader.Kernel, "__call__", recording), tempfile.TemporaryDirectory() as folder:
        for name, calls in CASES.items():
            call(loader.kernel(name), calls[0])
        with warnings.catch_warnings(action="ignore"):
            _run_other_kernels(Path(folder))
    return found


def _run_other_kernels(folder):
    from lazyckpt import Checkpoint
    from tests.support import computed, llama_tensors, write_checkpoint
    from tools.transformers_loading import save_tiny

    base = Checkpoint.open(write_checkpoint(folder / "base", *llama_tensors(hidden=256, layers=1)))
    tuned = base.fake_quantize("int4")
    tuned.verify(base)
    experts = Checkpoint.open(save_tiny("gpt_oss", folder / "experts"))
    experts = experts.with_config({"layer_types": ["sliding_attention", "full_attention"] * 2})
    for job in (
        *(base.fake_quantize(format) for format in (*_MIXES, "mlx")),
        *(
            experts.quantize("mxfp4").quantize("mxfp4_moe"),
            experts.quantize("mxfp4_moe"),
            experts.fake_quantize("int8"),
        ),
        base.fake_quantize("int4", method="gptq", calibration=[list(range(64))] * 2),
        *(tuned.merge(base, method=method) for method in ("linear", "slerp")),
        *(
            tuned.merge(base.fake_quantize("nf4"), method=method, base=base, density=0.5)
            for method in ("ties", "dare_ties")
        ),
    ):
        computed(job)


def faults(wanted):
    """For kernels by name, each with its signature."""
    # Left to itself, Numba would vectorise for this machine.
    settings = {"NUMBA_LOOP_VECTORIZE": "0", "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    environment = checkout_environment(settings)
    command = [sys.executable, "-m", __spec__.name, "--compile", json.dumps(wanted)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def _compile(name, signature):
    import llvmlite.binding as llvm

    from lazyckpt_kernels.cpu.compiler import build_module

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    portable = str(build_module(name, "entry", signature))
    for triple, processor in PROCESSORS.items():
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
        code = llvm.parse_assembly(portable)
        code.triple = triple
        code.data_layout = str(machine.target_data)
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(code, passes)
        assembly = machine.emit_assembly(code)
        labels = set(re.findall(r"^(\S+):", assembly, re.MULTILINE))
        called = set(re.findall(r"^\s+bl?\s+(\S+)$", assembly, re.MULTILINE)) - labels
        if foreign := {symbol.removeprefix("_") for symbol in called} - _C_LIBRARY:
            print(f"{name} calls {sorted(foreign)} on {triple}, which the linker may not find.")
        if not re.search(r"^_?entry:", assembly, re.MULTILINE):
            print(f"{name} has no entry on {triple}.")


def main(arguments):
    if arguments[:1] == ["--compile"]:
        for name, signature in json.loads(arguments[1]).items():
            _compile(name, signature)
        return 0
    known = signatures()
    names = arguments or sorted(called_kernels() | known.keys())
    found = [f"No job here calls {name}." for name in names if name not in known]
    found += faults({name: known[name] for name in names if name in known})
    print(*found, f"{len(names)} kernels, for {' and '.join(PROCESSORS)}: {len(found)} faults.", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
