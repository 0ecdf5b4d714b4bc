"""A bar chart of seconds, as SVG."""

from collections.abc import Mapping, Sequence

_COLOURS = ("#9aa0a6", "#1a73e8", "#e8710a")
_WIDTH, _LEFT, _RIGHT, _BAR, _GAP, _TOP = 720, 150, 60, 12, 12, 40


def bars(groups: Mapping[str, Sequence[float]], series: Sequence[str]) -> str:
    step = len(series) * _BAR + _GAP
    scale = (_WIDTH - _LEFT - _RIGHT) / max(max(values) for values in groups.values())
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for index, name in enumerate(series):
        left = _LEFT + 110 * index
        shapes.append(f'<rect x="{left}" y="12" width="12" height="12" fill="{_COLOURS[index]}"/>')
        shapes.append(f'<text x="{left + 18}" y="22">{name}</text>')
    for number, (name, values) in enumerate(groups.items()):
        top = _TOP + number * step
        shapes.append(f'<text x="{_LEFT - 8}" y="{top + step // 2}" text-anchor="end" font-size="13">{name}</text>')
        for index, value in enumerate(values):
            y, length = top + index * _BAR, round(value * scale)
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{length}" height="{_BAR - 1}" fill="{_COLOURS[index]}"/>')
            shapes.append(f'<text x="{_LEFT + length + 4}" y="{y + _BAR - 2}">{value:.1f} s</text>')
    size = f'width="{_WIDTH}" height="{_TOP + len(groups) * step}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([opening, *shapes, "</svg>\n"])
