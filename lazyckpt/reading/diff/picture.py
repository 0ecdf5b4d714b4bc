"""Draws the heat maps of a diff as a picture, with matplotlib."""

import io
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lazyckpt.errors import JobError, RefusedError, import_extra
from lazyckpt.reading.diff.heat_map import IDENTICAL, LONGEST_LABEL, MARKS, HeatMap, Scale, percent
from lazyckpt.results import shortened
from lazyckpt.storage.sizes import MIB

_SUFFIXES = (".png", ".svg", ".pdf")
DRAWING_BYTES = 96 * MIB
_DOTS_PER_INCH = 100
_ROW_INCHES = 0.22
_MOST_TICKS = 32
_GREY = 0.85
# Names stay text, whatever the user's own settings of matplotlib.
_SETTINGS = {"text.usetex": False, "text.parse_math": False, "font.size": 9}


def refuse_undrawable(path: str | os.PathLike[str]) -> None:
    """Refuses, before any work, a picture that could not be drawn or saved."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise RefusedError(f"plot: expected a file name that ends in {', '.join(_SUFFIXES)}, found {path!r}.")
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise RefusedError("plot: expected the name of a file in an existing local folder.")
    import_extra("matplotlib.figure", "plot", "Plotting a diff")


def save(maps: Sequence[HeatMap], title: str, path: str | os.PathLike[str]) -> None:
    """Writes a picture of the heat maps, in the format that the file's ending names."""
    refuse_undrawable(path)
    matplotlib = import_extra("matplotlib", "plot", "Plotting a diff")
    picture = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _figure(matplotlib, maps, title).savefig(picture, format=Path(path).suffix[1:].lower(), dpi=_DOTS_PER_INCH)
    try:
        Path(path).write_bytes(picture.getvalue())
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror}.") from error


def _figure(matplotlib: Any, maps: Sequence[HeatMap], title: str) -> Any:
    heights = [len(each.totals) for each in maps]
    width = 6 + min(_ROW_INCHES * max((len(each.layers) for each in maps), default=0), 10)
    size = max(width, 9), 1.6 + _ROW_INCHES * sum(heights) + 0.6 * len(maps)
    figure = matplotlib.figure.Figure(figsize=size, layout="constrained")
    figure.suptitle(title)
    if not maps:
        return figure
    scale = Scale(maps)
    norm = matplotlib.colors.LogNorm(scale.low, scale.high)
    all_axes = figure.subplots(len(maps), squeeze=False, height_ratios=heights)[:, 0]
    meshes = [_draw(matplotlib, axes, each, norm) for axes, each in zip(all_axes, maps, strict=True)]
    used = {cell.mark for each in maps for cell in each.cells.values()}
    if None in used:
        bar = figure.colorbar(meshes[0], ax=all_axes, label="|A - B| / |B|", aspect=30)
        ticks = np.geomspace(scale.low, scale.high, 6)
        bar.set_ticks(ticks, labels=list(map(percent, ticks)))
        bar.minorticks_off()
    legend = [f"{'grey' if mark == IDENTICAL else mark}: {meaning}" for mark, meaning in MARKS.items() if mark in used]
    legend += ["Some modules or layers are not drawn."] * any(each.is_cut for each in maps)
    figure.supxlabel("     ".join(legend), fontsize="medium")
    return figure


def _draw(matplotlib: Any, axes: Any, heat_map: HeatMap, norm: Any) -> Any:
    """Draws one heat map: modules downwards, and layers across."""
    shape = len(heat_map.totals), len(heat_map.layers)
    errors, identical = np.full(shape, np.nan), np.full(shape, np.nan)
    marked = defaultdict(list)
    for row, module in enumerate(heat_map.totals):
        for column, layer in enumerate(heat_map.layers):
            match heat_map.cells.get((module, layer)):
                case (error, None):
                    errors[row, column] = np.clip(error or 0.0, norm.vmin, norm.vmax)
                case (_, mark) if mark == IDENTICAL:
                    identical[row, column] = _GREY
                case (_, mark):
                    marked[mark].append((column + 0.5, row + 0.5))
    lines = {"edgecolors": "white", "linewidth": 0.4}
    axes.pcolormesh(identical, cmap="gray", vmin=0, vmax=1, **lines)
    mesh = axes.pcolormesh(errors, cmap="YlOrRd", norm=norm, **lines)
    for mark, places in marked.items():  # As markers, since thousands of texts would take minutes.
        letter = matplotlib.text.TextPath((0, 0), mark, size=10)
        middle = letter.get_extents().get_points().mean(0)
        marker = matplotlib.path.Path(letter.vertices - middle, letter.codes)
        axes.scatter(*np.transpose(places), s=50, c="black", marker=marker, linewidths=0)
    axes.invert_yaxis()
    axes.set_title(heat_map.title, loc="left", fontsize="medium")
    middles = np.arange(shape[0]) + 0.5
    axes.set_yticks(middles, [shortened(module, LONGEST_LABEL) for module in heat_map.totals])
    totals = [percent(each.relative_error) if each.relative_error else "" for each in heat_map.totals.values()]
    right = axes.secondary_yaxis("right")
    right.set_yticks(middles, totals)
    columns = range(0, shape[1] * (heat_map.stack is not None), math.ceil(shape[1] / _MOST_TICKS))
    axes.set_xticks([column + 0.5 for column in columns], [heat_map.layers[column] for column in columns])
    for each in (axes, right):
        each.tick_params(length=0)
        each.spines[:].set_visible(False)
    return mesh
