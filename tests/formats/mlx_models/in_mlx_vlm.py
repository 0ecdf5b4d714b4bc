"""Runs folders in mlx-vlm, in a process of its own: `in_mlx_vlm.py FOLDER ...`.

Each folder has `inputs.npz`, and gains `logits.npy`, or else `error.txt`.
"""

import sys
import traceback
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_vlm.utils import load_model

mx.disable_compile()
for folder in map(Path, sys.argv[1:]):
    try:
        inputs = {name: mx.array(values) for name, values in np.load(folder / "inputs.npz").items()}
        logits = load_model(folder)(inputs.pop("input_ids"), inputs.pop("pixel_values"), mask=None, **inputs).logits
        np.save(folder / "logits.npy", np.array(logits[0]))
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())
