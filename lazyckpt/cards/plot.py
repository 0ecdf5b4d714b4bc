"""The plot of KL divergence against size, as a PNG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from lazyckpt.cards.build import Build
from lazyckpt.errors import import_extra, printable
from lazyckpt.storage.source import ByteSource

PLOT = "kl.png"
PLOT_LINE = f"![KL divergence against size]({PLOT})"
"""The line by which a card shows it."""

_SOFTWARE = "lazyckpt"
_MARKERS = "osD^vP"
_LONGEST_LABEL = 32
# Where a label may go, in points from its marker, in order of preference.
_OFFSETS = [(x, y) for y in (4, -11, 15, -22, 26, -33) for x in (6, -6)]


def figure_class() -> Any:
    """matplotlib's `Figure`, which needs no display. Refuses with the install command if it is missing."""
    return import_extra("matplotlib.figure", "plot", "The plot in a model card").Figure


def is_own_plot(file: ByteSource) -> bool:
    """Whether lazyckpt drew a picture, as the text chunk after its PNG header says."""
    return f"tEXtSoftware\0{_SOFTWARE}".encode() in file.read(0, min(file.size, 128))


def plot(builds: Sequence[Build]) -> bytes:
    """Draws each measured build as a labelled point. Builds for the same library share a colour and a marker."""
    points = [build for build in builds if build.kl is not None]
    unit, divisor = ("GB", 1e9) if max(build.size for build in points) >= 1e9 else ("MB", 1e6)
    figure = figure_class()(figsize=(8, 4.8), dpi=110)
    figure.subplots_adjust(left=0.11, right=0.97, top=0.96, bottom=0.12)
    axes = figure.subplots()
    for number, library in enumerate(dict.fromkeys(build.library for build in points)):
        own = [build for build in points if build.library == library]
        sizes, divergences = [build.size / divisor for build in own], [build.kl for build in own]
        axes.plot(sizes, divergences, _MARKERS[number % len(_MARKERS)], label=_label(library or "other"))
    if all(build.kl for build in points):  # Zero has no place on a logarithmic axis.
        axes.set_yscale("log")
    axes.set_xlabel(f"Size ({unit})")
    axes.set_ylabel("KL divergence (nats a token), lower is better")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _label_points(axes, [(_label(build.name), build.size / divisor, build.kl) for build in points])
        figure.savefig(picture, format="png", metadata={"Software": _SOFTWARE})
    return picture.getvalue()


def _label_points(axes: Any, points: Sequence[tuple[str, float, float | None]]) -> None:
    """Puts each label at the first place beside its point where it covers no other label and no marker."""
    axes.figure.draw_without_rendering()
    markers = axes.transData.transform([(x, y) for _, x, y in points])
    taken = [axes.get_legend().get_window_extent()]
    for text, x, y in points:
        label = axes.annotate(text, (x, y), _OFFSETS[0], textcoords="offset points", fontsize=9)
        for offset in (*_OFFSETS, _OFFSETS[0]):
            label.set(position=offset, horizontalalignment="left" if offset[0] > 0 else "right")
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and not box.padded(4).count_contains(markers):
                break
        taken.append(box)


def _label(text: str) -> str:
    """Text that matplotlib does not take for a formula."""
    return printable(text)[:_LONGEST_LABEL].replace("$", r"\$")
