"""Time charts as inline SVG. Colours come from the page's CSS classes."""

import math
from collections.abc import Iterable, Sequence
from html import escape

Point = tuple[float, float]

_WIDTH = 880
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 16, 12, 42
_MAX_TICKS = 8


class TimeChart:
    """Seconds run along x. The y axis covers 0 and every one of `values`."""

    def __init__(
        self, label: str, duration_s: float, values: Iterable[float], height: int = 300
    ) -> None:
        covered = [0.0, 1.0, *values]
        margin = 0.04 * (max(covered) - min(covered))
        self._low, self._high = min(covered) - margin, max(covered) + margin
        self._label = label
        self._duration_s = max(duration_s, 1.0)
        self._height = height
        self._marks: list[str] = []

    def line(self, points: Sequence[Point], css_class: str) -> None:
        path = " ".join(f"{self._x(at_s):.1f},{self._y(value):.1f}" for at_s, value in points)
        self._marks.append(f'<polyline class="line {css_class}" points="{path}"/>')

    def steps(self, points: Sequence[Point], css_class: str) -> None:
        """A line that holds each value until the next, and the last until the end."""
        ends = [*(at_s for at_s, _ in points[1:]), self._duration_s]
        corners = [
            (at_s, value)
            for (start_s, value), end_s in zip(points, ends, strict=False)
            for at_s in (start_s, end_s)
        ]
        self.line(corners, css_class)

    def dot(self, point: Point, radius: float, css_class: str, tooltip: str) -> None:
        self._marks.append(
            f'<circle class="{css_class}" cx="{self._x(point[0]):.1f}" '
            f'cy="{self._y(point[1]):.1f}" r="{radius}"><title>{escape(tooltip)}</title></circle>'
        )

    def band(self, start_s: float, end_s: float, css_class: str, tooltip: str) -> None:
        self._marks.insert(
            0,
            f'<rect class="band {css_class}" x="{self._x(start_s):.1f}" y="{_TOP}" '
            f'width="{max(1.0, self._x(end_s) - self._x(start_s)):.1f}" '
            f'height="{self._height - _TOP - _BOTTOM}"><title>{escape(tooltip)}</title></rect>',
        )

    def svg(self) -> str:
        floor = self._height - _BOTTOM
        axes = []
        for value in _ticks(self._low, self._high):
            y = self._y(value)
            axes += [
                f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>',
                f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{value:,}</text>',
            ]
        axes += [
            f'<text x="{self._x(at_s):.1f}" y="{floor + 18}" text-anchor="middle">{at_s}</text>'
            for at_s in _ticks(0, self._duration_s)
        ]
        axes.append(
            f'<text x="{(_LEFT + _WIDTH - _RIGHT) // 2}" y="{floor + 37}" text-anchor="middle">'
            "seconds from the start</text>"
        )
        return (
            f'<svg viewBox="0 0 {_WIDTH} {self._height}" role="img" '
            f'aria-label="{escape(self._label)}">{"".join(axes + self._marks)}</svg>'
        )

    def _x(self, at_s: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * at_s / self._duration_s

    def _y(self, value: float) -> float:
        share = (self._high - value) / (self._high - self._low)
        return _TOP + (self._height - _TOP - _BOTTOM) * share


def _ticks(low: float, high: float) -> range:
    """Whole, round values between `low` and `high`."""
    least = max(1.0, (high - low) / _MAX_TICKS)
    power: int = 10 ** math.floor(math.log10(least))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return range(math.ceil(low / spacing) * spacing, math.floor(high) + 1, spacing)
