"""Ollama as an oracle: a server on loopback that knows only local files. `make sweep` installs it."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request

from benchmarks.measure import ROOT

PROGRAM = ROOT / ".venv-ollama" / "bin" / "ollama"


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._host = f"127.0.0.1:{free.getsockname()[1]}"
        self._home = home
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self._host}
        self._environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": "512"}

    @contextlib.contextmanager
    def serving(self):
        with (self._home / "log").open("w") as log:
            server = subprocess.Popen([PROGRAM, "serve"], env=self._environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while self._run("list").returncode:
                assert server.poll() is None and time.monotonic() < deadline, (self._home / "log").read_text()
                time.sleep(0.2)
            yield self
        finally:
            server.terminate()
            server.wait()

    def _run(self, *words):
        return subprocess.run([PROGRAM, *words], env=self._environment, capture_output=True, text=True)

    def create(self, name, source, template=None):
        """Imports a GGUF, or converts a transformers folder. Returns the path of the GGUF that Ollama keeps."""
        (self._home / "Modelfile").write_text(f"FROM {source}\n" + (f'TEMPLATE """{template}"""\n' if template else ""))
        done = self._run("create", name, "-f", self._home / "Modelfile")
        assert done.returncode == 0, done.stderr[-500:]
        (manifest,) = (self._home / ".ollama/models/manifests").glob(f"*/library/{name}/latest")
        layers = json.loads(manifest.read_text())["layers"]
        digest = next(layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
        return self._home / ".ollama/models/blobs" / digest.replace(":", "-")

    def chat(self, name, question):
        """The answer, and why it ended: `stop` or `length`."""
        request = {"model": name, "messages": [{"role": "user", "content": question}], "stream": False}
        request["options"] = {"temperature": 0, "num_predict": 200, "num_thread": 2}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._host}/api/chat", json.dumps(request).encode(), timeout=300) as response:
            answer = json.load(response)
        return answer["message"]["content"], answer["done_reason"]
