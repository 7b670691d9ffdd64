"""Sparsity against the number of steps, and utilisation against bandwidth, as SVG."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from edge_pulse_sims.bench.paper.plan import ALGORITHMS, GAPS, rate_label
from edge_pulse_sims.bench.paper.sparsity import Run, Sparsity
from edge_pulse_sims.bench.paper.utilisation import Replays
from edge_pulse_sims.bench.plots import panels

_COLOURS = ("#666666", "#d55e00", "#0072b2", "#009e73")
_MARKERS = "s^oD"


def sparsity_plot(runs: Mapping[Run, Sparsity]) -> bytes:
    def draw(axes: Axes, algorithm: str) -> None:
        own = (item for item in runs.items() if item[0].algorithm == algorithm)
        for index, (run, sparsity) in enumerate(own):
            changed = [100 - counts.percent("BF16") for counts in sparsity.by_gap.values()]
            _line(axes, list(sparsity.by_gap), changed, index, f"rate {rate_label(run.rate)}")
        axes.axhline(1, color="black", linestyle=":", label="99% unchanged")
        axes.set(title=algorithm, xlabel="optimiser steps apart", yscale="log")
        axes.set_xticks(GAPS, map(str, GAPS))
        axes.set_yticks((0.1, 1, 10, 100), ("0.1", "1", "10", "100"))

    return panels(ALGORITHMS, draw, "BF16 weights changed, %", height=3.5)


def utilisation_plot(replays: Replays) -> bytes:
    def draw(axes: Axes, copy: str) -> None:
        for index, (name, series) in enumerate(replays[copy].items()):
            rates = [replay.mbit_per_s for replay in series]
            _line(axes, rates, [r.percent(with_uplink=True) for r in series], index, name)
            _line(axes, rates, [r.percent(with_uplink=False) for r in series], index, None)
        axes.plot([], [], "--", color="black", linewidth=0.8, label="without the uplink's wait")
        title = copy if copy == "exact" else f"{copy} (rounded)"
        axes.set(title=title, xlabel="each robot's link, Mbit/s", ylim=(0, 100))
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])

    return panels(replays, draw, "learner utilisation, %", height=3.5)


def _line(axes: Axes, xs: list[float], ys: list[float], index: int, label: str | None) -> None:
    """Without a label it is the dashed twin of the line with the same index."""
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    if label:
        axes.plot(xs, ys, marker=marker, color=colour, label=label, markersize=4)
    else:
        axes.plot(xs, ys, "--", color=colour, linewidth=0.8)
