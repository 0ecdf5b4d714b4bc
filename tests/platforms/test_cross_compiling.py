import json
import subprocess
import sys

import llvmlite

from benchmarks.measure import checkout_environment

_ELF_MACHINE = slice(32 + 18, 32 + 20)  # After the cache's checksum.
_AARCH64 = 183


def test_kernels_with_vector_code_compile_for_arm(tmp_path):
    """`make arm` compiles them all, and runs them."""
    sample = [
        ("fp4.decode_nv", ["uint8:1", "uint8:1", "float32:1", "int", "uint16:1"]),
        ("affine.encode", ["uint16:1", "int", "uint8:1", "uint16:1", "uint16:1", "int32:1"]),
    ]
    (tmp_path / "sample.json").write_text(json.dumps(sample))
    host = json.dumps([llvmlite.__version__, "aarch64-unknown-linux-gnu", "generic", ""])
    command = [sys.executable, "-m", "tests.platforms.compiling", tmp_path / "sample.json", host]
    subprocess.run(command, env=checkout_environment({"LAZYCKPT_KERNEL_CACHE": str(tmp_path)}), check=True)
    machines = [int.from_bytes(path.read_bytes()[_ELF_MACHINE], "little") for path in tmp_path.glob("*.o")]
    assert machines == [_AARCH64] * len(sample)
