"""Heads on the Hub, and in other containers."""

import pytest

from lazyckpt import Checkpoint, LazyCkptWarning
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, computed, weights


def verifier_of(checkpoint):
    return checkpoint.config["speculators_config"]["verifier"]["name_or_path"]


def test_a_head_goes_to_the_hub_and_is_attached_from_there(hub, base, tmp_path):  # noqa: F811
    hub.add("org/model", base)
    options = {"seed": 5, "draft_vocab": [1, 2, 40, 90]}
    head = Checkpoint.open("org/model").add_draft_head(layout="alone", **options)
    hub.add("me/head", head.save(tmp_path / "head").destination)
    report = Checkpoint.open(base).add_draft_head(weights="me/head").save(tmp_path / "out")
    assert_same_bits(
        computed(Checkpoint.open(tmp_path / "out")), computed(Checkpoint.open(base).add_draft_head(**options))
    )
    assert report.to_dict()["steps"][0]["options"]["weights"]["repo"] == "me/head"


def test_the_verifier_is_the_source_repo_only_while_the_base_is_unchanged(hub, base):  # noqa: F811
    hub.add("org/model", base)
    source = Checkpoint.open("org/model")
    assert verifier_of(source.add_draft_head(layout="alone")) == "org/model"
    changed = source.fake_quantize("fp8").add_draft_head(layout="alone")
    assert verifier_of(changed) is None and "--draft-verifier" in str(changed.explain())


def test_a_head_alone_downloads_only_the_two_tables(hub, make_base):  # noqa: F811
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"))
    base = make_base(40, {name: weights(8000, 64, seed=len(name)) for name in tables}, vocab_size=8000)
    hub.add("org/model", base)
    assert Checkpoint.open("org/model").add_draft_head(layout="alone").explain().download_bytes == 2 * 8000 * 64 * 2


@pytest.mark.parametrize("layout", ["subfolder", "modelopt"])
def test_a_head_survives_a_zarr_store(base, tmp_path, layout):
    checkpoint = Checkpoint.open(base).add_draft_head(layout=layout, draft_vocab=10)
    checkpoint.save(tmp_path / "model.zarr")
    stored = Checkpoint.open(tmp_path / "model.zarr")
    with pytest.warns(LazyCkptWarning, match="already has"):
        assert_same_bits(computed(stored.add_draft_head()), computed(checkpoint))
    assert stored.add_draft_head(layout="alone").config == checkpoint.add_draft_head(layout="alone").config
