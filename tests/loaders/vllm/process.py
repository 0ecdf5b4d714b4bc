"""Calls functions in a process that can import vLLM, which takes long to start and changes torch as it does."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKAGES = ROOT / ".venv-vllm"

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_PLUGINS": "",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",
    # Nothing leaves the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class VllmProcess:
    """A context manager. Arguments and results travel as JSON, and paths as text."""

    def __enter__(self):
        if not (PACKAGES / "vllm").is_dir():
            raise RuntimeError(f"vLLM is missing from {PACKAGES}: run `make setup`.")
        self._log = tempfile.TemporaryFile("w+")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": str(PACKAGES)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
        self._log.close()

    @property
    def is_running(self):
        return self._process.poll() is None

    def call(self, module, function, *arguments):
        print(json.dumps([module, function, arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._process.wait()
            self._log.seek(0)
            raise RuntimeError(f"vLLM's process ended:\n{self._log.read()[-4000:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]


def _serve():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM prints as it works.
    for line in sys.stdin:
        module, function, arguments = json.loads(line)
        try:
            reply = {"result": getattr(importlib.import_module(module), function)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    _serve()
