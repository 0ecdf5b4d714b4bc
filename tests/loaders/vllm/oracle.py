"""What vLLM really does with a folder. For vLLM's process only."""

import functools
import gc
import traceback

from tests.loaders.vllm import on_cpu
from tests.loaders.vllm.held import held_values
from tests.support import read_tensors

# Decoding to bfloat16 rounds by up to 2**-8.
_FROM_DECODED = 5e-3
# Four-bit formats are about 0.12 off, and a weight in the wrong place is 1 or more off.
_FROM_SOURCE = 0.25
_INPUT_SCALE = "input_global_scale"


def outcome(folder, decoded, source):
    """Loads `folder`, and compares every parameter with what vLLM makes of two dense folders.

    `decoded` is its dequantized twin. `source` is what it was made from, and shows a weight that both quantizing and
    dequantizing put in the wrong place.
    """
    gc.collect()
    try:
        model = on_cpu.load(folder)
    except Exception as error:
        return {"outcome": "fails", "cause": _described(error), "quantized": []}
    values, quantized = held_values(model)
    faults = _faults(values, _dense_values(decoded), _FROM_DECODED)
    faults = faults or _faults(values, _source_values(source), _FROM_SOURCE)
    faults = faults or _faults_of_input_scales(values, folder)
    return {"outcome": "loads wrongly" if faults else "loads", "cause": "; ".join(faults[:3]), "quantized": quantized}


def _dense_values(folder):
    values, _ = held_values(on_cpu.load(folder))
    return values


_source_values = functools.lru_cache(maxsize=1)(_dense_values)


def _faults(values, reference, tolerance):
    faults = []
    for name, expected in reference.items():
        if expected.isnan().any():  # No checkpoint fills it.
            continue
        found = values.get(name)
        if found is None or found.shape != expected.shape:
            faults.append(f"{name} is missing or misshapen")
        elif found.isnan().any():
            faults.append(f"{name} is unfilled")
        elif (found - expected).norm() > tolerance * expected.norm():
            faults.append(f"{name} is {(found - expected).norm() / expected.norm():.1%} off")
    return faults


def _faults_of_input_scales(values, folder):
    """Dense folders have none to compare with. vLLM keeps one for a joined layer, so its parts' must be equal."""
    stored = {tensor.item() for name, tensor in read_tensors(folder).items() if name.endswith(_INPUT_SCALE)}
    if not stored:
        return []
    held = {name: value for name, value in values.items() if name.endswith(_INPUT_SCALE)}
    faults = [f"{name} differs between joined parts" for name, value in held.items() if not _is_shared(name, value)]
    if {scale for value in held.values() for scale in value.flatten().tolist()} != stored:
        faults.append("the input scales are not those of the file")
    return faults


def _is_shared(name, scales):
    return ".w2_" in name or (scales == scales[..., :1]).all()


def _described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} in {place.name}: {message}"


def head_in_use(folder):
    """The first weight of the matrix with which vLLM computes logits, or why it fails to load the folder."""
    try:
        model = on_cpu.load(folder)
    except Exception as error:
        return _described(error)
    model.logits_processor.forward = lambda head, *_, **__: head.weight[0, 0].item()
    return model.compute_logits(None)
