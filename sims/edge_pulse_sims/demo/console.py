"""Shows a run as it goes: a live table on a terminal, and plain lines anywhere else."""

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from typing_extensions import Self

from edge_pulse_sims.demo.record import RobotRecord, RunRecord, size, whole

_REDRAW_EVERY_S = 0.25
_LINE_EVERY_S = 5.0
_LINK_STYLES = {"up": "green", "joining": "yellow", "down": "bold red"}


class RunView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None
        self._shown_phase = ""
        self._next_at_s = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, record: RunRecord) -> None:
        if record.elapsed_s < self._next_at_s and record.phase == self._shown_phase:
            return
        self._shown_phase = record.phase
        self._next_at_s = record.elapsed_s + (_REDRAW_EVERY_S if self._live else _LINE_EVERY_S)
        if self._live:
            progress = ProgressBar(record.plan.steps, record.step, width=72)
            heading = Text(_heading(record))
            self._live.update(Group(heading, progress, Text(), _table(record)), refresh=True)
        else:
            lines = [_heading(record), *(_line(robot) for robot in record.robots)]
            self._console.out("\n".join(lines), highlight=False)


def summary(record: RunRecord) -> str:
    lines = [f"learner  digest {record.digest[:16]}"]
    for robot in record.robots:
        returns = [whole(episode.total_return) for episode in robot.episodes] or ["-"]
        lines.append(
            f"{robot.name}  digest {(robot.stored_digest or 'none')[:16]}  "
            f"return {returns[0]} -> {returns[-1]}  "
            f"patches {robot.patches}, snapshots {robot.snapshots}"
        )
    if cost := record.mean_cost:
        lines += ["", f"Mean bytes per update, over {len(record.costs)} updates:"]
        lines += [
            f"  {name:<42}{byte_count:>9,}  {byte_count / cost.patch:.1f}x"
            for name, byte_count in cost.by_format(record.plan)
        ]
    return "\n".join([*lines, "", record.verdict])


def _heading(record: RunRecord) -> str:
    learner = f"step {record.step:,} of {record.plan.steps:,}, version {record.version}"
    return f"{record.elapsed_s:3.0f} s  {record.phase}: {learner}"


def _link_state(robot: RobotRecord) -> str:
    if not robot.link_up:
        return "down"
    return "up" if robot.connected else "joining"


def _last_return(robot: RobotRecord) -> str:
    return whole(robot.episodes[-1].total_return if robot.episodes else None)


def _line(robot: RobotRecord) -> str:
    return (
        f"       {robot.name}  {robot.profile.name:<9} {_link_state(robot):<7}  "
        f"version {whole(robot.running_version):>3}  received {size(robot.bytes_down):>8}  "
        f"return {_last_return(robot):>5}"
    )


def _table(record: RunRecord) -> Table:
    table = Table(
        "robot", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    table.add_column("link", min_width=17)
    for title in ("version", "patches", "snapshots", "received", "return"):
        table.add_column(title, justify="right")
    for robot in record.robots:
        state = _link_state(robot)
        table.add_row(
            Text(robot.name),
            Text.assemble(f"{robot.profile.name:<10}", (state, _LINK_STYLES[state])),
            whole(robot.running_version),
            str(robot.patches),
            str(robot.snapshots),
            size(robot.bytes_down),
            _last_return(robot),
        )
    return table
