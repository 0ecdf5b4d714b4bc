"""Checks the tensor list that transformers itself would save, for each model type. Nothing may be found wrong.

`python -m tests.loaders.transformers.true_tensors` tries every type in the table, and exits 1 on a false alarm.
"""

import json
import os
import sys
from types import SimpleNamespace

from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.dtypes import BFLOAT16
from lazyckpt.loaders.check import Check
from lazyckpt.model import ROOT, Model
from tools.transformers_table import model_types


def false_alarms(model_type: str) -> list[str]:
    from tools.transformers_facts import build, stored_tensors

    model = build(model_type)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    headers = {name: SimpleNamespace(shape=shape, dtype=BFLOAT16) for name, shape in shapes.items()}
    check = Check(Model({ROOT: as_stored(headers, config)}), "transformers")
    is_sound = check.loaders["transformers"] in ("loads", "unknown")
    return [] if is_sound and check.ok else [*check.contradictions, *check.causes["transformers"]]


def main() -> int:
    os.environ["HF_HUB_OFFLINE"] = "1"
    from tools.transformers_models import silence

    silence()
    tried = sys.argv[1:] or model_types()
    alarmed = 0
    for model_type in tried:
        if alarms := false_alarms(model_type):
            alarmed += 1
            print(model_type, *alarms, flush=True)
    print(f"{len(tried)} model types, {alarmed} with a false alarm.")
    return int(alarmed > 0)


if __name__ == "__main__":
    sys.exit(main())
