"""ZeRO-3 lists all parameters on every rank. A listing like the first is not unpickled, and any other is checked."""

import re
import zipfile

import pytest
import torch

from benchmarks.zero import listing_of, write_partition
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.containers.ranks import zero

RANKS = 12
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


def save_listing(folder, rank, **changes):
    listing = listing_of({"trained": (RANKS,)}) | {
        "frozen_param_shapes": {"frozen": torch.Size([RANKS])},
        "frozen_param_fragments": {"frozen": torch.tensor([-float(rank)])},
        "global_steps": 5,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: f"cuda:{rank}")
        torch.save(listing | changes, folder / MODEL.format(rank))


@pytest.fixture
def run(tmp_path):
    for rank in range(RANKS):
        write_partition(tmp_path, rank, RANKS, torch.tensor([float(rank)]))
        save_listing(tmp_path, rank)
    return tmp_path


def test_only_a_listing_that_differs_is_unpickled_and_each_rank_gives_its_own_values(run, monkeypatch):
    save_listing(run, 7, client_state="of this rank alone")
    unpickled, listing_in = [], zero._listing_in
    monkeypatch.setattr(zero, "_listing_in", lambda file: unpickled.append(file.label) or listing_in(file))
    monkeypatch.setattr(zero, "_PICKLES_AT_ONCE", 3000)
    checkpoint = Checkpoint.open(run)
    assert unpickled == [str(run / MODEL.format(rank)) for rank in (0, 7)]
    assert checkpoint["trained"].numpy().tolist() == list(range(RANKS))
    assert checkpoint["frozen"].numpy().tolist() == list(range(0, -RANKS, -1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"global_steps": 6}, "is of step 6"),
        ({"param_shapes": None}, "does not list the parameters"),
        ({"frozen_param_fragments": {"frozen": torch.ones(2)}}, "do not make up"),
    ],
)
def test_a_last_rank_that_lists_otherwise_is_refused(run, changes, message):
    save_listing(run, RANKS - 1, **changes)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(run)


@pytest.mark.parametrize(
    ("ending", "data", "message"),
    [("data/0", None, "lacks .*data/0"), ("data/1", b"", "reaches byte 4"), ("data.pkl", b"\x80", "truncated")],
)
def test_a_last_rank_with_a_damaged_member_is_refused(run, ending, data, message):
    path = run / MODEL.format(RANKS - 1)
    with zipfile.ZipFile(path) as archive:
        members = {name: data if name.endswith(ending) else archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    with pytest.raises(RefusedError, match=f"{re.escape(path.name)}.*{message}"):
        Checkpoint.open(run)
