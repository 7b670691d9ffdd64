"""Bytes against action error and against return, as SVG with one panel per robot."""

import io
from collections.abc import Callable, Collection
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, StrMethodFormatter

from edge_pulse_sims.bench.results import Point, return_change_percent

_BUDGET = "action budget (labels: max_error)"
_COLOURS = {
    _BUDGET: "#0072b2",
    "exact, every k-th update (labels: k)": "#d55e00",
    "bf16, every k-th update (labels: k)": "#666666",
}
# Text stays text and ids are fixed, so that the files are small and the same results repeat them.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "edge-pulse", "font.size": 9}


def error_plot(tradeoffs: dict[str, list[Point]]) -> bytes:
    def draw(axes: Axes, points: list[Point]) -> None:
        # Exact at every update has no error, and so no place on a logarithmic axis.
        axes.axvline(points[0].bytes_per_update, color="#d55e00", linestyle=":", linewidth=1)
        _draw_series(axes, points[1:], lambda point: point.mean_error, rises=False)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())

    return _by_bytes(tradeoffs, draw, "RMS action error on the next batch")


def return_plot(tradeoffs: dict[str, list[Point]]) -> bytes:
    def draw(axes: Axes, points: list[Point]) -> None:
        axes.axhspan(-2, 2, color="#e8e8e8")
        for point in points:
            change = return_change_percent(point, points[0])
            colour = _COLOURS[_series_of(point)]
            axes.errorbar(point.bytes_per_update, change.mean, change.margin, color=colour, lw=0.8)
        _draw_series(axes, points, lambda p: return_change_percent(p, points[0]).mean, rises=True)

    return _by_bytes(tradeoffs, draw, "return against the training policy, %")


def _by_bytes(
    tradeoffs: dict[str, list[Point]], draw: Callable[[Axes, list[Point]], None], y_label: str
) -> bytes:
    def draw_robot(axes: Axes, task: str) -> None:
        axes.set(title=task, xlabel="patch bytes per update")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.margins(0.1)
        draw(axes, tradeoffs[task])

    return panels(tradeoffs, draw_robot, y_label, height=3.7)


def panels(
    names: Collection[str], draw: Callable[[Axes, str], None], y_label: str, height: float
) -> bytes:
    """An SVG with a panel for each name. They share a logarithmic x axis and one legend."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.3 * max(len(names), 3), height), layout="constrained")
        row = figure.subplots(1, len(names), sharex=True, sharey=True, squeeze=False)[0]
        for axes, name in zip(row, names, strict=True):
            axes.set_xscale("log")
            axes.grid(color="#dddddd", linewidth=0.5)
            draw(axes, name)
            axes.minorticks_off()
        row[0].set_ylabel(y_label)
        handles, labels = row[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _draw_series(
    axes: Axes, points: list[Point], y_of: Callable[[Point], float], rises: bool
) -> None:
    for name, colour in _COLOURS.items():
        series = [point for point in points if _series_of(point) == name]
        if not series:
            continue
        xs, ys = [point.bytes_per_update for point in series], list(map(y_of, series))
        axes.plot(xs, ys, "o-" if name == _BUDGET else "s--", color=colour, label=name, ms=4)
        is_left = name == _BUDGET
        offset = (-3 if is_left else 4, 4 if is_left == rises else -10)  # Clear of the line.
        for point, x, y in zip(series, xs, ys, strict=True):
            axes.annotate(
                str(point.max_error or point.every),
                (x, y),
                xytext=offset,
                textcoords="offset points",
                horizontalalignment="right" if is_left else "left",
                color=colour,
                fontsize=8,
            )


def _series_of(point: Point) -> str:
    return _BUDGET if point.max_error else f"{point.precision}, every k-th update (labels: k)"
