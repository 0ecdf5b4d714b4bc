"""Shows that a job is alive: a bar or a function for work that can be counted, and a status line for the rest."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], None] | None
"""How to show progress: a bar, a function of the bytes done and the total, or None for a bar on a terminal."""

_PATIENCE_SECONDS = 0.5  # What ends sooner is not shown.
_REFRESH_SECONDS = 0.1


class _StatusLine:
    """A line on standard error that names the current stage and counts its seconds.

    It does without rich, whose import would slow the start of every command.
    """

    def __init__(self) -> None:
        self.stages: list[tuple[str, float]] = []
        """The label and the starting time of each stage that has begun, the innermost last."""
        self._stream = sys.stderr
        self._is_terminal = _is_terminal()
        self._shown = ""
        self._hiders = 0
        self._lock = threading.Lock()

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()

        def refresh() -> None:
            wait = _PATIENCE_SECONDS
            while not ended.wait(wait):
                self._draw()
                wait = _REFRESH_SECONDS

        thread = threading.Thread(target=refresh, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self.hidden():
                ended.set()
                thread.join()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Erases the line, and leaves the terminal to others for the length of the block."""
        with self._lock:
            self._hiders += 1
            if self._shown and self._is_terminal:
                self.write(self._over_line(""))
                self._shown = ""
        try:
            yield
        finally:
            with self._lock:
                self._hiders -= 1

    def _draw(self) -> None:
        with self._lock:
            for label, started in [] if self._hiders else self.stages[-1:]:
                text = f"{label}... {time.monotonic() - started:.0f} s" if self._is_terminal else f"{label}..."
                if text != self._shown:
                    self.write(self._over_line(text) if self._is_terminal else f"{text}\n")
                    self._shown = text

    def _over_line(self, text: str) -> str:
        """Text that covers the line, and goes back to its start for any message. Old consoles know no escape codes."""
        return f"{text.ljust(len(self._shown))}\r"

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # A closed terminal is no reason to stop a job.
            self._stream.write(text)
            self._stream.flush()


_status: ContextVar[_StatusLine | None] = ContextVar("status", default=None)


@contextmanager
def showing_progress(progress: Progress = None, label: str = "Working") -> Iterator[None]:
    """Names on standard error what lazyckpt is doing within the block, such as opening, while no bar is shown.

    `progress` is as for `save`. False, or a function, also hides the line of a surrounding block.
    """
    line = _status.get()
    with ExitStack() as stack:
        if not _is_shown(progress):
            if line:
                stack.enter_context(line.hidden())
            line = None
        elif line is None:
            line = _StatusLine()
            stack.enter_context(line.running())
        stack.callback(_status.reset, _status.set(line))
        with stage(label):
            yield


@contextmanager
def stage(label: str) -> Iterator[None]:
    """Names a part of a job that cannot be counted, such as importing torch, if progress is being shown."""
    line = _status.get()
    stages = line.stages if line else []
    entry = label, time.monotonic()
    stages.append(entry)
    try:
        yield
    finally:
        stages.remove(entry)


@contextmanager
def tracking(
    progress: Progress, description: str, total: int, done: int = 0, *, passes: Sequence[int] = ()
) -> Iterator[Callable[[int], None]]:
    """Shows progress for the length of the block. Yields a thread-safe function that adds finished bytes.

    If the model runs, `passes` has the count of layers in each pass through it. The function is then called once for
    each layer, and a bar counts those.
    """
    lock = threading.Lock()
    with ExitStack() as stack:
        stack.enter_context(showing_progress(progress, description))
        report = progress
        if line := _status.get():
            stack.enter_context(line.hidden())
            if passes and not _is_terminal():  # In a file, a bar appears only once it is full.
                report = _layer_log(line, description, passes)
            else:
                report = stack.enter_context(_bar(_Heading(line), total, done, passes))

        def advance(count: int) -> None:
            nonlocal done
            if callable(report):
                with lock:
                    done += count
                    report(done, total)

        yield advance


class _Heading:
    """A bar's description, followed by any stage within it that takes a while, such as compiling kernels."""

    def __init__(self, line: _StatusLine) -> None:
        self._stages = line.stages
        self._depth = len(line.stages)
        self._description = line.stages[-1][0]

    def __str__(self) -> str:
        slow = [label for label, began in self._stages[self._depth :] if time.monotonic() - began > _PATIENCE_SECONDS]
        return f"{self._description} ({slow[-1].lower()})" if slow else self._description


@contextmanager
def _bar(heading: _Heading, total: int, done: int, passes: Sequence[int]) -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    amounts: list[Any] = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    bar = progress.Progress(
        progress.TextColumn("{task.fields[heading]}"),
        progress.BarColumn(),
        *([progress.TextColumn("{task.fields[layers]}"), progress.TimeElapsedColumn()] if passes else amounts),
        progress.TimeRemainingColumn(elapsed_when_finished=not passes),
        console=Console(stderr=True),
        redirect_stdout=False,
        # rich estimates the time from this window, in which a slow layer may not end.
        speed_estimate_period=3600 if passes else 30,
    )
    counts = _layer_counts(passes)
    task = bar.add_task("", total=total, completed=done, heading=heading, layers=next(counts))
    with bar:
        yield lambda completed, _: bar.update(task, completed=completed, layers=next(counts))


def _layer_log(line: _StatusLine, description: str, passes: Sequence[int]) -> Callable[[int, int], None]:
    """Writes a plain line now, and returns a progress function that writes another for each finished layer."""
    counts = _layer_counts(passes)

    def report(*_: int) -> None:
        line.write(f"{description}: {next(counts)}\n")

    report()
    return report


def _layer_counts(passes: Sequence[int]) -> Iterator[str]:
    """What a bar says at its start, and after each layer."""
    text = ""
    for number, layers in enumerate(passes, 1):
        for finished in range(number > 1, layers + 1):
            text = f"{finished}/{layers} layers" + f", pass {number}/{len(passes)}" * (len(passes) > 1)
            yield text
    while True:
        yield text


def _is_shown(progress: Progress) -> bool:
    return _is_terminal() if progress is None else progress is True and sys.stderr is not None


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
