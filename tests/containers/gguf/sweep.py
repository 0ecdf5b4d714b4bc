"""Changes each setting of each architecture in turn, and requires llama.cpp to follow or lazyckpt to refuse.

python -m tests.containers.gguf.sweep [MODEL_TYPE ...] rewrites those types' rows in the manual, by default all.
"""

import argparse
import collections
import functools
import re
import sys
from pathlib import Path

import torch

from lazyckpt import Checkpoint
from lazyckpt.namings.gguf.table import RECORDS
from tests import llama_cpp
from tests.containers.gguf import models
from tests.settings_judge import FAULTS, IDS, Outcome, judge
from tools.transformers_models import silence

MANUAL = Path(__file__).parents[3] / "docs" / "gguf-models.md"
_ROW = re.compile(r"^\| `([\w-]+)` \| `.*\| \d+ \| \d+ \|.*\n", re.MULTILINE)
_TABLE_START = "|---|---|--:|--:|---|\n"
TOLERANCE = 1e-4
_WITH_GELU = 3e-3  # llama.cpp looks it up in a float16 table.


def tolerance_of(model_type):
    config = models.config_of(model_type).get_text_config()
    if model_type == "gpt_oss":  # llama.cpp rounds the ends of the ramp of its default YaRN.
        return 2e-3
    if model_type == "minimax_m3_vl":  # Its indexer runs only with flash attention, which rounds to float16.
        return _WITH_GELU
    return _WITH_GELU if "gelu" in config.to_json_string(use_diff=False) or model_type == "bloom" else TOLERANCE


def architectures_of(model_type):
    text_type = models.WRAPPERS.get(model_type, [model_type])[0]
    return list(dict.fromkeys(record.name for record in RECORDS[text_type].variants()))


@functools.cache
def special_layer_counts(architecture):
    """The numbers of layers by which llama.cpp's code for an architecture decides something."""
    source = llama_cpp.SOURCE / "src"
    constant = re.search(rf'(LLM_ARCH_\w+), +"{re.escape(architecture)}"', (source / "llama-arch.cpp").read_text())[1]
    name = re.search(rf"case {constant}:[^;]*?return new (\w+)", (source / "llama-model.cpp").read_text())[1]
    parent = re.search(rf"struct {name} : public (\w+)", (source / "models/models.h").read_text())[1]
    texts = (path.read_text() for path in (source / "models").glob("*.cpp"))
    code = "".join(text for text in texts if re.search(rf"({name}|{parent})::load_arch_hparams", text))
    counts = re.findall(r"n_layer(?:\(\))? *[=>]= *(\d+)", code)
    for size in re.findall(r"type [=!]= (LLM_TYPE_\w+)", code):
        counts += re.findall(rf"case (\d+): type = {size};", code)
    return sorted({int(count) for count in counts} - {0, 1})


def logits_in_llama_cpp(folder):
    path = folder.with_name("model.gguf")
    Checkpoint.open(models.add_tokenizer(folder)).save(path)
    return llama_cpp.logits(path, IDS)


def findings_of(model_type, choose=list, **changes):
    counts = [count for name in architectures_of(model_type) for count in special_layer_counts(name)]
    settings = models.settings_of(model_type, **changes)
    return list(judge(settings, logits_in_llama_cpp, tolerance_of(model_type), counts, choose))


def _row(model_type, findings):
    counts = collections.Counter(finding.outcome for finding in findings)
    refused = sorted({finding.key for finding in findings if finding.outcome is Outcome.REFUSED})
    names, settings = (", ".join(f"`{word}`" for word in words) for words in (architectures_of(model_type), refused))
    return f"| `{model_type}` | {names} | {counts[Outcome.FOLLOWED]} | {counts[Outcome.REFUSED]} | {settings} |\n"


def rows_in_manual():
    return {row[1]: row[0] for row in _ROW.finditer(MANUAL.read_text())}


def _write_row(model_type, findings):
    rows = rows_in_manual() | {model_type: _row(model_type, findings)}
    table = "".join(rows[name] for name in sorted(rows) if name in models.RUNNABLE)
    MANUAL.write_text(_ROW.sub("", MANUAL.read_text()).replace(_TABLE_START, _TABLE_START + table))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=models.RUNNABLE)
    parser.add_argument("--only", metavar="PATTERN", help="try only the cases whose label matches, and write nothing")
    arguments = parser.parse_args()
    silence()
    torch.set_num_threads(1)
    pattern = re.compile(arguments.only or "")
    faults = 0
    for model_type in arguments.model_types:
        findings = findings_of(model_type, lambda cases: [case for case in cases if pattern.search(case.label)])
        print(model_type, dict(collections.Counter(finding.outcome.name.lower() for finding in findings)), flush=True)
        for finding in findings:
            if finding.outcome in (*FAULTS, Outcome.NEEDLESSLY_REFUSED):
                print(f"  {finding.label}: {finding.outcome.value}: {' '.join(finding.detail.split())[-220:]}")
        faults += sum(finding.outcome in FAULTS for finding in findings)
        if not arguments.only:
            _write_row(model_type, findings)
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
