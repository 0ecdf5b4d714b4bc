import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import triton.language as tl

from benchmarks.measure import ROOT, checkout_environment
from lazyckpt.errors import EXTRAS
from lazyckpt_kernels import cpu, gpu
from lazyckpt_kernels.gpu import ggml_search
from lazyckpt_kernels.gpu.launching import jit
from tests.kernels.cases import CASES, F16, F32, FLAG, assert_like_cpu, call, ggml_k_call, k_blocks, normal, stored
from tests.kernels.triton_modes import TARGETS, compiled_for, interpreted

pytestmark = pytest.mark.triton

CPU_ONLY = {
    *("affine.encode", "affine.decode"),  # MLX is for Macs, which Triton does not serve.
    "compare.rows",  # verify runs on the CPU.
    "dense.transpose",  # The CPU's own way to permute; a GPU uses torch's copy.
    # Merging models is bound by reading them, and its nodes look at their statistics on the host.
    *(f"merge.{name}" for name in ("blend", "add_products", "count_magnitudes", "count_equal")),
    *(f"merge.{name}" for name in ("trim", "add_drawn", "draw", "combine")),
    *(f"merge.{name}" for name in ("add_delta_products", "add_kept", "rank_keys", "draw_by_rank")),
}
CPU_ONLY_FAMILIES = ("ggml_", "mlx_")  # But for the K types' encoders, a job with these runs on the CPU.
NAMES = sorted(gpu.TWINS)
SLOW_TO_COMPILE = [name for name in NAMES if name.startswith("ggml_k.")]


def cpu_kernels():
    for path in Path(cpu.__file__).parent.glob("*.py"):
        for item in ast.parse(path.read_text()).body:
            if isinstance(item, ast.FunctionDef) and "jit" in map(ast.unparse, item.decorator_list):
                yield f"{path.stem}.{item.name}", [argument.arg for argument in item.args.args]


def test_every_cpu_kernel_has_a_twin_with_its_arguments_or_is_listed():
    kernels = {name: arguments for name, arguments in cpu_kernels() if "._" not in name}
    kernels = {
        name: arguments
        for name, arguments in kernels.items()
        if name in gpu.TWINS or not name.startswith(CPU_ONLY_FAMILIES)
    }
    assert kernels.keys() - CPU_ONLY == gpu.TWINS == CASES.keys()
    for name in NAMES:
        assert list(inspect.signature(gpu.kernel(name)).parameters) == kernels[name], name


@pytest.mark.parametrize("name", NAMES)
def test_the_interpreter_gives_the_cpus_bits(name):
    with interpreted():
        assert_like_cpu(name, gpu.kernel(name), "cpu")


def test_a_gpus_nan_rounds_to_zero_as_a_cpus_does():
    """ggml rounds by a float's lowest bits, and zero times infinity has all of them set on an NVIDIA GPU."""
    values = torch.tensor([0x7FFFFFFF, -0x400000], dtype=torch.int32).view(torch.float32)
    out = torch.ones(2, dtype=torch.int32)
    with interpreted():
        _rounding[(1,)](values, out)
    assert out.tolist() == [0, 0]


@jit
def _rounding(values, out):
    tl.store(out + tl.arange(0, 2), ggml_search.nearest_integer(tl.load(values + tl.arange(0, 2))))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_thousands_of_k_blocks_have_the_cpus_bits(kind, is_weighted, monkeypatch):
    monkeypatch.setattr("lazyckpt_kernels.gpu.ggml_k.LANES", 1 << 15)  # The interpreter's time goes by programs.
    importance = np.exp(normal((1024 * is_weighted,), F32, 3.0))
    name, *arguments = ggml_k_call(kind, k_blocks(2048), importance)
    monkeypatch.setitem(CASES, name, [arguments])
    test_the_interpreter_gives_the_cpus_bits(name)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("last", "expected"), [(np.nan, 1), (-np.nan, 1), (np.inf, 0)])
def test_find_nan(dtype, last, expected):
    found = torch.zeros(1, dtype=torch.int32)
    with interpreted():
        gpu.kernel("dense.find_nan")(torch.from_numpy(stored([*[1.0] * 5000, last], dtype)), found)
    assert found.item() == expected


