"""Small SVG charts that need no script and no library."""

import math
from collections.abc import Mapping, Sequence
from html import escape

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 340, 190, 48, 34, 12
_MOST_POINTS = 400

Points = Sequence[tuple[float, float]]


def line_chart(title: str, series: Mapping[int, Points], x_label: str = "step") -> str:
    """`series` maps a colour's number to its points. Empty if there are none."""
    series = {n: _thinned([p for p in points if math.isfinite(p[1])]) for n, points in series.items()}
    if not any(series.values()):
        return ""
    x_ticks, y_ticks = (_ticks([point[axis] for points in series.values() for point in points]) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value, ticks in ((x, x_ticks), (y, y_ticks)))
        return round(_LEFT + across * (_WIDTH - _LEFT - 2 * _MARGIN), 1), round(
            _HEIGHT - _BOTTOM - up * (_HEIGHT - _BOTTOM - _MARGIN), 1
        )

    parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 2}" text-anchor="middle">{escape(x_label)}</text>']
    for tick in y_ticks:
        (left, y), (right, _) = place(x_ticks[0], tick), place(x_ticks[-1], tick)
        parts.append(
            f'<path d="M{left} {y}H{right}" stroke="#e5e7eb"/><text x="{left - 6}" y="{y + 4}" '
            f'text-anchor="end">{tick:,.6g}</text>'
        )
    for tick in x_ticks:
        parts.append(
            f'<text x="{place(tick, y_ticks[0])[0]}" y="{_HEIGHT - _BOTTOM + 15}" text-anchor="middle">'
            f"{tick:,.7g}</text>"
        )
    for number, points in series.items():
        colour, placed = COLOURS[number % len(COLOURS)], [place(*point) for point in points]
        parts.append(
            f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" fill="none" stroke="{colour}" '
            'stroke-width="2"/>'
        )
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in placed if len(placed) < 30]
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">'
        f"{''.join(parts)}</svg></figure>"
    )


def _thinned(points: Points) -> Points:
    """Means of consecutive points, where there are more than can be seen."""
    size = -(-len(points) // _MOST_POINTS) or 1
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [(run[-1][0], sum(y for _, y in run) / len(run)) for run in runs]


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    span = high - low or abs(high) or 1.0
    power = 10 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= span)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]
