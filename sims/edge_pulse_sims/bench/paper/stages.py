"""Runs the stages behind docs/results/paper.md."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from edge_pulse_sims.bench import folder, language_model, timing
from edge_pulse_sims.bench.folder import OutputFolder
from edge_pulse_sims.bench.paper import figures, lockstep, seven_billion, sparsity, utilisation
from edge_pulse_sims.bench.paper.plan import (
    ALGORITHMS,
    FORMATS,
    PAPER_RATE,
    PPO,
    ROBOT_RATE,
    PaperPlan,
)
from edge_pulse_sims.bench.paper.sparsity import Run, Sparsity
from edge_pulse_sims.bench.plan import Plan
from edge_pulse_sims.bench.report import Report
from edge_pulse_sims.bench.results import Workload


class PaperStages(OutputFolder[PaperPlan]):
    def run(self, model: str | None) -> Report:
        plan = self._plan
        # The model comes first, since its download is the likeliest thing to fail.
        syncs = seven_billion.syncs(self._model_costs(model) if model else None)
        rates = self._sparsity(Run(a, plan.width, rate) for a in ALGORITHMS for rate in plan.rates)
        ends = [(a, rate) for a in ALGORITHMS for rate in (ROBOT_RATE, PAPER_RATE)]
        widths = sorted({plan.width, *plan.other_widths})
        sizes = self._sparsity(Run(a, width, rate) for a, rate in ends for width in widths)
        delays = self._sparsity(
            Run(a, plan.width, rate, delay, lead_rounds=max(plan.delays_rounds))
            for a, rate in ends
            for delay in plan.delays_rounds
        )
        costs = self._round_costs()
        replays = self._utilisation(costs)
        return Report(
            {
                "Sparsity by rate and precision": figures.by_precision(rates),
                "Sparsity over steps": "![Changed weights against steps](plots/sparsity.svg)",
                "Points of the sparsity plot": figures.by_gap(rates),
                "Sparsity by size": figures.by_width(sizes),
                "Sparsity by delay": figures.by_delay(delays),
                "Learning by rate": figures.learning(self._learning(), rates),
                "Patches against snapshots": figures.lockstep(self._lockstep()),
                "Costs of a round": figures.round_costs(costs),
                "Utilisation against bandwidth": "![Utilisation](plots/utilisation.svg)",
                "Utilisation": figures.utilisation(replays),
                "The 7B model": figures.seven_billion(syncs),
            },
            {
                "plots/sparsity.svg": figures.sparsity_plot(rates),
                "plots/utilisation.svg": figures.utilisation_plot(replays),
            },
        )

    def _start(self, algorithm: str, width: int) -> Path:
        warm_up = partial(sparsity.warm_up, algorithm, width, self._plan)
        return self.recorded(f"{algorithm}-{width}", ".pt", warm_up)

    def _sparsity(self, runs: Iterable[Run]) -> dict[Run, Sparsity]:
        def measure(run: Run) -> Sparsity:
            return sparsity.measure(run, self._start(run.algorithm, run.width), self._plan)

        return {r: self.measured("sparsity", r.name, Sparsity, partial(measure, r)) for r in runs}

    def _learning(self) -> dict[float, list[float]]:
        def measure(rate: float) -> list[float]:
            return sparsity.returns_at(rate, self._start(PPO, self._plan.width), self._plan)

        # At rate 0 only the observation normaliser moves, which by itself changes the return.
        return {
            rate: self.measured("learning", str(rate), list[float], partial(measure, rate))
            for rate in (*self._plan.rates, 0.0)
        }

    def _lockstep(self) -> dict[str, lockstep.Outcome]:
        return {
            name: self.measured(
                "lockstep", name, lockstep.Outcome, partial(lockstep.measure, name, self._plan)
            )
            for name in lockstep.WAYS
        }

    def _round_costs(self) -> utilisation.Scripts:
        record = partial(utilisation.record, self._start(PPO, self._plan.width), self._plan)
        return folder.load(self.recorded("rounds", ".json", record), utilisation.Scripts)

    def _utilisation(self, costs: utilisation.Scripts) -> utilisation.Replays:
        return {
            copy: {
                name: self.measured(
                    "utilisation",
                    f"{copy}, {name}",
                    list[utilisation.Replay],
                    partial(utilisation.measure, script, self._plan),
                )
                for name, script in formats.items()
            }
            for copy, formats in costs.items()
        }

    def _model_costs(self, model: str) -> Workload:
        def measure() -> Workload:
            record = partial(language_model.record, model, Plan(seed=self._plan.seed))
            releases = language_model.load(self.recorded(model, ".npz", record))
            return timing.measure(model, "bf16", releases, [f for f in FORMATS if f != "dense"])

        return self.measured("model", model, Workload, measure)
