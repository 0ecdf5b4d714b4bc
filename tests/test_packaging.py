import subprocess
import sys
import zipfile

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint
from tests.support import assert_same_bits, computed, read_tensors


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(llama, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        packed = {name for name in wheel.namelist() if name.endswith((".py", "py.typed"))}
    packages = (ROOT / "lazyckpt", ROOT / "kernels" / "lazyckpt_kernels")
    sources = {path.relative_to(package.parent).as_posix() for package in packages for path in package.rglob("*")}
    assert packed == {name for name in sources if name.endswith((".py", "py.typed"))}

    command = [sys.executable, "-m", "lazyckpt", "convert", llama, tmp_path / "out", "--quantize", "fp8"]
    subprocess.run(command, cwd=tmp_path / "installed", check=True)
    assert_same_bits(read_tensors(tmp_path / "out"), computed(Checkpoint.open(llama).quantize("fp8")))
