"""Writes lazyckpt/architectures/vllm.json from vLLM itself: `python -m tools.vllm_table [--check]`.

Every class that vLLM registers has a record. Those of which a tiny model can be built and loaded on a CPU also say
where each stored matrix lands, which layers are quantized, and how experts may be stored.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import transformers

from lazyckpt.architectures.served import TABLE
from tests.loaders.vllm.models import MODELS, write_model
from tests.loaders.vllm.process import VllmProcess
from tests.loaders.vllm.shrunk import write_shrunk
from tests.support import read_config
from tools.transformers_models import silence

_STUDY = "tools.vllm_study"


def learn(vllm: VllmProcess, folders: Iterable[Path]) -> dict[str, dict]:
    """By class, what loading these tiny models shows. Several of one class add to each other."""
    records: dict[str, dict] = {}
    for folder in folders:
        (name,) = read_config(folder)["architectures"]
        record = vllm.call(_STUDY, "learned", folder)
        records[name] = _without_empty(_combined(records.get(name, {}), record))
    return records


def learn_from_defaults(vllm: VllmProcess, name: str, folder: Path) -> dict[str, dict]:
    """Tries a shrunk copy of transformers' default model of the class. Not all survive that, or load on a CPU."""
    try:
        return learn(vllm, [write_shrunk(name, folder)]) if hasattr(transformers, name) else {}
    except Exception as error:
        if not vllm.is_running:
            raise
        print(f"{name} was not learned: {str(error).strip().splitlines()[-1:]}", file=sys.stderr)
        return {}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _combined(first: dict, second: dict) -> dict:
    layers = list(first.get("layers", []))
    seen = {source for layer in layers for source in _sources(layer)}
    layers += [layer for layer in second["layers"] if seen.isdisjoint(_sources(layer))]
    return second | first | {"layers": layers}


def _sources(layer: dict) -> list[str]:
    return layer.get("sources", [layer["name"]])


def _without_empty(record: dict) -> dict:
    return {key: value for key, value in sorted(record.items()) if value}


def table(vllm: VllmProcess, scratch: Path) -> dict:
    records = {name: _without_empty(vllm.call(_STUDY, "declared", name)) for name in vllm.call(_STUDY, "class_names")}
    learned = learn(vllm, (write_model(name, scratch / name) for name in MODELS))
    for name in sorted(records.keys() - learned.keys()):
        learned |= learn_from_defaults(vllm, name, scratch / "shrunk")
    records |= learned
    return vllm.call(_STUDY, "facts") | _without_repeats(records)


def _without_repeats(records: dict[str, dict]) -> dict:
    """Replaces each record that an earlier class has too by that class's name."""
    first_with: dict[str, str] = {}
    short = {}
    for name, record in sorted(records.items()):
        first = first_with.setdefault(json.dumps(record), name)
        short[name] = first if record and first != name else record
    return short


def as_text(entries: dict) -> str:
    """JSON in which each outermost key starts a line, as the reader needs, and each layer or rule has a line."""
    lines = [f"{json.dumps(key)}: {_value_text(value)}" for key, value in entries.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _value_text(value: object) -> str:
    if not isinstance(value, dict) or "layers" not in value:
        return json.dumps(value)
    fields = []
    for key, field in value.items():
        text = json.dumps(field)
        if key in ("layers", "renames"):
            text = "[\n  " + ",\n  ".join(json.dumps(item, separators=(",", ":")) for item in field) + "]"
        fields.append(f"{json.dumps(key)}: {text}")
    return "{\n " + ",\n ".join(fields) + "}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the table is stale")
    arguments = parser.parse_args()
    silence()
    with VllmProcess() as vllm, tempfile.TemporaryDirectory() as scratch:
        text = as_text(table(vllm, Path(scratch)))
    if not arguments.check:
        TABLE.write_text(text)
    elif text != TABLE.read_text():
        print(f"{TABLE.name} is stale: run python -m tools.vllm_table.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
