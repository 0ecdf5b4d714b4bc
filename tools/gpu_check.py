"""Proves the GPU path on this host, with its own Python and packages. It installs nothing, and needs no network.

python3 tools/gpu_check.py [FOLDER]

FOLDER is for the benchmark's scratch files.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_HAS_GPU = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"


def main(arguments: list[str]) -> int:
    search_path = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    for step in (
        ["-c", _HAS_GPU],
        ["-m", "pytest", "tests/engine/gpu/test_real_device.py", "-q", "-rs"],
        ["-m", "benchmarks.gpu", *arguments],
    ):
        if status := subprocess.call([sys.executable, *step], cwd=ROOT, env=environment):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
