"""A run as one HTML page, with no script and nothing loaded from elsewhere."""

import base64
import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from typing import NamedTuple

from edge_pulse_sims.demo.plan import TASK
from edge_pulse_sims.demo.record import RobotRecord, RunRecord, size, whole

_CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src data:"
Point = tuple[float, float]

_WIDTH = 880
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 16, 12, 42
_MAX_TICKS = 8


class Clip(NamedTuple):
    caption: str
    mp4: bytes


class TimeChart:
    """Inline SVG, coloured by the page's CSS classes. The y axis covers 0 and all of `values`."""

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


def render_report(record: RunRecord, clips: Sequence[Clip] = ()) -> str:
    style = files("edge_pulse_sims.demo").joinpath("report.css").read_text(encoding="utf-8")
    plan = record.plan
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">
<title>edge-pulse demo</title>
<style>{style}</style>
<h1>edge-pulse demo</h1>
<p class="verdict {"bad" if record.differing else "good"}">{escape(record.verdict)}</p>
<p class="note">PPO trained {TASK} for {record.step:,} steps with seed {plan.seed}. Its releases
were signed, encrypted and sent through {escape(record.broker)}. The run took
{record.elapsed_s:.0f} s. The last release's digest begins
<code>{escape(record.digest[:12])}</code>.</p>
{_robots(record)}
{_clips(clips)}
{_returns(record)}
{_versions(record)}
{_costs(record)}
{_links(record)}
</html>
"""


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]], css_class: str = "") -> str:
    """Titles and cells are HTML."""
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return (
        f'<div class="scroll"><table class="{css_class}"><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _label(index: int, robot: RobotRecord) -> str:
    return f'<b class="s{index}">●</b> {escape(robot.name)} ({escape(robot.profile.name)})'


def _figure(record: RunRecord, chart: TimeChart) -> str:
    for index, robot in enumerate(record.robots):
        for outage in robot.outages:
            tooltip = f"{robot.name}: link down for {outage.end_s - outage.start_s:.1f} s"
            chart.band(outage.start_s, outage.end_s, f"s{index}", tooltip)
    keys = [_label(index, robot) for index, robot in enumerate(record.robots)]
    legend = "".join(f"<span>{key}</span>" for key in [*keys, '<b class="learner">- -</b> learner'])
    return f'<p class="legend">{legend}</p><div class="scroll">{chart.svg()}</div>'


def _robots(record: RunRecord) -> str:
    rows = []
    for index, robot in enumerate(record.robots):
        returns = [
            f"{whole(episode.total_return)} <small>version {episode.version}</small>"
            for episode in robot.episodes
        ] or ["-"]
        same = robot not in record.differing
        digest = (
            f"<code>{escape((robot.stored_digest or 'none')[:12])}</code> "
            f'<span class="{"good" if same else "bad"}">{"same" if same else "DIFFERS"}</span>'
        )
        rows.append([_label(index, robot), returns[0], returns[-1], digest])
    return _table(["robot", "first return", "last return", "digest on its disk"], rows)


def _clips(clips: Sequence[Clip]) -> str:
    figures = "".join(
        "<figure><video controls autoplay muted loop playsinline "
        f'src="data:video/mp4;base64,{base64.b64encode(clip.mp4).decode()}"></video>'
        f"<figcaption>{escape(clip.caption)}</figcaption></figure>"
        for clip in clips
    )
    return f'<h2>Before and after</h2><div class="clips">{figures}</div>' if clips else ""


def _returns(record: RunRecord) -> str:
    training = [
        (u.at_s, u.training_return) for u in record.updates if u.training_return is not None
    ]
    returns = [episode.total_return for robot in record.robots for episode in robot.episodes]
    chart = TimeChart("Return over time", record.elapsed_s, returns + [r for _, r in training])
    chart.line(training, "learner")
    for index, robot in enumerate(record.robots):
        chart.line([(e.at_s, e.total_return) for e in robot.episodes], f"s{index}")
        for at_s, version, total_return in robot.episodes:
            tooltip = f"{robot.name}: return {whole(total_return)} on version {version}"
            chart.dot((at_s, total_return), 2.4, f"dot s{index}", tooltip)
    return f"""<h2>Return</h2>
<p class="note">Each dot is one episode, as the robot measured it, at {record.plan.speed:g} times
real speed. The learner's line is a mean of recent training episodes, with exploration noise.
A shaded band is an outage of the link of that colour.</p>
{_figure(record, chart)}"""


def _versions(record: RunRecord) -> str:
    chart = TimeChart("Version over time", record.elapsed_s, [record.version])
    chart.steps([(update.at_s, update.version) for update in record.updates], "learner")
    for index, robot in enumerate(record.robots):
        chart.steps([(arrival.at_s, arrival.version) for arrival in robot.arrivals], f"s{index}")
    for index, robot in enumerate(record.robots):
        for at_s, version, is_snapshot in robot.arrivals:
            if is_snapshot:
                tooltip = f"{robot.name}: snapshot of version {version}"
                chart.dot((at_s, version), 4.5, f"ring s{index}", tooltip)
    return f"""<h2>Version</h2>
<p class="note">The newest release that each robot held. A ring is a snapshot; every other step is a
patch. The fleet was set to keep {record.plan.history} releases for catching up.</p>
{_figure(record, chart)}"""


def _costs(record: RunRecord) -> str:
    cost = record.mean_cost
    if cost is None:
        return ""
    rows = [
        [
            escape(name),
            f"{byte_count:,}",
            f"{byte_count / cost.patch:.1f}x",
            size(byte_count * len(record.costs)),
            f'<div class="bar" style="width:{100 * byte_count / max(cost):.1f}%"></div>',
        ]
        for name, byte_count in cost.by_format(record.plan)
    ]
    rounding = (
        ""
        if record.plan.published_as == "float32"
        else f"The learner trains in float32 and publishes a copy rounded to "
        f"{escape(record.plan.published_as)}; patches carry that copy exactly."
    )
    return f"""<h2>Bytes per update</h2>
<p class="note">Computed from {len(record.costs)} of this run's {len(record.updates) - 1} updates.
MQTT's own bytes are not counted. {rounding}</p>
{_table(["format", "mean bytes", "ratio", "in all", ""], rows, "costs")}"""


def _links(record: RunRecord) -> str:
    titles = ["robot", "bandwidth", "delay", "outages", "time down", "patches", "snapshots"]
    rows = [
        [
            _label(index, robot),
            _rate(robot.profile.down_bits_per_s),
            f"{robot.profile.delay_s * 1000:g} ms",
            str(len(robot.outages)),
            f"{sum(outage.end_s - outage.start_s for outage in robot.outages):.0f} s",
            str(robot.patches),
            str(robot.snapshots),
            size(robot.bytes_down),
            size(robot.bytes_up),
        ]
        for index, robot in enumerate(record.robots)
    ]
    return f"""<h2>Links</h2>
<p class="note">Bytes are counted by each link, and include MQTT, signatures and retries.</p>
{_table([*titles, "received", "sent"], rows)}"""


def _rate(bits_per_s: float) -> str:
    return f"{bits_per_s / 1e6:g} Mbit/s" if bits_per_s >= 1e6 else f"{bits_per_s / 1e3:g} kbit/s"


def _ticks(low: float, high: float) -> range:
    """Whole, round values between `low` and `high`."""
    least = max(1.0, (high - low) / _MAX_TICKS)
    power: int = 10 ** math.floor(math.log10(least))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return range(math.ceil(low / spacing) * spacing, math.floor(high) + 1, spacing)
