"""Holds a fleet of real MQTT subscribers at one release a second, and prints what that costs.

It needs Mosquitto. The first run records its releases, which takes up to two minutes more. A
machine that is too slow for the fleet is a result: it prints the lag, and the time to recover.
"""

import argparse
import os
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import rig
from benchmarks.load import releases
from benchmarks.load.fleet import Outcome, Phase, Shape, measure
from edge_pulse_sims.bench import tables
from edge_pulse_sims.bench.folder import load_releases

BASELINE_DEVICES = 10
MOST_EXTRA_RELEASE_BYTES = 0.10
MOST_BOOT_SNAPSHOTS = 10
MOST_SLOWDOWN_S = 0.25  # a backlog that grew by 1% of each period would exceed it
_USUAL = ("received", "trust_changed", "link_slow", "link_recovered", "stale", "fresh")

Table = list[list[str]]


def delays_s(outcome: Outcome, applies: bool | None = None) -> np.ndarray:
    """By device and release: the time until it held that release, or a later one."""
    versions, published_at = list(outcome.published_at), list(outcome.published_at.values())
    rows = []
    for record in outcome.records:
        if applies in (None, record.applies):
            held, times = zip(*((head.version, at) for head, at in record.arrivals), strict=True)
            rows.append(np.array(times)[np.searchsorted(held, versions)] - published_at)
    return np.array(rows)


def bare_delays_s(outcome: Outcome) -> np.ndarray:
    sent = list(enumerate(outcome.bare_published_at))
    return np.array(
        [[r.bare_arrivals.get(index, np.inf) - at for index, at in sent] for r in outcome.records]
    )


