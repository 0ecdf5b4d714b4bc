"""llama.cpp as an oracle: its library, its programs, its converter and its reader. `make setup` installs them."""

import atexit
import ctypes
import functools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measure import LLAMA_CPP

PREFIX = LLAMA_CPP / "prefix"
"""An optimised release, with its programs."""
NEWEST = LLAMA_CPP / "newest"
"""The library alone, built from the source. It knows more models, and is too slow for a real one."""
SOURCE = LLAMA_CPP / "source"


class LoadError(AssertionError):
    """llama.cpp failed on a file. The message is the end of its log."""


def _run(command, text=""):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), input=text.encode(), capture_output=True, env=environment)
    output, errors = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    assert done.returncode == 0, errors[-1500:]
    return output, errors


def run(program, *arguments):
    """Its standard output and error."""
    return _run([PREFIX / "bin" / f"llama-{program}", *arguments])


def planned_types(dense, mix, *options):
    """The type that llama-quantize would give each tensor, and whether it would then miss an imatrix."""
    log = run("quantize", "--dry-run", *options, dense, mix)[1]
    types = {}
    for found in re.finditer(r"^\[ *\d+/ *\d+\] +(\S+) .* type = +(\w+),(?:.*\((\w+)\)$)?", log, re.MULTILINE):
        types[found[1]] = (found[3] or found[2]).lower()
    return types, "require an imatrix" in log


@functools.cache
def _library(prefix):
    command = [sys.executable, "-P", Path(__file__).with_name("llama_cpp_library.py"), prefix]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, **pipes, text=True, env=environment)
    atexit.register(process.communicate)
    return process


def _ask(prefix, **request):
    library = _library(prefix)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"folder": folder, **request}), file=library.stdin, flush=True)
        if library.stdout.readline() != "0\n":
            raise LoadError(Path(folder, "log").read_text(errors="replace")[-1500:])
        return pickle.loads(Path(folder, "result").read_bytes())


def logits(path, ids, prefix=NEWEST, lora=None):
    return _ask(prefix, path=str(path), ids=list(ids), lora=lora and str(lora))


def draft_logits(path, ids):
    """For each multi-token layer, its logits from the main model's hidden state of each token, and the next token."""
    return _ask(NEWEST, path=str(path), ids=list(ids), drafts=True)


def image_embeddings(path, projector, pixels):
    """What libmtmd gives the language model for each tile of a picture, `[height, width, 3]` in bytes."""
    return _ask(NEWEST, path=str(path), projector=str(projector), pixels=pixels.tolist())


def token_ids(path, texts, prefix=NEWEST):
    return _ask(prefix, path=str(path), texts=list(texts))


@functools.cache
def gguf():
    """The Python package that comes with the converter."""
    sys.path += [str(SOURCE / "gguf-py"), str(SOURCE)]
    import gguf

    return gguf


def read(path):
    """The keys, and each tensor's type, shape and data."""
    reader = gguf().GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return keys, {each.name: (each.tensor_type.name, each.shape.tolist(), each.data) for each in reader.tensors}


def _gpt2_vocabulary(converter):
    from conversion.base import TextModel

    TextModel._set_vocab_gpt2(converter)
    if count := converter.hparams.get("type_vocab_size"):
        converter.gguf_writer.add_token_type_count(count)


def convert(folder, path, file_type="ALL_F32", *, multi_token=False):
    """It knows tokenizers by their hashes, so it is told that ours splits as GPT-2's does."""
    kind = gguf().LlamaFileType[file_type]
    import conversion

    converter = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    with (
        mock.patch.object(converter, "set_vocab", _gpt2_vocabulary),
        mock.patch.object(converter, "get_vocab_base_pre", return_value="gpt-2"),
        mock.patch.dict(gguf().TensorNameMap.block_mappings_cfg),  # One architecture's own names would stay in there.
        mock.patch.object(converter, "no_mtp", new=not multi_token, create=True),
    ):
        converter(folder, kind, path, eager=True).write()
    return path


def convert_projector(folder, path, file_type="ALL_F32"):
    kind = gguf().LlamaFileType[file_type]
    import conversion

    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    conversion.get_model_class(architecture, mmproj=True)(folder, kind, path, eager=True).write()
    return path


@functools.cache
def _ggml(prefix):
    return ctypes.CDLL(str(prefix / "lib/libggml-base.so"))


def _address(array):
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def quantize(kind, weights, importance=None, prefix=PREFIX):
    rows, columns = weights.shape
    number = gguf().GGMLQuantizationType[kind.upper()]
    block, size = gguf().GGML_QUANT_SIZES[number]
    out = np.zeros((rows, columns // block * size), np.uint8)
    sizes = map(ctypes.c_int64, (0, rows, columns))
    _ggml(prefix).ggml_quantize_chunk(int(number), _address(weights), _address(out), *sizes, _address(importance))
    return out


def dequantize(kind, blocks, shape):
    out = np.empty(shape, np.float32)
    function = getattr(_ggml(NEWEST), f"dequantize_row_{kind.replace('_k', '_K')}")
    function(_address(blocks), _address(out), ctypes.c_int64(out.size))
    return out
