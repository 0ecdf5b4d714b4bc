"""What vLLM really does with a folder. For vLLM's process only."""

import functools
import gc
import traceback

from tests.loaders.vllm import on_cpu
from tests.loaders.vllm.held import held_values

# Decoding to bfloat16 rounds by up to 2**-8.
_FROM_DECODED = 5e-3
# Four-bit formats are about 0.12 off, and a weight in the wrong place is 1 or more off.
_FROM_SOURCE = 0.25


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


def _described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} in {place.name}: {message}"