def thirds(delays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = max(delays.shape[1] // 3, 1)
    return delays[:, :count], delays[:, -count:]


def release_bytes(phase: Phase) -> int:
    """Chunks, pushed or asked for, heads and offers: all but the answers to reports."""
    return phase.meters.sent_bytes.total() - phase.meters.sent_bytes["Answer"]


def signs_of_overload(outcome: Outcome) -> list[str]:
    first, last = thirds(delays_s(outcome))
    slowdown_s, period_s = np.median(last) - np.median(first), outcome.shape.period_s
    published_at = list(outcome.published_at.values())
    late_s = published_at[-1] - published_at[0] - (len(published_at) - 1) * period_s
    reconnected = sum(record.reconnections > 0 for record in outcome.records)
    left = sum(record.notices["link_slow"] > 0 for record in outcome.records)
    signs = {
        f"the median delay grew by {slowdown_s:.2f} s": slowdown_s > MOST_SLOWDOWN_S,
        "devices ended over two releases behind": np.percentile(last, 99) > 2 * period_s,
        f"publishing fell {late_s:.1f} s behind": late_s > period_s,
        f"{left:,} devices left the stream to skip releases": left,
        f"{reconnected:,} devices reconnected": reconnected,
    }
    return [sign for sign, is_shown in signs.items() if is_shown]


def verdict(outcome: Outcome) -> str:
    """A fleet that does not recover has no outcome, since `measure` waits for every device."""
    delays, signs = delays_s(outcome), signs_of_overload(outcome)
    return (
        f"{'Overloaded: ' + '; '.join(signs) if signs else 'The fleet kept up'}. The worst lag was "
        f"{delays.max():.1f} s, and every device held the last release {delays[:, -1].max():.1f} s "
        "after it was published."
    )


def missed_bounds(small: Outcome, large: Outcome) -> list[str]:
    """Devices that lag fetch patches of their own, so bytes are bounded only while all keep up."""
    extra = release_bytes(large.phases["stream"]) / release_bytes(small.phases["stream"]) - 1
    snapshots = large.phases["boot"].meters.sent_bytes.total() / large.snapshot_bytes
    bounds = {"devices dropped or refused something": not _troubles(large)}
    if not (signs_of_overload(small) or signs_of_overload(large)):
        bounds[f"release bytes differ by {extra:.1%}"] = abs(extra) <= MOST_EXTRA_RELEASE_BYTES
        bounds[f"first boots cost {snapshots:.1f} snapshots"] = snapshots <= MOST_BOOT_SNAPSHOTS
    return [problem for problem, holds in bounds.items() if not holds]


def _troubles(outcome: Outcome) -> Counter[str]:
    notices = sum((record.notices for record in outcome.records), Counter())
    return Counter({k: n for k, n in notices.items() if k not in _USUAL})


def _delay_table(small: Outcome, large: Outcome) -> Table:
    shape, everyone = large.shape, delays_s(large)
    first, last = thirds(everyone)
    rows = {
        f"Applied and stored, {shape.appliers:,} of {shape.devices:,}": delays_s(large, True),
        f"Verified or applied, all {shape.devices:,}": everyone,
        "The same, first third of the run": first,
        "The same, last third": last,
        f"Bare MQTT message of {large.bare_bytes:,} bytes, all": bare_delays_s(large),
        f"Applied and stored, fleet of {small.shape.devices}": delays_s(small),
        f"Bare MQTT message, fleet of {small.shape.devices}": bare_delays_s(small),
    }
    return [["from publishing until", "p50", "p99", "worst", "later than the next"]] + [
        [
            name,
            *(f"{1000 * s:,.0f} ms" for s in np.percentile(delays, (50, 99, 100), method="higher")),
            f"{np.mean(delays > shape.period_s):.1%}",
        ]
        for name, delays in rows.items()
    ]


def _bytes_table(small: Outcome, large: Outcome) -> Table:
    phases = {
        f"Stream, {small.shape.devices} devices": small.phases["stream"],
        f"Stream, {large.shape.devices:,}": large.phases["stream"],
        f"First boots, {large.shape.devices:,}": large.phases["boot"],
        f"Rotation, {large.shape.devices:,}": large.phases["rotation"],
    }
    columns = {
        "chunks": ["Chunk"],
        "heads": ["Head"],
        "offers": ["Offer", "CrowdOffer"],
        "keys": ["TrustList", "Grant"],
        "answers": ["Answer"],
    }
    table = [["the publisher's bytes", *columns, "all sent", "all received"]]
    for name, phase in phases.items():
        sent, received = phase.meters.sent_bytes, phase.meters.received_bytes
        sizes = [sum(sent[kind] for kind in kinds) for kinds in columns.values()]
        table.append([name, *(f"{size:,}" for size in (*sizes, sent.total(), received.total()))])
    return table


def _cost_table(small: Outcome, large: Outcome) -> Table:
    devices, added = large.shape.devices, large.shape.devices - small.shape.devices
    stream, base = large.phases["stream"], small.phases["stream"]
    rows = {}
    for party in ("publisher", "broker"):
        share = stream.cpu_s[party] / stream.lasted_s - base.cpu_s[party] / base.lasted_s
        memory_bytes = large.memory_bytes[party] - small.memory_bytes[party]
        rows[f"CPU in the stream, {party}"] = f"{1e6 * share / added:,.0f} µs a second"
        rows[f"Memory, {party}"] = f"{memory_bytes / added / 1000:.1f} KB"
    for name, phase in (("first boot", "boot"), ("rotation", "rotation")):
        spent_s = large.phases[phase].cpu_s
        for party in ("publisher", "broker"):
            rows[f"CPU for a {name}, {party}"] = f"{1000 * spent_s[party] / devices:.2f} ms"
    for kind, phase in (("Status", stream), ("Report", stream), ("Fetch", large.phases["boot"])):
        if count := phase.meters.received[kind]:
            each_us = 1e6 * phase.meters.handling_cpu_s[kind] / count
            size = phase.meters.received_bytes[kind] / count
            rows[f"Verifying and handling a {kind}"] = f"{each_us:,.0f} µs, {size:,.0f} bytes"
    rows["Disk for reports after the stream"] = f"{large.reports_bytes / devices / 1000:.1f} KB"
    return [["cost", "per device"], *map(list, rows.items())]


def _print_summary(small: Outcome, large: Outcome) -> None:
    boot, stream, rotation = (large.phases[name] for name in ("boot", "stream", "rotation"))
    ours, baseline = release_bytes(stream), release_bytes(small.phases["stream"])
    booted_s = max(record.arrivals[0][1] for record in large.records) - boot.started_at
    rotated_s = max(record.arrivals[-1][1] for record in large.records) - rotation.started_at
    cores = (f"{party} {spent / stream.lasted_s:.2f}" for party, spent in stream.cpu_s.items())
    print(
        f"- {large.shape.releases} patches of {np.mean(large.patch_bytes):,.0f} bytes on average. "
        f"The snapshot has {large.snapshot_bytes:,} bytes.",
        f"- Release bytes: {ours:,} against {baseline:,} ({ours / baseline - 1:+.1%}).",
        f"- First boots: {boot.meters.sent_bytes.total() / large.snapshot_bytes:.1f} snapshots' "
        f"bytes. The last device had its snapshot after {booted_s:.1f} s.",
        f"- The last device was in the new epoch {rotated_s:.1f} s after the rotation.",
        f"- Reports heard in the stream: {stream.meters.received['Report']:,}.",
        f"- Cores in use in the stream: {', '.join(cores)}.",
        f"- {verdict(large)}",
        sep="\n",
    )


def _recording(path: Path, count: int) -> Path:
    if not path.exists() or len(load_releases(path)) < count:
        print(f"recording {count} releases in {path}", file=sys.stderr)
        command = [sys.executable, "-m", releases.__name__, path.absolute(), str(count)]
        subprocess.run(command, cwd=rig.ROOT, check=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--appliers", type=int, default=50, help="how many also apply and store")
    parser.add_argument("--releases", type=int, default=90, help="enough for each periodic Status")
    parser.add_argument("--processes", type=int, default=2, help="for each kind of device")
    parser.add_argument("--stall-s", type=float, default=0, help="stop the devices once, so long")
    parser.add_argument("--recording", type=Path, default=Path("runs/load-releases.npz"))
    args = parser.parse_args()
    if not (1 <= args.appliers <= args.devices > BASELINE_DEVICES):
        parser.error(f"use over {BASELINE_DEVICES} devices, of which at least one applies")
    if args.releases < 3 or args.processes < 1:
        parser.error("use at least 3 releases and 1 process")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the broker inherits it

    recording, load_before = _recording(args.recording, 1 + args.releases), os.getloadavg()[0]
    shape = Shape(BASELINE_DEVICES, BASELINE_DEVICES, args.releases, 10, args.processes)
    small = measure(shape, recording, rotates=False)
    shape = Shape(args.devices, args.appliers, args.releases, 10, args.processes, 1, args.stall_s)
    large = measure(shape, recording, rotates=True)

    for table in (_delay_table, _bytes_table, _cost_table):
        header, *rows = table(small, large)
        print(tables.table(header, rows), end="\n\n")
    _print_summary(small, large)
    print(f"- Load average at the start: {load_before:.1f}, on {os.cpu_count()} cores.")
    missed = missed_bounds(small, large)
    rig.require(not missed, "; ".join(missed))


if __name__ == "__main__":
    rig.run(main)
