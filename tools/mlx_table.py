"""Reads off mlx-lm's source, for each model type, the config keys that it takes and the names of its modules.

python -m tools.mlx_table          writes lazyckpt/namings/mlx/mlx_lm.json
python -m tools.mlx_table --check  fails if that file is stale
"""

import argparse
import ast
import functools
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lazyckpt.namings.mlx.record import CODE_TABLE
from lazyckpt.namings.mlx.table import LANGUAGE_MODELS

MLX_VLM = Path(__file__).parents[1] / ".venv-mlxvlm"
_CONFIG_NAMES = ("args", "config", "cfg")


@functools.cache
def _parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_text())


def _with_imports(path: Path) -> list[Path]:
    """A module, and the modules of its own package that it imports."""
    found = [path]
    for node in _parsed(path).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            found += [path.parents[node.level - 1] / f"{name}.py" for name in names]
    return [each for each in found if each.exists()]


def _attributes(tree: ast.AST) -> Iterator[ast.Attribute]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))


def _keys_read(tree: ast.Module) -> Iterator[str]:
    """Yields each `key` for which the code has `args.key`, `self.config.key`, `getattr(args, "key")` or the like."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(owner) | ast.Attribute(attr=owner), key) if owner in _CONFIG_NAMES:
                yield key
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(key)), *_]):
                yield key


def _default(value: ast.expr) -> Any:
    if isinstance(value, ast.Call):  # A default_factory.
        return None
    return ast.literal_eval(value)


def describe(source: str) -> dict[str, Any]:
    """The fields of a `Code` for one module, which is named as `MlxModel.source` names it."""
    module, _, class_name = source.partition(":")
    if module.startswith("mlx_vlm/"):
        path = MLX_VLM / "mlx_vlm" / "models" / module.removeprefix("mlx_vlm/") / "language.py"
    else:
        path = Path(str(importlib.metadata.distribution("mlx-lm").locate_file(f"mlx_lm/models/{module}.py")))
    trees = list(map(_parsed, _with_imports(path)))
    classes = {node.name: node for tree in reversed(trees) for node in tree.body if isinstance(node, ast.ClassDef)}
    config = classes[class_name or "ModelArgs"]
    inherited = [node for tree in trees[1:] for node in tree.body if getattr(node, "name", "") == config.name]
    inherits = any(ast.unparse(base).endswith(f".{config.name}") for base in config.bases)
    lines = [line for node in (*inherited * inherits, config) for line in node.body]
    fields = {ast.unparse(line.target): line.value for line in lines if isinstance(line, ast.AnnAssign)}

    read = {key for tree in trees for key in _keys_read(tree)}
    read |= {node.attr for node in _attributes(config) if isinstance(node.ctx, ast.Load)}
    assigned = (node for tree in trees for node in _attributes(tree) if isinstance(node.ctx, ast.Store))
    return {
        "required": [key for key, value in fields.items() if value is None],
        "defaults": {key: _default(value) for key, value in fields.items() if value is not None},
        "unread": [key for key in fields if key not in read],
        "names": sorted({node.attr for node in assigned if not node.attr.startswith("_")}),
    }


def table() -> str:
    entries = ((name, describe(record.source or name)) for name, record in sorted(LANGUAGE_MODELS.items()))
    lines = (f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in entries)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        CODE_TABLE.write_text(table())
    elif CODE_TABLE.read_text() != table():
        raise SystemExit(f"{CODE_TABLE} is stale. Run python -m tools.mlx_table.")


if __name__ == "__main__":
    main()
