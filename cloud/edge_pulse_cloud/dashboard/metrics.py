"""Statuses in Prometheus's text format.

Versions are values, never labels: a trainer publishes thousands, and each would start new series.
"""

from collections.abc import Callable, Mapping
from typing import get_args

from edge_pulse_cloud.status.model import ChannelStatus, Device, Presence, Problem

MAX_DEVICES_WITH_SERIES = 2_000

_OF_DEVICES: dict[str, tuple[str, Callable[[Device], float | None]]] = {
    "online": ("1 if it is online.", lambda d: d.presence == "online"),
    "problems": ("How many problems it has.", lambda d: len(d.problems)),
    "last_report_timestamp_seconds": ("When it last reported.", lambda d: d.seen_at),
    "version": (
        "The published version that it runs.",
        lambda d: d.running.origin if d.running else None,
    ),
    "return_mean": ("Its latest mean return.", lambda d: d.returns.mean if d.returns else None),
    "received_bytes_total": ("Bytes that it received.", lambda d: d.counts.bytes_received),
    "missed_deadlines_total": ("Its late control steps.", lambda d: d.counts.missed_deadlines),
}


def render_metrics(statuses: list[ChannelStatus]) -> str:
    families: dict[str, list[str]] = {}
    for status in statuses:
        _add_channel(status, families)
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _add_channel(status: ChannelStatus, families: dict[str, list[str]]) -> None:
    def family(name: str, text: str, label: str, values: Mapping[str, float | None]) -> None:
        name, kind = f"edge_pulse_{name}", "counter" if name.endswith("_total") else "gauge"
        lines = families.setdefault(name, [f"# HELP {name} {text}", f"# TYPE {name} {kind}"])
        for key, value in values.items():
            own = f",{label}={_quoted(key)}" if label else ""
            if value is not None:
                lines.append(f"{name}{{channel={_quoted(status.channel)}{own}}} {value + 0!r}")

    def gauge(name: str, text: str, value: float | None) -> None:
        family(name, text, "", {"": value})

    devices, totals = status.devices, status.totals
    presences = {name: sum(d.presence == name for d in devices) for name in get_args(Presence)}
    problems = {name: sum(name in d.problems for d in devices) for name in get_args(Problem)}
    family("devices", "Enrolled devices.", "presence", presences)
    family("devices_with_problem", "Devices that need attention.", "problem", problems)
    gauge("devices_behind", "Devices not on their target.", sum(d.is_behind for d in devices))
    gauge("trust_epoch", "Rises with each change of keys.", status.epoch)
    gauge("disk_full", "1 if the fleet folder's disk is full.", status.is_disk_full)
    gauge("received_bytes", "Received by the enrolled devices.", totals.bytes_received)
    gauge("sent_bytes", "Sent by the enrolled devices.", totals.bytes_sent)
    gauge("whole_bytes", "What their releases would take, each sent whole.", totals.whole_bytes)

    broker, held_back = status.broker, status.held_back
    is_down = broker is not None and broker.state == "unreachable"
    gauge("served", "1 if a process holds the channel's lease.", status.is_served)
    if broker and broker.state != "unknown":
        gauge(
            "broker_connected", "1 if that process reaches the broker.", broker.state == "connected"
        )
    causes: dict[str, float | None] = (
        {broker.cause or "": broker.since} if broker and is_down else {}
    )
    family("broker_unreachable_since_timestamp_seconds", "While it is.", "cause", causes)
    next_release: dict[str, float] = {status.next_release: 1}
    family("next_release", "Who gets the next release at once.", "to", next_release)
    states: dict[str, float] = {held_back.state: held_back.version} if held_back else {}
    family("held_back_version", "The newest release, if it is not in service.", "state", states)

    last = status.rollouts[0] if status.rollouts else None
    running = last if last and last.is_open else None
    gauge("rollout_stage", "From 1; 0 without a rollout.", running.stage if running else 0)
    gauge(
        "rollout_canaries", "Devices given the candidate.", len(running.canaries) if running else 0
    )
    ended = next((each for each in status.rollouts if not each.is_open), None)
    if ended:
        family("last_rollout", "How the last rollout ended.", "state", {ended.state: 1})

    versions = {
        "channel": status.release.origin if status.release else None,
        "newest": status.newest_version,
        "candidate": running.candidate if running else None,
    }
    family("release_version", "The published version in this role.", "role", versions)
    returns = {each.version: each.returns for each in status.releases if each.returns}
    by_role = {role: returns[version] for role, version in versions.items() if version in returns}
    for name, field, text in (
        ("episodes", "episodes", "Episodes reported on it."),
        ("falls", "falls", "Episodes on it that ended in a fall."),
        ("return_mean", "mean", "Their mean return."),
        ("return_stddev", "deviation", "The standard deviation of their returns."),
    ):
        values = {role: getattr(each, field) for role, each in by_role.items()}
        family(f"release_{name}", text, "role", values)

    seen = [device for device in devices if device.seen_at is not None]
    listed = seen[:MAX_DEVICES_WITH_SERIES]
    gauge("devices_without_series", "Devices beyond the limit on series.", len(seen) - len(listed))
    for name, (text, value_of) in _OF_DEVICES.items():
        family(f"device_{name}", text, "device", {each.name: value_of(each) for each in listed})


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
