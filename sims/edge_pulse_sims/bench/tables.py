"""The results as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from edge_pulse_sims.bench.plan import BUDGET_LABEL, MAX_ERROR, OURS, RATES_MBIT_PER_S
from edge_pulse_sims.bench.results import (
    Cost,
    Point,
    Wire,
    Workload,
    delivery_s,
    interval,
    return_change_percent,
)


def sizes(workloads: list[Workload]) -> str:
    def row(workload: Workload) -> list[str]:
        least = min(cost.patch_bytes for cost in workload.costs.values())
        cells = [
            f"**{cost.patch_bytes:,.0f}**" if cost.patch_bytes == least else whole(cost.patch_bytes)
            for cost in workload.costs.values()
        ]
        ratio = workload.dense_float32_bytes / workload.costs[OURS].patch_bytes
        return [
            _title(workload),
            f"{figure(100 * workload.changed_share)}%",
            *cells,
            _times(ratio),
        ]

    header = ["workload", "values changed", *workloads[0].costs, f"dense float32 ÷ {OURS}"]
    return table(header, map(row, workloads))


def wire(wires: dict[str, Wire]) -> str:
    return table(
        ["trace", "patch", "link, down", "link, up", "dense float32 ÷ both directions"],
        (
            [task, *map(figure, (w.patch_bytes, w.bytes_down, w.bytes_up)), _times(w.ratio)]
            for task, w in wires.items()
        ),
    )


def returns(tradeoffs: dict[str, list[Point]]) -> str:
    def row(task: str, points: list[Point]) -> list[str]:
        training, shipped = points[0], next(p for p in points if p.max_error == MAX_ERROR)
        means = (interval(point.returns) for point in (training, shipped))
        cells = (f"{mean.mean:,.0f} ± {mean.margin:,.0f}" for mean in means)
        return [task, str(len(shipped.returns)), *cells, _change(shipped, training)]

    header = ["robot", "episodes each", "training policy", BUDGET_LABEL, "paired difference"]
    return table(header, (row(*item) for item in tradeoffs.items()))


def tradeoff(tradeoffs: dict[str, list[Point]]) -> str:
    return table(
        ["robot", "published", "bytes per update", "mean error", "worst error", "return"],
        (
            [
                task,
                f"budget {p.max_error}" if p.max_error else f"{p.precision}, every {p.every}",
                whole(p.bytes_per_update),
                f"{p.mean_error:.4f}",
                f"{p.worst_error:.4f}",
                _change(p, points[0]),
            ]
            for task, points in tradeoffs.items()
            for p in points[1:]
        ),
    )


def budget_time(workloads: list[Workload]) -> str:
    return table(
        ["robot", "PPO update with its batch", BUDGET_LABEL, "share"],
        (
            [
                w.name,
                duration(w.update_cpu_s),
                duration(w.budget_cpu_s),
                f"{w.budget_cpu_s / w.update_cpu_s:.1%}",
            ]
            for w in workloads
            if w.budget_cpu_s
        ),
    )


def losses(workloads: list[Workload]) -> str:
    """Per workload and measure, the best rival if it beats us."""

    def best_rival(workload: Workload, measure: Callable[[Cost], float]) -> str:
        best = min(workload.costs, key=lambda label: measure(workload.costs[label]))
        if best == OURS:
            return ""
        return f"{best}, {measure(workload.costs[OURS]) / measure(workload.costs[best]):.2f}x"

    return table(
        ["workload", "fewer bytes", *(f"sooner at {rate} Mbit/s" for rate in RATES_MBIT_PER_S)],
        (
            [
                _title(w),
                best_rival(w, lambda cost: cost.patch_bytes),
                *(best_rival(w, partial(delivery_s, w, mbit_per_s=r)) for r in RATES_MBIT_PER_S),
            ]
            for w in workloads
        ),
    )


def costs(workloads: list[Workload]) -> str:
    header = ["format", "encode", "apply", "encode, peak MB", "apply, peak MB"]
    header += [f"{rate} Mbit/s" for rate in RATES_MBIT_PER_S]

    def row(workload: Workload, label: str, cost: Cost) -> list[str]:
        usages = cost.encode, cost.apply
        return [
            label,
            *(duration(usage.cpu_s) for usage in usages),
            *("unknown" if u.peak_bytes is None else f"{u.peak_bytes / 1e6:,.1f}" for u in usages),
            *(duration(delivery_s(workload, cost, rate)) for rate in RATES_MBIT_PER_S),
        ]

    return "\n\n".join(
        f"### {_title(w)} ({w.values:,} values)\n\n"
        + table(header, (row(w, *item) for item in w.costs.items()))
        for w in workloads
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(
        f"| {' | '.join(c.replace('|', '&#124;') for c in cells)} |" for cells in lines
    )


def _title(workload: Workload) -> str:
    return f"{workload.name}, {workload.precision}"


def _change(point: Point, training: Point) -> str:
    change = return_change_percent(point, training)
    return f"{change.mean:+.1f}% ± {change.margin:.1f}"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1000 * seconds)} ms"


def _times(ratio: float) -> str:
    return f"{figure(ratio)}x"


def figure(value: float) -> str:
    return whole(value) if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def whole(value: float) -> str:
    return f"{value:,.0f}"
