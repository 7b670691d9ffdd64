"""Measure patches beside other formats, on training traces that it records.

Trains PPO on three robots and fine-tunes a language model, which it downloads. It then writes the
tables and plots of docs/performance.md to DIR/report.md. It needs mosquitto and zstd on PATH. What
is already in DIR is kept, so a stopped run goes on where it was.
"""

import argparse
import logging
import shutil
from pathlib import Path

from edge_pulse.cli.options import whole_number
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_sims.bench.plan import MAX_ERROR, MODEL, STAGES, TASKS, Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("runs/bench"),
        metavar="DIR",
        help="for the traces, results and report (default: %(default)s)",
    )
    add("--tasks", nargs="+", default=TASKS, metavar="TASK", help=f"default: {' '.join(TASKS)}")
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
        default=Plan.episodes,
        metavar="N",
        help="behind each return (default: %(default)s)",
    )
    add(
        "--redo",
        nargs="+",
        type=str.lower,
        choices=STAGES,
        default=(),
        metavar="STAGE",
        help=f"measure again, on the same traces: {', '.join(STAGES)}",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--update", type=Path, metavar="PAGE", help="also refresh docs/performance.md, at this path"
    )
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
    plan = Plan(seed=args.seed, episodes=args.episodes)
    if args.trace:
        _replay(args.trace.expanduser(), plan)
    else:
        _bench(args, plan)
    return 0


def _replay(path: Path, plan: Plan) -> None:
    _require_programs("mosquitto")
    from edge_pulse_sims.bench import tables, wire
    from edge_pulse_sims.bench.traces import Trace

    print(tables.wire({path.stem: wire.measure(path.stem, Trace(path), plan)}))


def _bench(args: argparse.Namespace, plan: Plan) -> None:
    model = None if args.model.lower() == "none" else args.model
    require_extra(
        "bench", "gymnasium", "mujoco", "matplotlib", *(["transformers"] if model else [])
    )
    _require_programs("mosquitto", "zstd")
    from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
    from edge_pulse_cloud.learner.tasks import resolve_task
    from edge_pulse_sims.bench.report import read_marked_page
    from edge_pulse_sims.bench.stages import Stages

    log_mujoco_warnings()
    tasks = [resolve_task(task) for task in args.tasks]
    folder, page = args.out.expanduser(), args.update and args.update.expanduser()
    if page:
        read_marked_page(page)  # A wrong path should show before the long part.
    stages = Stages(plan, folder)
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