def check_code(name, kernel):
    # An offset that grows with the program's number is widened before anything multiplies it.
    source = kernel.asm["ttir"]
    for number in re.findall(r"(%\w+) = tt\.get_program_id", source):
        assert not re.search(rf"arith\.(muli|shli) [^:]*{number}\b[^:]*: i32", source), "a 32-bit offset"
    if "ptx" not in kernel.asm:
        assert kernel.asm["hsaco"] and "v_mfma" not in kernel.asm["amdgcn"]
        # Widening inside a product is exact, provided that what is added is a negative zero.
        mixed = re.findall(r"v_(?:fma|mad)_mix.*", kernel.asm["amdgcn"])
        assert all("mix_f32" in line and "neg(0)" in line for line in mixed), "a product is fused with its cast"
        assert ".amdhsa_float_denorm_mode_32 3" in kernel.asm["amdgcn"], "subnormals are flushed"
        return
    assert kernel.asm["cubin"]
    code = re.sub(r"//.*|^\s*\..*", "", kernel.asm["ptx"], flags=re.MULTILINE)  # Without comments and directives.
    instructions = set(re.findall(r"(?<![%\w.])[a-z]\w*(?:\.[\w:]+)+", code))
    assert any(item.startswith(("st.global", "atom.", "red.")) for item in instructions)
    assert not [item for item in instructions if re.search(r"approx|div\.full|ftz|tf32|mma", item)]
    fused = {item for item in instructions if re.match(r"(fma|mad)\..*f(16|32|64)", item)}
    assert fused == ({"fma.rn.f32"} if name == "lora.merge" else set())
    # ptxas may still fuse a product and a sum that name no rounding.
    assert not [item for item in instructions if re.fullmatch(r"(mul|add|sub)\.f(32|64)", item)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [*NAMES, "dense.find_nan"])
def test_compiles_to_exact_arithmetic(name, target):
    calls = CASES.get(name, [[stored([0.0] * 32, F16), FLAG]])
    # To save time, the other targets get the first call and the first in float16, which has its own instructions.
    halves = [arguments for arguments in calls if any(getattr(item, "dtype", None) == F16 for item in arguments)]
    on_sm_80 = calls[:3] if name in SLOW_TO_COMPILE else calls
    compile_and_check(name, on_sm_80 if target == "sm_80" else calls[:1] + halves[:1], target)


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SLOW_TO_COMPILE)
def test_every_k_type_compiles_to_exact_arithmetic(name, target):
    compile_and_check(name, CASES[name], target)


def compile_and_check(name, calls, target):
    with compiled_for(target) as kernels:
        for arguments in calls:
            call(gpu.kernel(name), arguments, "cpu")
    assert kernels
    for kernel in kernels:
        check_code(name, kernel)


def test_every_kernel_compiles_under_the_oldest_triton_that_is_allowed():
    script = """
import triton
from tests.kernels import test_kernels as tests
for name in tests.NAMES:
    tests.test_compiles_to_exact_arithmetic(name, "sm_90")
print(f"triton>={triton.__version__.rpartition('.')[0]}")
"""
    search_path = os.pathsep.join(map(str, [ROOT / ".venv-triton", ROOT, ROOT / "kernels"]))
    environment = checkout_environment({"PYTHONPATH": search_path})
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert child.stdout.strip() in EXTRAS["gpu"], child.stderr[-3000:]


@jit
def _careless(values, out):
    index = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    tl.store(out + index, tl.load(values + index) / tl.load(out + index))


@jit
def _fusing(values, out):
    index = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    tl.store(out + index, tl.load(values + index) * 3 + tl.load(out + index))


@jit
def _multiplying(values, out):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + index, tl.dot(tl.load(values + index), tl.load(out + index)))


@jit
def _narrow(values, out):
    index = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + index, tl.load(values + index))


@pytest.mark.parametrize(
    ("program", "complaint"),
    [(_careless, "div.full"), (_fusing, "fma.rn"), (_multiplying, "tf32"), (_narrow, "32-bit offset")],
    ids=["division", "fma", "tf32", "offset"],
)
def test_the_check_of_compiled_code_finds_each_fault(program, complaint):
    with compiled_for("sm_80") as kernels:
        program[(1,)](torch.zeros(256), torch.zeros(256), enable_fp_fusion=True)
    with pytest.raises(AssertionError, match=complaint):
        check_code("", kernels[0])
