"""Calls libllama for each line of JSON that it reads, in a process of its own, since the library aborts on some files.

python llama_cpp_library.py PREFIX < {"folder": ..., "path": ..., "ids": [...]}, or "texts" in place of "ids",
or "projector" and "pixels". With "drafts", it runs the multi-token layers.

It leaves `result` and the library's `log` in the folder, and answers with the exit status.
"""

import ctypes
import functools
import json
import os
import pickle
import re
import sys
import traceback
from ctypes import c_bool, c_int32, c_void_p
from pathlib import Path

import numpy as np

PREFIX = Path(sys.argv[1])
HEADER = re.sub(r"//.*", "", (PREFIX / "include/llama.h").read_text())
LIBRARY = ctypes.CDLL(str(PREFIX / "lib/libllama.so"))
TYPES = {"bool": c_bool, "float": ctypes.c_float, "size_t": ctypes.c_size_t}


@functools.cache
def structure(name):
    """Its fields change from release to release, so they are taken from the header."""
    body = HEADER.partition(f"struct {name} {{")[2].partition("}")[0]
    fields = []
    for declared, field in re.findall(r"([\w\s*]+?)(\w+)\s*;", body):
        is_pointer = "*" in declared or "callback" in declared
        fields.append((field, c_void_p if is_pointer else TYPES.get(declared.strip(), c_int32)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def call(name, *arguments, gives=c_int32):
    function = getattr(LIBRARY, f"llama_{name}")
    function.restype = gives
    return function(*arguments)


def handle(name, *arguments):
    address = call(name, *arguments, gives=c_void_p)
    if not address:
        raise RuntimeError(f"llama_{name} failed")
    return c_void_p(address)


def tokenize(vocabulary, text):
    data = text.encode()
    ids = np.zeros(3 * len(data) + 8, np.int32)
    add_special = parse_special = True
    count = call(
        "tokenize", vocabulary, data, len(data), c_void_p(ids.ctypes.data), len(ids), add_special, parse_special
    )
    return ids[:count].tolist()


def exact_settings(ids):
    """A context's settings with a float32 cache, and no flash attention, which rounds to float16."""
    settings = call("context_default_params", gives=structure("llama_context_params"))
    settings.n_ctx = 256
    settings.n_batch = settings.n_ubatch = max(64, len(ids))
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = settings.flash_attn_type = 0
    return settings


def decode(context, ids, states=None):
    tokens = np.array(ids, np.int32)
    wanted = np.ones(len(ids), np.int8)
    batch = structure("llama_batch")(
        n_tokens=len(ids), token=tokens.ctypes.data, logits=wanted.ctypes.data, embd=states
    )
    if call("decode", context, batch):
        raise RuntimeError("llama_decode failed")


def draft_logits(model, vocabulary, ids):
    """As common/speculative.cpp drives the layers. The functions for that are C++, so their names are mangled."""
    main = handle("init_from_model", model, exact_settings(ids))
    LIBRARY["_Z26llama_set_embeddings_nextnP13llama_contextbb"](main, 1, 0)
    decode(main, ids)
    hidden_states = LIBRARY["_Z26llama_get_embeddings_nextnP13llama_context"]
    hidden_states.restype = c_void_p
    found = []
    for layer in range(call("model_n_layer_nextn", model)):
        settings = exact_settings(ids)
        settings.ctx_type = 1  # LLAMA_CONTEXT_TYPE_MTP
        context = handle("init_from_model", model, settings)
        LIBRARY["_Z28llama_set_nextn_layer_offsetP13llama_contexti"](context, layer)
        decode(context, ids[1:], hidden_states(main))
        values = call("get_logits", context, gives=ctypes.POINTER(ctypes.c_float))
        found.append(np.ctypeslib.as_array(values, (len(ids) - 1, call("vocab_n_tokens", vocabulary))))
    return found


def logits(model, vocabulary, ids, lora):
    """For the ids within the model's context."""
    ids = ids[: call("model_n_ctx_train", model)]
    settings = exact_settings(ids)
    architecture = ctypes.create_string_buffer(64)
    call("model_meta_val_str", model, b"general.architecture", architecture, ctypes.c_size_t(len(architecture)))
    if architecture.value == b"minimax-m3":  # Without flash attention, llama.cpp passes over its indexer.
        settings.flash_attn_type = 1
    is_encoder = architecture.value.endswith(b"bert")
    if is_encoder:  # It has no logits, so each token's hidden state is returned.
        settings.embeddings, settings.pooling_type = True, 0
    context = handle("init_from_model", model, settings)
    if lora:
        adapters = (c_void_p * 1)(handle("adapter_lora_init", model, lora.encode()))
        call("set_adapters_lora", context, adapters, ctypes.c_size_t(1), (ctypes.c_float * 1)(1.0))
    decode(context, ids)
    if is_encoder:
        states = call("get_embeddings", context, gives=ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(states, (len(ids), call("model_n_embd", model)))
    values = call("get_logits", context, gives=ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(values, (len(ids), call("vocab_n_tokens", vocabulary)))


class ProjectorSettings(ctypes.Structure):
    """`mtmd_context_params`, as the source that NEWEST is built from declares it."""

    _fields_ = (
        *(("use_gpu", c_bool), ("device", c_void_p), ("print_timings", c_bool), ("n_threads", c_int32)),
        *(("image_marker", c_void_p), ("media_marker", c_void_p), ("flash_attn_type", c_int32), ("warmup", c_bool)),
        *(("image_min_tokens", c_int32), ("image_max_tokens", c_int32), ("cb_eval", c_void_p)),
        *(("cb_eval_user_data", c_void_p), ("batch_max_tokens", c_int32), ("progress_callback", c_void_p)),
        ("progress_callback_user_data", c_void_p),
    )


class Prompt(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char_p), ("length", ctypes.c_size_t), ("add_special", c_bool), ("parse", c_bool))


def image_embeddings(model, projector, pixels):
    """With one token as the least, so that a small picture is not enlarged."""
    library = ctypes.CDLL(str(PREFIX / "lib/libmtmd.so"))

    def mtmd(name, *arguments, gives=c_void_p):
        function = getattr(library, f"mtmd_{name}")
        function.restype = gives
        result = function(*arguments)
        return c_void_p(result) if gives is c_void_p else result

    settings = mtmd("context_params_default", gives=ProjectorSettings)
    settings.use_gpu = settings.warmup = False
    settings.n_threads = settings.image_min_tokens = 1
    settings.image_max_tokens = 4096
    settings.flash_attn_type = 0
    context = mtmd("init_from_file", projector.encode(), model, settings)
    if not context:
        raise RuntimeError("mtmd_init_from_file failed")
    bitmap = mtmd("bitmap_init", pixels.shape[1], pixels.shape[0], pixels.tobytes())
    marker = mtmd("default_marker", gives=ctypes.c_char_p)
    chunks = mtmd("input_chunks_init")
    prompt = ctypes.byref(Prompt(marker, len(marker), add_special=False, parse=True))
    if mtmd("tokenize", context, chunks, prompt, ctypes.byref(bitmap), ctypes.c_size_t(1), gives=c_int32):
        raise RuntimeError("mtmd_tokenize failed")
    tiles = []
    for index in range(mtmd("input_chunks_size", chunks, gives=ctypes.c_size_t)):
        chunk = mtmd("input_chunks_get", chunks, ctypes.c_size_t(index))
        if mtmd("input_chunk_get_tokens_image", chunk):
            if mtmd("encode_chunk", context, chunk, gives=c_int32):
                raise RuntimeError("mtmd_encode_chunk failed")
            shape = mtmd("input_chunk_get_n_tokens", chunk, gives=ctypes.c_size_t), call("model_n_embd_inp", model)
            values = mtmd("get_output_embd", context, gives=ctypes.POINTER(ctypes.c_float))
            tiles.append(np.ctypeslib.as_array(values, shape).copy())
    return tiles


def answer(request):
    settings = call("model_default_params", gives=structure("llama_model_params"))
    settings.n_gpu_layers = 0
    settings.check_tensors = True
    settings.vocab_only = "texts" in request
    settings.load_mtp = "drafts" in request
    model = handle("model_load_from_file", request["path"].encode(), settings)
    vocabulary = handle("model_get_vocab", model)
    if "projector" in request:
        return image_embeddings(model, request["projector"], np.array(request["pixels"], np.uint8))
    if "drafts" in request:
        return draft_logits(model, vocabulary, request["ids"])
    if "texts" in request:
        return [tokenize(vocabulary, text) for text in request["texts"]]
    return logits(model, vocabulary, request["ids"], request.get("lora"))


def serve(request):
    folder = Path(request["folder"])
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        (folder / "result").write_bytes(pickle.dumps(answer(request)))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


call("backend_init")
for line in sys.stdin:
    child = os.fork() or serve(json.loads(line))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
