"""Charts, as SVG."""

import math
from collections.abc import Mapping, Sequence

_COLOURS = ("#9aa0a6", "#1a73e8", "#e8710a", "#188038")
_WIDTH, _LEFT, _RIGHT, _BAR, _GAP, _TOP = 720, 150, 60, 12, 12, 40
_LINE = 11


def bars(groups: Mapping[str, Sequence[float]], series: Sequence[str]) -> str:
    step = len(series) * _BAR + _GAP
    scale = (_WIDTH - _LEFT - _RIGHT) / max(max(values) for values in groups.values())
    shapes = _legend(series)
    for number, (name, values) in enumerate(groups.items()):
        top = _TOP + number * step
        shapes.append(f'<text x="{_LEFT - 8}" y="{top + step // 2}" text-anchor="end" font-size="13">{name}</text>')
        for index, value in enumerate(values):
            y, length = top + index * _BAR, round(value * scale)
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{length}" height="{_BAR - 1}" fill="{_COLOURS[index]}"/>')
            shapes.append(f'<text x="{_LEFT + length + 4}" y="{y + _BAR - 2}">{value:.1f} s</text>')
    return _picture(shapes, _TOP + len(groups) * step)


def scatter(series: Mapping[str, Sequence[tuple[str, float, float]]], x_label: str, y_label: str) -> str:
    """Labelled points. The vertical axis starts at zero."""
    xs = [x for points in series.values() for _, x, _ in points]
    highest = max(y for points in series.values() for _, _, y in points)
    left, right, bottom = 70, _WIDTH - 30, 400
    x_step, y_step = _tick_step(max(xs) - min(xs)), _tick_step(highest)
    x_ticks = range(math.floor(min(xs) / x_step), math.ceil(max(xs) / x_step + 0.5) + 1)
    first_x, last_x = x_step * x_ticks[0], x_step * x_ticks[-1]

    def across(x: float) -> int:
        return round(left + (right - left) * (x - first_x) / (last_x - first_x))

    def down(y: float) -> int:
        return round(bottom - (bottom - _TOP - 10) * y / highest)

    shapes = _legend(list(series))
    for y in (tick * y_step for tick in range(int(highest / y_step) + 1)):
        shapes.append(f'<path d="M{left} {down(y)}H{right}" stroke="#dadce0"/>')
        shapes.append(f'<text x="{left - 6}" y="{down(y) + 4}" text-anchor="end">{y:g}</text>')
    for x in (tick * x_step for tick in x_ticks):
        shapes.append(f'<text x="{across(x)}" y="{bottom + 16}" text-anchor="middle">{x:g}</text>')
    shapes.append(f'<text x="{(left + right) // 2}" y="{bottom + 36}" text-anchor="middle">{x_label}</text>')
    shapes.append(f'<text transform="translate(24 {bottom // 2})rotate(-90)" text-anchor="middle">{y_label}</text>')
    placed: list[tuple[int, int]] = []
    for colour, points in zip(_COLOURS, series.values(), strict=False):
        for label, x, y in points:
            shapes += _labelled_point(across(x), down(y), label, colour, placed)
            placed.append((across(x), down(y)))
    return _picture(shapes, bottom + 48)


def _tick_step(span: float) -> float:
    """The power of ten that cuts a span into 2 to 20 parts."""
    return 10.0 ** math.floor(math.log10(span / 2))


def _labelled_point(x: int, y: int, label: str, colour: str, placed: Sequence[tuple[int, int]]) -> list[str]:
    """The label goes to the left where an earlier point has taken the right."""
    is_crowded = any(math.dist((x, y), other) < _LINE for other in placed)
    position = f'x="{x - 7}" text-anchor="end"' if is_crowded else f'x="{x + 7}"'
    return [
        f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>',
        f'<text {position} y="{y + 4}" fill="{colour}">{label}</text>',
    ]


def _legend(series: Sequence[str]) -> list[str]:
    shapes = []
    for index, name in enumerate(series):
        left = _LEFT + 110 * index
        shapes.append(f'<rect x="{left}" y="12" width="12" height="12" fill="{_COLOURS[index]}"/>')
        shapes.append(f'<text x="{left + 18}" y="22">{name}</text>')
    return shapes


def _picture(shapes: Sequence[str], height: int) -> str:
    size = f'width="{_WIDTH}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
