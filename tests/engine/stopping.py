"""Stops a job within a file."""

import pytest


def stop_at(share, job, target):
    def interrupt(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.save(target, progress=interrupt, threads=1)
