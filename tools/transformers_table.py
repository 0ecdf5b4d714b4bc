"""Writes `lazyckpt/architectures/transformers.json` from the installed transformers. It takes about five minutes.

What `tools.transformers_trials` learned by loading is kept.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from lazyckpt.architectures.transformers_table import TABLE, facts_of

LEARNED = ("tried", "unreadable")

Table = dict[str, dict[str, Any]]


def read_table() -> Table:
    return json.loads(TABLE.read_text())


def model_types() -> list[str]:
    """The model types that start a line of the table, which is where `facts_of` looks for them."""
    return [line.split('"', 2)[1] for line in TABLE.read_text().splitlines() if line.startswith('"')]


def write_table(table: Mapping[str, Mapping[str, Any]]) -> None:
    lines = [f'"{name}":{json.dumps(table[name], separators=(",", ":"))}' for name in sorted(table)]
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    facts_of.cache_clear()


def generated(model_types: Iterable[str], old: Table) -> Table:
    """A line for each of the model types that builds."""
    from tools import transformers_facts

    table = {}
    for model_type in model_types:
        if (model := transformers_facts.build(model_type)) is not None:
            learned = {key: value for key, value in old.get(model_type, {}).items() if key in LEARNED}
            table[model_type] = transformers_facts.facts_of(model_type, model) | learned
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these model types")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the table is stale")
    arguments = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the Hub.
    import transformers

    from tools.transformers_models import silence

    silence()
    old = read_table()
    others = {name: line for name, line in old.items() if arguments.types and name not in arguments.types}
    new = others | generated(arguments.types or list(transformers.CONFIG_MAPPING.keys()), old)
    changed = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    print(f"{len(new)} model types, of which {len(changed)} changed.", *changed)
    if arguments.check:
        return int(bool(changed))
    write_table(new)
    return 0


if __name__ == "__main__":
    sys.exit(main())
