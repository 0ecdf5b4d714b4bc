"""What transformers builds for each model type, from the table that `python -m tools.transformers_table` writes.

Modules go by the names that they have in the model, less the base model's prefix, with `*` for each number.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("transformers.json")
"""One JSON object, with a line for each model type, so that a job parses only the line that it needs."""
PARTLY_TABLED = ("qwen2", "qwen3_", "deepseek_v3", "glm4_moe", "gpt_oss")
"""How the model types begin whose layers have many parameters that `required` lacks, and `namings/` has."""
EVERY_LAYER = "*"


@dataclass(frozen=True)
class Facts:
    """What transformers builds for one model type: its modules, renamings and tied weights."""

    model_class: str = ""
    """The class that the facts were read off."""
    base: str = ""
    """The prefix of the base model's names, such as `model.`."""
    outside: Sequence[str] = ()
    """The class's children beside its base model. Empty if it holds no base model."""
    parts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each section of the config that may name any model type: the prefix of that part, and its usual type."""

    rules: Sequence[Sequence[str]] = ()
    """The renames, splits and stacks of loading, as `renaming.parse_rules` reads them."""
    kept: Sequence[str] = ()
    """Stored tensors that a rule matches by accident. The model has them under these names, so they stay."""
    irregular: bool = False
    """Whether loading changes names in a way that the rules do not capture."""
    experts: Sequence[str] = ()
    """The stored names of one expert's gate, up and down matrices, if loading fuses them into the usual stacks."""
    rotary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The targets of rules that at most cut rows up and permute them for rotary embedding.

    Each has the dotted config key that counts its heads and that key's default, or nothing if it is not permuted.
    """
    tasks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each class with a task head, the full names of its modules that the usual class's base model lacks."""

    modules: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The modules that hold a matrix and are no plain Linear, by the value of their `ModuleClass`."""
    float32: Sequence[str] = ()
    """Patterns of the modules that a float16 model keeps in float32. Most quantizers leave them alone."""
    strict_float32: Sequence[str] = ()
    """Patterns of the parameters that both a bfloat16 and a float16 model keep in float32, such as a router's bias."""
    read: Sequence[str] = ()
    """Linear layers whose `weight` the code around them may use directly."""
    initialised: Sequence[str] = ()
    """Modules whose linear layers must have a `weight` while the model loads, which a packed layer has not."""
    unpackable: bool = False
    """Whether that is so of every repeated linear layer."""

    stacks: Mapping[str, str] = field(default_factory=dict)
    """The dotted config key that counts each list of layers."""
    rows: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For each embedding and head, the config key that gives its rows, and how many it has besides."""
    ties: Mapping[str, str] = field(default_factory=dict)
    """The module whose weight each of these shares under `tie_word_embeddings`."""
    tied: bool = False
    """Whether they do so when the config does not say."""
    tie_flags: Mapping[str, bool] = field(default_factory=dict)
    """Of a multimodal type, the sections whose `tie_word_embeddings` ties them, each with that flag's default.

    The top of the config has the empty name. One flag that is on is enough.
    """
    heads: Sequence[str] = ()
    """The stored names of tied output heads that are not called `lm_head`, in any class of the model type."""
    required: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The base model's modules that have a `weight` under every config. Only of the types that the tests load.

    Each axis is a product of dotted config keys and numbers, with spaces between, or empty if it is not known.
    """
    bypasses_forward: bool = False
    """Whether `generate`, or the usual call in its place, runs parts of the model before or without its `forward`."""

    tried: bool = False
    """Whether tiny quantized models of this type were loaded and run."""
    unreadable: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By family of formats, the layers that then went wrong for no reason above, or `EVERY_LAYER`."""


def table_line(table: Path, model_type: str) -> Any:
    """Parses one model type's entry in a JSON file that has a line for each. None if it has no such line."""
    start = f"{json.dumps(model_type)}:"
    with table.open(encoding="utf-8") as file:
        line = next((line for line in file if line.startswith(start)), None)
    return None if line is None else json.loads(line.removeprefix(start).rstrip(",\n"))


@functools.lru_cache(maxsize=32)
def facts_of(model_type: str) -> Facts | None:
    """Looks up what transformers builds for a model type. None if the generated table has no entry for it."""
    line = table_line(TABLE, model_type)
    return None if line is None else Facts(**line)
