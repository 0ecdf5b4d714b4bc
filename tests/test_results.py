"""Every result displays in a notebook, and gives rows that pandas takes."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from lazyckpt import Audit, Checkpoint, evaluate_all, verify_checksums
from lazyckpt.engine.compute import Computation
from lazyckpt.graph.stored import Stored
from tests.inference.support import random_ids
from tests.support import llama_tensors, weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

NAME = "<img src=x>&\x1b"
SHOWN = "<img src=x>&\\x1b"
TAGS = {"div", "pre", "table", "thead", "tbody", "tr", "th", "td", "p", "code"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    tensors, config = llama_tensors()
    source = Checkpoint.open(write_checkpoint(folder / "source", tensors | {NAME: weights(4)}, config))
    packed = source.quantize("fp8")
    report = packed.save(folder / "out")
    (folder / "out" / NAME).touch()
    audit = verify_checksums(folder / "out")
    evaluations = evaluate_all({NAME: packed, "same": source}, source, random_ids())
    return {
        "checkpoint": (packed, len(packed)),
        "description": (packed.describe(), len(packed)),
        "plan": (report.plan, len(source)),
        "report": (report, len(source)),
        "comparison": (packed.drop("lm_head").verify(source), len(source)),
        "diff": (packed.drop("lm_head").diff(source), len(source)),
        "audit": (audit, len(audit.checked) + 1),
        "check": (packed.check(), 2),
        "evaluations": (evaluations, 2),
        "evaluation": (evaluations[NAME], 1),
    }


def test_each_result_gives_a_table_and_escaped_html_without_reading_a_weight(results, monkeypatch):
    monkeypatch.setattr(Computation, "run", None)
    monkeypatch.setattr(Stored, "read_into", None)
    for kind, (result, count) in results.items():
        rows = result.rows()
        assert pd.DataFrame(rows).shape == (count, len(rows[0])), kind
        assert all(list(row) == list(rows[0]) for row in rows), kind
        page = ElementTree.fromstring(result._repr_html_())
        assert {element.tag for element in page.iter()} <= TAGS, kind
        assert [cell.text for cell in page.iter("th")] == list(rows[0]), kind
        assert kind in ("check", "evaluation") or SHOWN in page.itertext(), kind


def test_rows_hold_the_results_own_figures(results):
    comparison, plan, evaluations = (results[kind][0] for kind in ("comparison", "plan", "evaluations"))
    assert {row["tensor"]: row["failure"] for row in comparison.rows() if row["failure"]} == comparison.failures
    assert {row["tensor"]: row["action"] for row in plan.rows()} == plan.tensors
    assert pd.DataFrame(evaluations.rows()).set_index("name").kl[NAME] == evaluations[NAME].kl


def test_html_is_bounded_however_many_and_long_the_names():
    names = [f"layers.{number}.{'x' * 500 * (number < 100)}" for number in range(100_000)]
    many = Checkpoint.from_tensors(dict.fromkeys(names[:5000], np.zeros(1, np.float32)))
    for result in (many, many.explain(), Audit([], dict.fromkeys(names, "is missing"), [], [])):
        html = result._repr_html_()
        assert len(html) < 100_000 and "first 50 rows" in html
    assert "FAILED: 100000 files differ" in html


def test_showing_a_fit_does_not_run_the_model(llama, monkeypatch):
    monkeypatch.setattr("lazyckpt.engine.work.Work.run", None)
    fitted = Checkpoint.open(llama).quantize("mlx", fit="6bpw", calibration=random_ids())
    assert "provisional" in fitted._repr_html_()
