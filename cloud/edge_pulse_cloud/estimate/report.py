"""An estimate as JSON for programs and as tables for people, at a link's rate."""

import argparse
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from edge_pulse.events import printable
from edge_pulse_cloud.estimate.measure import BUDGET, DENSE, EXACT, OURS, Costs, Estimate, total
from edge_pulse_cloud.tables import table

REPORT_FORMAT = 1
_TITLES = {
    OURS: "edge-pulse",
    DENSE: "dense",
    "zstd": "zstd",
    "xor_zstd": "XOR + zstd",
    "paper": "paper's format",
}
_LEGEND = """\
dense: every tensor as it is. zstd: the same at level 3. XOR + zstd: changed bits, by byte plane.
paper's format: the positions and new values of changed weights, as in PULSE (arXiv 2602.03839).
Times are bytes over the rate. They leave out latency, loss, signatures and MQTT framing."""

Report = dict[str, Any]

_RATE = re.compile(
    r"(\d+\.?\d*|\.\d+)\s*([kmg]?)(bits?|bytes?|b)(?:/s|/sec|ps)?", re.IGNORECASE | re.ASCII
)
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9}
_MOST_BITS_PER_S = 1e15


def summarise(estimate: Estimate, link_bits_per_s: float) -> Report:
    tensors = []
    for name, shape in estimate.shapes.items():
        shares = {
            precision: total(u.tensors[name] for u in costs.updates if name in u.tensors).share
            for precision, costs in estimate.costs.items()
        }
        if any(name in update.tensors for update in estimate.costs[EXACT].updates):
            tensors.append({"name": name, "shape": list(shape), "share_changed": shares})
    return {
        "format": REPORT_FORMAT,
        "link_bits_per_s": link_bits_per_s,
        "tensors": tensors,
        "precisions": {
            precision: {"rounded": precision != EXACT, **_summary(costs, link_bits_per_s)}
            | (estimate.budget if precision == BUDGET else {})
            for precision, costs in estimate.costs.items()
        },
        "notes": estimate.notes,
    }


def _summary(costs: Costs, link_bits_per_s: float) -> Report:
    mean_bytes = {name: fmean(update.bytes[name] for update in costs.updates) for name in _TITLES}
    return {
        "share_changed": total(update.changes for update in costs.updates).share,
        "mean_bytes": mean_bytes,
        "mean_seconds": {name: 8 * size / link_bits_per_s for name, size in mean_bytes.items()},
        "snapshot_bytes": costs.snapshot_bytes,
        "snapshot_seconds": 8 * costs.snapshot_bytes / link_bits_per_s,
        "updates": [
            {"from": u.old, "to": u.new, "share_changed": u.changes.share, "bytes": u.bytes}
            for u in costs.updates
        ],
    }


def as_text(report: Report) -> str:
    precisions = report["precisions"]
    labels = [f"{name} (rounded)" if p["rounded"] else name for name, p in precisions.items()]
    columns = list(precisions.values())
    exact = precisions[EXACT]
    count = len(exact["updates"])
    mean = f", mean of {count}" if count > 1 else ""

    changed = [["Share of weights changed" + mean, "shape", *labels]]
    for tensor in report["tensors"]:
        shape = "x".join(map(str, tensor["shape"])) or "scalar"
        changed.append([tensor["name"], shape, *map(_percent, tensor["share_changed"].values())])
    changed.append(["all", "", *(_percent(column["share_changed"]) for column in columns)])

    sizes = [["Bytes per update" + mean, *labels]]
    times = [[f"Time at {rate_text(report['link_bits_per_s'])}", *labels]]
    ratios = [["Times smaller than", *labels]]
    for name, title in _TITLES.items():
        sizes.append([title, *(f"{c['mean_bytes'][name]:,.0f}" for c in columns)])
        times.append([title, *(_duration(c["mean_seconds"][name]) for c in columns)])
        if name != OURS:
            own = [_ratio(c["mean_bytes"][name], c) for c in columns]
            ratios.append([f"{title}, at the same precision", *own])
    if len(columns) > 1:
        ratios.append(["dense, exact", *(_ratio(exact["mean_bytes"][DENSE], c) for c in columns)])
    first = "edge-pulse, first download"
    sizes.append([first, *(f"{column['snapshot_bytes']:,}" for column in columns)])
    times.append([first, *(_duration(column["snapshot_seconds"]) for column in columns)])

    tables = [changed, sizes, ratios, times]
    if count > 1:
        each = [["edge-pulse's bytes for the update to", *labels]]
        for updates in zip(*(column["updates"] for column in columns), strict=True):
            each.append([updates[0]["to"], *(f"{u['bytes'][OURS]:,}" for u in updates)])
        tables.insert(2, each)
    if budget := precisions.get(BUDGET):
        names = [budget["updates"][0]["from"], *(update["to"] for update in budget["updates"])]
        errors = zip(names, (f"{error:g}" for error in budget["action_errors"]), strict=True)
        tables.append(
            [[f"Action error, for a budget of {budget['max_error']:g}", "RMS"], *map(list, errors)]
        )
    closing = [_LEGEND, *map(printable, report["notes"])]
    if len(columns) > 1:
        closing.insert(1, "A rounded precision changes the weights, and so the actions.")
    return "\n\n".join([*map(_table, tables), "\n".join(closing)])


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = table(rows, right=range(1, len(rows[0])))
    return "\n".join([lines[0], "-" * len(lines[0]), *lines[1:]])


def _ratio(baseline_bytes: float, column: Report) -> str:
    return f"{baseline_bytes / column['mean_bytes'][OURS]:,.2f}x"


def _percent(share: float) -> str:
    """0% and 100% mean none and all."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def bits_per_second(text: str) -> float:
    """An argparse type for 64kbit, 1Mbit/s, 1.5Mbps or 100kB/s. A capital B alone is a byte."""
    if found := _RATE.fullmatch(text.strip()):
        amount, prefix, unit = found.groups()
        is_bytes = unit == "B" or unit.lower().startswith("byte")
        rate = float(amount) * _PREFIXES[prefix.lower()] * (8 if is_bytes else 1)
        if 1 <= rate <= _MOST_BITS_PER_S:
            return rate
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a rate; write it with its unit, such as 64kbit, 1Mbit/s or 100kB/s"
    )


def rate_text(bits_per_s: float) -> str:
    for prefix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if bits_per_s >= size:
            return f"{bits_per_s / size:g} {prefix}bit/s"
    return f"{bits_per_s:g} bit/s"
