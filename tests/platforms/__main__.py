"""Runs the kernels and the guarantees' core tests on an emulated machine, and compares bytes with this one.

python -m tests.platforms arm|windows FOLDER [PYTEST OPTION ...]

FOLDER is where a script of tools/emulation has set the machine up. Its compiled kernels are kept there too.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import ROOT, checkout_environment
from tests.platforms import reference

CHECKS = {"arm": ["kernels", "guarantees"], "windows": ["kernels", "guarantees", "hub", "windows"]}
_DESCRIBE_HOST = "import json; from lazyckpt_kernels.cpu import loader; print(json.dumps(loader._host()))"


class Machine:
    """An emulated machine's Python, which imports this checkout."""

    def __init__(self, name, folder, scratch):
        self.is_windows = name == "windows"
        self._python = folder / "python"
        self._environment = checkout_environment(
            {
                "PYTHONPATH": (";" if self.is_windows else ":").join(map(self.path, (ROOT, ROOT / "kernels"))),
                "LAZYCKPT_KERNEL_CACHE": self.path(folder / "kernels"),
                "LAZYCKPT_REFERENCE": self.path(scratch / "reference"),
                "XDG_CACHE_HOME": self.path(scratch / "cache"),
                "HF_HOME": self.path(scratch / "huggingface"),
                "HF_HUB_OFFLINE": "1",
                "OPENBLAS_NUM_THREADS": "1",
            }
        )

    def path(self, path):
        """A path of this machine, as the emulated one names it."""
        return f"Z:{path}".replace("/", "\\") if self.is_windows else str(path)

    def lines(self, *arguments):
        """Runs Python, and yields its output. Under Wine it does not start on a file or the null device."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [self._python, "-u", *arguments]
        with subprocess.Popen(command, env=self._environment, cwd=ROOT, text=True, errors="replace", **pipes) as child:
            yield from child.stdout
        if child.returncode:
            raise SystemExit(child.returncode)

    def run(self, *arguments):
        for line in self.lines(*arguments):
            print(line, end="", flush=True)


def main(name, folder, *options):
    folder = Path(folder).absolute()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        machine = Machine(name, folder, scratch)
        print("Running the kernels and the jobs on this machine.", flush=True)
        signatures = scratch / "signatures.json"
        signatures.write_text(json.dumps(reference.write(scratch / "reference")))

        print(f"Compiling the kernels that {folder / 'kernels'} lacks.", flush=True)
        compiling = ["-m", "tests.platforms.compiling", machine.path(signatures)]
        if machine.is_windows:
            machine.run(*compiling)
        else:  # Under QEMU it would take hours.
            *_, host = machine.lines("-c", _DESCRIBE_HOST)
            environment = checkout_environment({"LAZYCKPT_KERNEL_CACHE": str(folder / "kernels")})
            subprocess.run([sys.executable, *compiling, host], env=environment, check=True)

        files = [f"tests/platforms/check_{checks}.py" for checks in CHECKS[name]]
        settings = [
            "--noconftest",
            "-p",
            "no:cacheprovider",
            "-p",
            "tests.storage.hub.conftest",
            f"--basetemp={machine.path(scratch / 'tests')}",
        ]
        try:
            machine.run("-m", "pytest", "-q", *settings, *files, *options)
        finally:
            if machine.is_windows:  # So that nothing outlives the command.
                subprocess.run(["wineserver", "--wait"], env=checkout_environment({"WINEPREFIX": str(folder / "wine")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
