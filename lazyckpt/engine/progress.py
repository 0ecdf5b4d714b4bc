"""Reports bytes done: to a bar on standard error, or to a function."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], None] | None
"""How to show progress: a bar, a function of the bytes done and the total, or None for a bar on a terminal."""


@contextmanager
def tracking(progress: Progress, description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows progress for the length of the block. Yields a thread-safe function that adds finished bytes."""
    lock = threading.Lock()
    with ExitStack() as stack:
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        report = stack.enter_context(_bar(description, total, done)) if progress is True else progress

        def advance(count: int) -> None:
            nonlocal done
            if callable(report):
                with lock:
                    done += count
                    report(done, total)

        yield advance


@contextmanager
def _bar(description: str, total: int, done: int) -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=total, completed=done)
    with bar:
        yield lambda completed, _: bar.update(task, completed=completed)
