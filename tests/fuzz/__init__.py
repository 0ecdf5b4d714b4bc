"""Feeds damaged files to each parser that lazyckpt has of its own. Only `LazyCkptError` may escape.

    python -m tests.fuzz --list
    python -m tests.fuzz TARGET [--seconds 600] [--seed N]

Each `targets_*.py` here has `TARGETS`, a dict from name to `Target`.
"""

import importlib
import json
import pkgutil
import random
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from lazyckpt import LazyCkptError

NUMBERS = [0, 1, -1, 2, 3, 7, 8, 127, 128, 255, 256, 65535, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64, 10**30]
VALUES = [
    None,
    True,
    False,
    "",
    "x",
    "..",
    "/",
    "\0",
    "\ud800",
    "re:(",
    0.5,
    1e999,
    [],
    {},
    [[]],
    [None],
    {"": None},
    *NUMBERS,
]


@dataclass(frozen=True)
class Target:
    seeds: Callable
    """Given a scratch folder, returns valid inputs as bytes."""
    run: Callable
    """Given the scratch folder and one input, parses it and reads what it describes."""
    mutate: Callable | None = None
    """Given an input and a `random.Random`, damages it while keeping its outer structure. Used half the time."""


def all_targets():
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name.startswith("targets_")]
    return {
        name: target
        for module in names
        for name, target in importlib.import_module(f"{__name__}.{module}").TARGETS.items()
    }


def mutate_bytes(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 1, 2, 4, 8])):
        at, length = generator.randrange(len(data) + 1), generator.choice([1, 1, 2, 4, 8, 32])
        kind = generator.randrange(8)
        if kind <= 1:
            data[at : at + 1] = generator.randbytes(1)
        elif kind == 2:
            data[at : at + length] = (generator.choice(NUMBERS) % 256**length).to_bytes(length, "little")
        elif kind == 3:
            del data[at : at + length]
        elif kind == 4:
            source = generator.randrange(len(data) + 1)
            data[at : at + generator.choice([0, length])] = data[source : source + length]
        elif kind == 5 and (number := re.compile(rb"\d+").search(data, at)):
            data[number.start() : number.end()] = str(generator.choice(NUMBERS)).encode()
        elif kind == 6 and at < len(data):
            data[at] = (data[at] + generator.choice([-1, 1])) % 256
        elif generator.random() < 0.2:
            del data[at:]
    return bytes(data)


def mutate_value(value, generator):
    """Replaces, removes, renames or swaps one thing somewhere in a JSON value."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.05:
        near = [value + 1, value - 1, value * 2] if type(value) is int else []
        return generator.choice(near if near and generator.random() < 0.5 else VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    value, key, roll = value.copy(), generator.choice(keys), generator.random()
    if roll < 0.08:
        del value[key]
    elif roll < 0.16:
        value[key] = value[generator.choice(keys)]
    elif roll < 0.22 and isinstance(value, dict):
        value[mutate_bytes(key.encode(errors="replace"), generator).decode(errors="replace")] = value.pop(key)
    else:
        value[key] = mutate_value(value[key], generator)
    return value


def mutate_json(data, generator):
    return json.dumps(mutate_value(json.loads(data), generator)).encode()


def trials(target, folder, seed):
    """Yields each damaged input with the unexpected error that it caused, or None. It never ends."""
    generator = random.Random(seed)
    seeds = list(target.seeds(folder))
    for data in seeds:
        target.run(folder, data)
    survivors = []
    while True:
        # Damage that was accepted is built upon, which reaches deeper than single changes do.
        data = generator.choice(survivors if survivors and generator.random() < 0.4 else seeds)
        structured = target.mutate is not None and generator.random() < 0.5
        try:
            data = target.mutate(data, generator) if structured else mutate_bytes(data, generator)
        except (ValueError, LookupError):
            data = mutate_bytes(data, generator)
        (folder / "last-input").write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                target.run(folder, data)
        except LazyCkptError:
            yield data, None
        except Exception as error:
            yield data, error
        else:
            survivors = [*survivors[-200:], data]
            yield data, None
