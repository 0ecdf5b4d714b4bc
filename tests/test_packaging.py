import re
import subprocess
import sys
import tomllib
import zipfile

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint
from lazyckpt.errors import EXTRAS
from tests.support import assert_same_bits, computed, read_tensors

_SHIPPED = (".py", "py.typed", ".json", ".jsonl")


def test_messages_name_the_packages_of_each_extra():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"] == EXTRAS


def test_nothing_advises_installing_lazyckpt_from_an_index_that_lacks_it():
    files = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "lazyckpt").rglob("*.py")]
    assert [
        file.name for file in files if re.search(r"pip install ['\"]?lazyckpt(?![^\n]* @ )", file.read_text())
    ] == []


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(llama, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        packed = {name for name in wheel.namelist() if name.endswith(_SHIPPED)}
    packages = (ROOT / "lazyckpt", ROOT / "kernels" / "lazyckpt_kernels")
    sources = {path.relative_to(package.parent).as_posix() for package in packages for path in package.rglob("*")}
    assert packed == {name for name in sources if name.endswith(_SHIPPED)}

    command = [sys.executable, "-m", "lazyckpt", "convert", llama, tmp_path / "out", "--quantize", "fp8"]
    subprocess.run(command, cwd=tmp_path / "installed", check=True)
    assert_same_bits(read_tensors(tmp_path / "out"), computed(Checkpoint.open(llama).quantize("fp8")))
