"""The results as Markdown tables and SVG plots."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from matplotlib.axes import Axes

from edge_pulse_sims.bench.paper.lockstep import Outcome
from edge_pulse_sims.bench.paper.plan import ALGORITHMS, GAPS, PPO, PRECISIONS, rate_label
from edge_pulse_sims.bench.paper.seven_billion import Sync
from edge_pulse_sims.bench.paper.sparsity import Counts, Run, Sparsity
from edge_pulse_sims.bench.paper.utilisation import Replay, Replays, Scripts
from edge_pulse_sims.bench.plots import panels
from edge_pulse_sims.bench.results import interval
from edge_pulse_sims.bench.tables import duration, figure, table, whole

_CLAIM_PERCENT = 99
_GBIT_PER_S = (0.2, 20)
_COLOURS = ("#666666", "#d55e00", "#0072b2", "#009e73")
_MARKERS = "s^oD"


def by_precision(runs: Mapping[Run, Sparsity]) -> str:
    header = [f"{name}, {span}" for span in ("1 step", "1 round") for name in PRECISIONS]
    return table(
        ["trainer", "rate", *header],
        (
            [
                run.algorithm,
                rate_label(run.rate),
                *(_share(c, name) for c in (s.by_gap[1], s.per_round) for name in PRECISIONS),
            ]
            for run, s in runs.items()
        ),
    )


def by_gap(runs: Mapping[Run, Sparsity]) -> str:
    return table(
        ["trainer", "rate", "precision", "1 step", *map(str, GAPS[1:])],
        (
            [
                run.algorithm,
                rate_label(run.rate),
                name,
                *(_share(s.by_gap.get(gap), name) for gap in GAPS),
            ]
            for name in ("BF16", "FP16", "float32")
            for run, s in runs.items()
        ),
    )


def by_width(runs: Mapping[Run, Sparsity]) -> str:
    return _side_by_side("weights", ((run, whole(s.weights), s) for run, s in runs.items()))


def by_delay(runs: Mapping[Run, Sparsity]) -> str:
    rows = ((run, str(run.delay_rounds), s) for run, s in runs.items())
    return _side_by_side("delay, rounds", rows)


def learning(returns: Mapping[float, list[float]], runs: Mapping[Run, Sparsity]) -> str:
    steps = {run.rate: s.by_gap[1] for run, s in runs.items() if run.algorithm == PPO}

    def row(rate: float) -> list[str]:
        gains = [a - b for a, b in zip(returns[rate], returns[0.0], strict=True)]
        mean, gain = interval(returns[rate]), interval(gains)
        return [
            rate_label(rate),
            _share(steps.get(rate), "BF16"),
            f"{mean.mean:,.1f} ± {mean.margin:,.1f}",
            f"{gain.mean:+,.1f} ± {gain.margin:,.1f}" if rate else "",
        ]

    return table(["rate", "BF16, 1 step", "return", "gain over rate 0"], map(row, returns))


def lockstep(outcomes: Mapping[str, Outcome]) -> str:
    rows = (
        [name, *map(str, (o.patches, o.snapshots, o.reconnections)), f"`{o.digest[:24]}`"]
        for name, o in outcomes.items()
    )
    header = ["sent as", "patches applied", "snapshots applied", "reconnections", "digest"]
    is_same = len({outcome.digest for outcome in outcomes.values()}) == 1
    return f"{table(header, rows)}\n\nThe digests {'are equal' if is_same else '**differ**'}."


def round_costs(scripts: Scripts) -> str:
    return table(
        ["published copy", "format", "learn", "round and encode", "apply", "bytes down", "up"],
        (
            [
                copy,
                name,
                *map(duration, (s.learn_s, s.encode_s, s.apply_s)),
                *map(whole, (s.down_bytes, s.up_bytes)),
            ]
            for copy, formats in scripts.items()
            for name, s in formats.items()
        ),
    )


def utilisation(replays: Replays) -> str:
    rows = [(copy, name, r) for copy, formats in replays.items() for name, r in formats.items()]
    loads = [replay.load_average for *_, series in rows for replay in series]

    def cell(replay: Replay) -> str:
        return f"{replay.percent(with_uplink=True):.0f} ({replay.percent(with_uplink=False):.0f})"

    def uplink_share(replay: Replay) -> str:
        return f"{100 * fmean(r.up_s / (r.up_s + r.down_s) for r in replay.rounds):.0f}%"

    links = [f"{replay.mbit_per_s:g} Mbit/s" for replay in rows[0][2]]
    body = table(
        ["published copy", "format", *links, f"uplink's share of the wait at {links[0]}"],
        ([copy, name, *map(cell, series), uplink_share(series[0])] for copy, name, series in rows),
    )
    return f"{body}\n\nThe machine's load average was {min(loads):.1f} to {max(loads):.1f}."


def seven_billion(syncs: list[Sync]) -> str:
    def row(sync: Sync) -> list[str]:
        needed = sync.gbit_per_s_for_target
        return [
            sync.name,
            figure(sync.size_bytes / 1e6),
            *(duration(time_s) if time_s else "0" for time_s in (sync.encode_s, sync.apply_s)),
            *(f"{sync.percent(rate):.0f}%" for rate in _GBIT_PER_S),
            "never" if needed is None else f"{needed:.2g} Gbit/s",
        ]

    rates = (f"at {rate:g} Gbit/s" for rate in _GBIT_PER_S)
    return table(["calculated", "MB", "encode", "apply", *rates, "90% needs"], map(row, syncs))


def _side_by_side(varied: str, entries: Iterable[tuple[Run, str, Sparsity]]) -> str:
    """BF16, with a pair of columns for each rate."""
    columns: dict[str, None] = {}
    rows: dict[tuple[str, str], list[str]] = {}
    for run, label, sparsity in entries:
        for span, counts in (("1 step", sparsity.by_gap[1]), ("1 round", sparsity.per_round)):
            columns[f"{rate_label(run.rate)}, {span}"] = None
            rows.setdefault((run.algorithm, label), []).append(_share(counts, "BF16"))
    return table(["trainer", varied, *columns], ([*key, *cells] for key, cells in rows.items()))


def _share(counts: Counts | None, precision: str) -> str:
    if counts is None:
        return ""
    percent = counts.percent(precision)
    return f"**{percent:.2f}**" if percent >= _CLAIM_PERCENT else f"{percent:.2f}"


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
