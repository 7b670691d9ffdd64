"""One demo from its checks to its report."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rich.console import Console

from edge_pulse import Broker, EdgePulseError
from edge_pulse.events import logger, printable
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse_cloud.dashboard.server import Dashboard
from edge_pulse_cloud.status.view import FleetView
from edge_pulse_sims.demo.console import RunView, summary
from edge_pulse_sims.demo.plan import TASK, Plan
from edge_pulse_sims.demo.report import Clip, render_report
from edge_pulse_sims.demo.run import DemoRun
from edge_pulse_sims.demo.upstream import open_upstream
from edge_pulse_sims.demo.video import film, prepare_filming


def run_demo(
    plan: Plan, broker: Broker | None, password_file: Path | None, out: Path, video: bool
) -> int:
    """Returns the exit status: 0 if every robot ends with the learner's last release."""
    console = Console()

    def say(text: str) -> None:
        console.out("\n".join(map(printable, text.split("\n"))), highlight=False)

    with _exit_on_signals():
        with _library_log(logging.NullHandler()), open_upstream(broker, password_file) as upstream:
            if video:
                prepare_filming()
            folder = new_run_folder(out)
            say(
                f"Training {TASK}, published at {plan.published_as} through {upstream.description}."
            )
            say(f"Keys, releases and logs are in {folder}")
            log = logging.FileHandler(folder / "logs" / "demo.log", encoding="utf-8")
            fleet = folder / "fleet"
            init_fleet(fleet, encrypt=True)
            with _library_log(log), Dashboard(FleetView(fleet)) as dashboard:
                say(f"Dashboard, while the demo runs: {dashboard.url}\n")
                with RunView(console) as view:
                    run = DemoRun(plan, upstream, folder, fleet, view.show)
                    run.run()
        say(f"\n{summary(run.record)}")
        report = folder / "report.html"
        clips: list[Clip] = []
        try:
            if video and run.meter.first and run.meter.last:
                say("Filming the first and the last release.")
                clips.append(film(run.meter.first, "Before", plan.seed))
                clips.append(film(run.meter.last, "After", plan.seed))
        finally:
            # A failure to film must not cost the run its report.
            report.write_text(render_report(run.record, clips), encoding="utf-8")
            say(f"Report: {report}")
    return 1 if run.record.differing else 0


def new_run_folder(out: Path) -> Path:
    """Make `out`/run-N, numbered after every earlier run."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = [path.name.removeprefix("run-") for path in out.glob("run-*")]
        numbers = count(max((int(name) for name in earlier if name.isdecimal()), default=0) + 1)
        while True:
            folder = out.absolute() / f"run-{next(numbers)}"
            try:
                folder.mkdir()
            except FileExistsError:
                continue  # Another demo has just taken it.
            (folder / "logs").mkdir()
            return folder
    except OSError as error:
        raise EdgePulseError(
            f"cannot make a folder in {out}: {error.strerror}; choose another with --out"
        ) from error


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, which also restores the terminal."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _library_log(handler: logging.Handler) -> Iterator[None]:
    """Send this process's own events to `handler`, and not across the table."""
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    propagated, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.propagate = propagated
        logger.removeHandler(handler)
        handler.close()
