"""Measure patches beside other formats, on training traces that it records.

Trains PPO on three robots and fine-tunes a language model, which it downloads. It then writes the
tables and plots of docs/results/performance.md to DIR/report.md. It needs mosquitto and zstd on
PATH. What is already in DIR is kept, so a stopped run goes on where it was.

`--suite paper` writes those of docs/results/paper.md instead: sparsity, bit-identical training,
and the learner's utilisation on slow links.
"""

import argparse
import logging
import shutil
from pathlib import Path

from edge_pulse.cli.options import whole_number
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_sims.bench.paper import plan as paper
from edge_pulse_sims.bench.plan import MAX_ERROR, MODEL, STAGES, TASKS, Plan

_SUITES = {"performance": STAGES, "paper": paper.STAGES}
_FOLDERS = {"performance": Path("runs/bench"), "paper": Path("runs/paper")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        type=str.lower,
        choices=_SUITES,
        default="performance",
        help="the page to measure for (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for the traces, results and report (default: runs/bench, or runs/paper)",
    )
    add(
        "--tasks",
        nargs="+",
        metavar="TASK",
        help=f"default: {' '.join(TASKS)}; the paper suite takes one, by default the first",
    )
    add(
        "--model",
        default=MODEL,
        metavar="NAME",
        help="a Hugging Face causal language model, its folder, or none (default: %(default)s)",
    )
    add(
        "--seed",
        type=whole_number(0, 2**32 - 1),
        default=Plan.seed,
        metavar="N",
        help="seeds training and episodes (default: %(default)s)",
    )
    add(
        "--episodes",
        type=whole_number(30, 100_000),
        metavar="N",
        help=f"behind each return (default: {Plan.episodes}, or {paper.PaperPlan.episodes})",
    )
    add(
        "--redo",
        nargs="+",
        type=str.lower,
        choices=(*STAGES, *paper.STAGES),
        default=(),
        metavar="STAGE",
        help=f"measure again, on the same traces: {', '.join(STAGES)}; "
        f"in the paper suite: {', '.join(paper.STAGES)}",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--update", type=Path, metavar="PAGE", help="also refresh the suite's page, at this path")
    add(
        "--trace",
        type=Path,
        metavar="FILE",
        help=f"only replay this npz through Mosquitto at budget {MAX_ERROR}, and print its bytes",
    )


def run(args: argparse.Namespace) -> int:
    logging.getLogger("edge_pulse").setLevel(logging.WARNING)
    require_extra("bench", "torch")
    import torch

    torch.set_num_threads(1)
    if args.trace:
        _replay(args.trace.expanduser(), Plan(seed=args.seed))
    else:
        _bench(args)
    return 0


def _replay(path: Path, plan: Plan) -> None:
    _require_programs("mosquitto")
    from edge_pulse_sims.bench import tables, wire
    from edge_pulse_sims.bench.traces import Trace

    print(tables.wire({path.stem: wire.measure(path.stem, Trace(path), plan)}))


def _bench(args: argparse.Namespace) -> None:
    is_paper = args.suite == "paper"
    if foreign := [stage for stage in args.redo if stage not in _SUITES[args.suite]]:
        raise EdgePulseError(
            f"the {args.suite} suite has no stage {foreign[0]}; change --suite, or choose from: "
            + ", ".join(_SUITES[args.suite])
        )
    if is_paper and len(args.tasks or ()) > 1:
        raise EdgePulseError("the paper suite takes one task; give each a run and an --out")
    model = None if args.model.lower() == "none" else args.model
    require_extra(
        "bench",
        "gymnasium",
        "mujoco",
        "matplotlib",
        *(["transformers"] if model else []),
        *(["stable_baselines3"] if is_paper else []),
    )
    _require_programs("mosquitto", "zstd")
    from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
    from edge_pulse_cloud.learner.tasks import resolve_task
    from edge_pulse_sims.bench.report import read_marked_page

    log_mujoco_warnings()
    tasks = [resolve_task(task) for task in args.tasks or TASKS]
    folder = (args.out or _FOLDERS[args.suite]).expanduser()
    page = args.update and args.update.expanduser()
    if page:
        read_marked_page(page)  # A wrong path should show before the long part.
    if is_paper:
        from edge_pulse_sims.bench.paper.stages import PaperStages

        episodes = args.episodes or paper.PaperPlan.episodes
        paper_stages = PaperStages(paper.PaperPlan(args.seed, tasks[0], episodes), folder)
        paper_stages.forget(args.redo)
        report = paper_stages.run(model)
    else:
        from edge_pulse_sims.bench.stages import Stages

        stages = Stages(Plan(seed=args.seed, episodes=args.episodes or Plan.episodes), folder)
        stages.forget(args.redo)
        report = stages.run(tasks, model)
    report.write(folder / "report.md")
    if page:
        report.update(page)
    print(folder / "report.md")


def _require_programs(*names: str) -> None:
    missing = " ".join(name for name in names if shutil.which(name) is None)
    if missing:
        raise EdgePulseError(f"this needs {missing} on PATH; on Debian, run: apt install {missing}")
