"""Judges each setting of each model type against mlx-lm, and writes the table of the results for the manual.

python -m tests.formats.mlx_models.sweep [--json FILE] [TYPE ...]

With `--json`, a run keeps its findings in that file, and repeats only the cases that failed before.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from tests.formats.mlx_models.running import converted_logits
from tests.formats.mlx_models.tiny import LANGUAGE_MODELS, SWEPT
from tests.settings_judge import FAULTS, Finding, Outcome, judge
from tools.transformers_models import silence

PAGE = Path(__file__).parents[3] / "docs" / "mlx-settings.md"
TOLERANCE = 2e-3
_TABLE_START = "| Model type |"
# mlx-lm drops `model.layers.61` of a DeepSeek-V3, as its multi-token layer.
_LAYER_COUNTS = {"deepseek_v3": (62,)}


def findings_of(name, choose=list):
    """A multimodal model whose language model is judged by itself has only its own settings changed."""
    settings = SWEPT[name]
    text = settings.get("text_config")
    is_judged_alone = text in LANGUAGE_MODELS.values() and name != "mistral3 with mistral"

    def is_wanted(case):
        if text and case.section.get("text_config") == text:
            return not case.label.endswith("= 0")  # A tower without weights is refused before its config is read.
        return not is_judged_alone or case.key in ("vocab_size", "tie_word_embeddings")

    def chosen(cases):
        return choose(list(filter(is_wanted, cases)))

    return list(judge(settings, converted_logits, TOLERANCE, _LAYER_COUNTS.get(name, ()), chosen))


def table(results):
    yield f"{_TABLE_START} Followed | No effect | Refused | Settings of which some value is refused |"
    yield "|---|--:|--:|--:|---|"
    for name, findings in sorted(results.items()):
        counts = Counter(finding.outcome for finding in findings)
        refused = dict.fromkeys(f"`{each.key}`" for each in findings if each.outcome is Outcome.REFUSED)
        numbers = " | ".join(str(counts[kind]) for kind in (Outcome.FOLLOWED, Outcome.NO_EFFECT, Outcome.REFUSED))
        yield f"| {name} | {numbers} | {', '.join(refused)} |"


def _read(path):
    stored = json.loads(path.read_text()) if path and path.exists() else {}
    return {name: [Finding(a, b, Outcome(kind), c) for a, b, kind, c in rows] for name, rows in stored.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(SWEPT))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    silence()
    results = _read(arguments.json)
    for name in arguments.types:
        earlier = results.get(name, [])
        failed = {finding.label for finding in earlier if finding.outcome in FAULTS}
        if earlier and not failed:
            continue
        found = findings_of(name, lambda cases: [c for c in cases if not earlier or c.label in failed])  # noqa: B023
        results[name] = [*found, *(finding for finding in earlier[1:] if finding.label not in failed)]
        for finding in found:
            if finding.outcome in FAULTS:
                print(f"{name}: {finding}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, default=lambda outcome: outcome.value))
    if any(finding.outcome in FAULTS for findings in results.values() for finding in findings):
        sys.exit(1)
    if results.keys() == SWEPT.keys():
        PAGE.write_text(PAGE.read_text().partition(_TABLE_START)[0] + "\n".join(table(results)) + "\n")


if __name__ == "__main__":
    main()
