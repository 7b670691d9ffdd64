"""Runs the stages. Each leaves files in the output folder, and is skipped once they are there."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from edge_pulse.errors import EdgePulseError
from edge_pulse.names import escaped
from edge_pulse_sims.bench import language_model, recording, results, timing, tradeoff, wire
from edge_pulse_sims.bench.plan import Plan
from edge_pulse_sims.bench.report import Report
from edge_pulse_sims.bench.results import Point, Wire, Workload
from edge_pulse_sims.bench.traces import Trace

_Result = TypeVar("_Result")


class Stages:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        plan_file = folder / "plan.json"
        if not plan_file.exists():
            results.save(plan_file, plan)
        if results.load(plan_file, Plan) != plan:
            raise EdgePulseError(
                f"{folder} holds a run with other settings (see plan.json); choose another --out"
            )

    def forget(self, stages: Collection[str]) -> None:
        for stage in stages:
            for path in (self._folder / stage).glob("*.json"):
                path.unlink()

    def run(self, tasks: Collection[str], model: str | None) -> Report:
        plan = self._plan
        # The model comes first, since its download is the likeliest thing to fail.
        model_trace = self._recorded(model, language_model.record) if model else None
        traces = {task: Trace(self._recorded(task, recording.record)) for task in tasks}

        def per_robot(
            stage: str, kind: type[_Result], measure: Callable[[str, Trace, Plan], _Result]
        ) -> dict[str, _Result]:
            return {
                task: self._measured(stage, task, kind, partial(measure, task, trace, plan))
                for task, trace in traces.items()
            }

        tradeoffs = per_robot("tradeoff", list[Point], tradeoff.measure)
        wires = per_robot("wire", Wire, wire.measure)
        robots = per_robot("timing", list[Workload], timing.measure_robot)
        workloads = [workload for robot in robots.values() for workload in robot]
        if model and model_trace:
            workloads.append(
                self._measured(
                    "timing",
                    model,
                    Workload,
                    lambda: timing.measure(model, "bf16", language_model.load(model_trace)),
                )
            )
        return Report(tradeoffs, wires, workloads)

    def _recorded(self, name: str, record: Callable[[str, Plan, Path], None]) -> Path:
        path = self._folder / "traces" / f"{escaped(name)}.npz"
        if not path.exists():
            print(f"recording {name}", file=sys.stderr)
            record(name, self._plan, path)
        return path

    def _measured(
        self, stage: str, name: str, kind: type[_Result], measure: Callable[[], _Result]
    ) -> _Result:
        path = self._folder / stage / f"{escaped(name)}.json"
        if not path.exists():
            print(f"measuring {stage} of {name}", file=sys.stderr)
            results.save(path, measure())
        return results.load(path, kind)
