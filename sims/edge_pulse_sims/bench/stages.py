"""Runs the stages behind docs/results/performance.md."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from edge_pulse_sims.bench import language_model, plots, tables, timing, tradeoff, wire
from edge_pulse_sims.bench.folder import OutputFolder
from edge_pulse_sims.bench.plan import Plan
from edge_pulse_sims.bench.report import Report
from edge_pulse_sims.bench.results import Point, Wire, Workload
from edge_pulse_sims.bench.traces import Trace, record_robot

_Result = TypeVar("_Result")


class Stages(OutputFolder[Plan]):
    def run(self, tasks: Collection[str], model: str | None) -> Report:
        plan = self._plan

        def recorded(name: str, record: Callable[[str, Plan, Path], None]) -> Path:
            return self.recorded(name, ".npz", partial(record, name, plan))

        # The model comes first, since its download is the likeliest thing to fail.
        model_trace = recorded(model, language_model.record) if model else None
        traces = {task: Trace(recorded(task, record_robot)) for task in tasks}

        def per_robot(
            stage: str, kind: type[_Result], measure: Callable[[str, Trace, Plan], _Result]
        ) -> dict[str, _Result]:
            return {
                task: self.measured(stage, task, kind, partial(measure, task, trace, plan))
                for task, trace in traces.items()
            }

        tradeoffs = per_robot("tradeoff", list[Point], tradeoff.measure)
        wires = per_robot("wire", Wire, wire.measure)
        robots = per_robot("timing", list[Workload], timing.measure_robot)
        workloads = [workload for robot in robots.values() for workload in robot]
        if model and model_trace:
            workloads.append(
                self.measured(
                    "timing",
                    model,
                    Workload,
                    lambda: timing.measure(model, "bf16", language_model.load(model_trace)),
                )
            )
        return _report(tradeoffs, wires, workloads)


def _report(
    tradeoffs: dict[str, list[Point]], wires: dict[str, Wire], workloads: list[Workload]
) -> Report:
    return Report(
        {
            "Bytes per update": tables.sizes(workloads),
            "Bytes on the link": tables.wire(wires),
            "Return under the budget": tables.returns(tradeoffs),
            "Time of the budget": tables.budget_time(workloads),
            "Bytes against error": "![Bytes against action error](plots/bytes-error.svg)",
            "Bytes against return": "![Bytes against return](plots/bytes-return.svg)",
            "Points of the plots": tables.tradeoff(tradeoffs),
            "Where a rival wins": tables.losses(workloads),
            "Time and memory": tables.costs(workloads),
        },
        {
            "plots/bytes-error.svg": plots.error_plot(tradeoffs),
            "plots/bytes-return.svg": plots.return_plot(tradeoffs),
        },
    )
