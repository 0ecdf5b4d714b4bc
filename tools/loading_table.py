"""Rewrites the manual's table of what loads where, from the outcomes that the two sweeps wrote as JSON."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "formats.md"
START = "<!-- `make sweep` writes this table. -->\n"
FORMATS = ("fp8", "fp8-block", "int8", "int4", "mxfp4", "nvfp4", "nf4")
_WORDS = {"loads": "yes", "fails": "fails", "loads wrongly": "**wrong**", "refused": "refused"}


def cell(untargeted: str | None, targeted: str | None) -> str:
    """The table's cell for one model and format, from its outcomes without and with a target. Empty if not run."""
    if untargeted is None:
        return ""
    if untargeted != "loads" and targeted == "loads":
        return "with target"
    return _WORDS[untargeted]


def rows(loader: str, results: list[dict[str, Any]]) -> Iterator[str]:
    """The table's rows: one for each set of models that fare alike, the largest first."""
    outcomes = {
        (result.get("model", result["model_type"]), result["format"], bool(result["target"])): result["outcome"]
        for result in results
    }
    alike = defaultdict(list)
    for model in sorted({model for model, _, _ in outcomes}):
        cells = [cell(outcomes.get((model, name, False)), outcomes.get((model, name, True))) for name in FORMATS]
        alike[tuple(cells)].append(model)
    for shared, models in sorted(alike.items(), key=lambda pair: -len(pair[1])):
        yield _row(loader, ", ".join(models), *shared)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def with_table(page: str, results_by_loader: dict[str, list[dict[str, Any]]]) -> str:
    """The page, with the table that follows `START` replaced."""
    before, rest = page.split(START)
    _, after = rest.split("\n\n", 1)
    lines = [_row("Loader", "Models", *(f"`{name}`" for name in FORMATS)), "|---" * (2 + len(FORMATS)) + "|"]
    for loader, results in results_by_loader.items():
        lines += rows(loader, results)
    return before + START + "\n".join(lines) + "\n\n" + after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path)
    parser.add_argument("transformers", type=Path)
    arguments = parser.parse_args()
    files = {"vLLM": arguments.vllm, "transformers": arguments.transformers}
    results = {loader: json.loads(path.read_text()) for loader, path in files.items()}
    PAGE.write_text(with_table(PAGE.read_text(), results))


if __name__ == "__main__":
    main()
