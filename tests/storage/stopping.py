"""Stops a job part of the way, and finishes it."""

import pytest

from lazyckpt.storage.staging import Staging
from tests.support import read_files

SHARDS = {"max_shard_size": "60kB"}


def stop_before_publishing(checkpoint, target, **options):
    def fail(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "publish", fail)
        checkpoint.save(target, **SHARDS, **options)
    assert not target.exists()
    return target.with_name(f".{target.name}.lazyckpt-partial")


def finish(checkpoint, target):
    """Saves, requires the bytes of a clean run, and returns what was resumed."""
    report = checkpoint.save(target, **SHARDS)
    checkpoint.save(target.with_name("clean"), **SHARDS)
    assert read_files(target) == read_files(target.with_name("clean"))
    return set(report.resumed_files), set(report.plan.files)
