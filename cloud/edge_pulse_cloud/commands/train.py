"""Train a policy with PPO, and publish it after every update.

The untrained policy is published first. Training goes on while the broker is down. Ctrl-C or
SIGTERM finishes the current update, writes a checkpoint and exits. Under torchrun, the ranks share
the work and rank 0 publishes. With --from-fleet, the experience comes from robots that explore.
"""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_pulse import Uploads
from edge_pulse.cli.options import add_rounding_arguments, broker_from, whole_number
from edge_pulse.cli.signals import stop_signals
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse.extras import require_extra
from edge_pulse.keys.folders import load_fleet
from edge_pulse.keys.trainers import is_trainer_folder, load_trainer
from edge_pulse.names import checked_name
from edge_pulse.publishing.base_core import WAIT_S
from edge_pulse_cloud.commands.options import (
    FLEET_OR_TRAINER,
    STOP_WAIT_S,
    add_provenance_arguments,
    add_publisher_arguments,
    provenance_from,
    publisher_from,
    released_version,
)
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.mujoco_warnings import log_mujoco_warnings
from edge_pulse_cloud.training.fleet_settings import add_fleet_arguments, fleet_settings_from

if TYPE_CHECKING:
    from edge_pulse_cloud.learner.parallel import Ranks

_MAX_THREADS = 256
_SETTINGS = {
    "seed": "seeds the weights, the tasks and the noise",
    "hidden_sizes": "widths of the actor's and the critic's hidden layers",
    "envs": "environments stepped together",
    "rollout_steps": "steps per update, over all environments",
    "minibatch_size": "steps per gradient step",
    "epochs": "passes over each batch",
    "learning_rate": "Adam's step size",
    "gamma": "discount per step",
    "gae_lambda": "decay of the advantage estimate",
    "clip_range": "how far an update may move an action's probability ratio from 1",
    "entropy_weight": "bonus for exploration noise",
    "initial_log_std": "log of the exploration noise at the start",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help="a Gymnasium task such as HalfCheetah-v5, or module:Task-v0")
    add("--fleet", required=True, type=_path, metavar="FLEET_DIR", help=FLEET_OR_TRAINER)
    add(
        "--steps",
        required=True,
        type=whole_number(1),
        metavar="N",
        help="environment steps in all, counting those before a resume; rounded up to an update",
    )
    add_publisher_arguments(parser)
    add_rounding_arguments(parser, default="exact weights")
    add("--json", action="store_true", help="print one JSON event a line")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cuda when present)")
    add(
        "--threads",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="torch's CPU threads (default: 1)",
    )

    add_fleet_arguments(parser)
    add_provenance_arguments(parser)

    add = parser.add_argument_group("checkpoints").add_argument
    add(
        "--checkpoint",
        type=_path,
        metavar="PATH",
        help="default: FLEET_DIR/checkpoints/CHANNEL/run-N.pt, with a new N for each new run",
    )
    add(
        "--checkpoint-every",
        type=whole_number(1),
        default=30,
        metavar="SECONDS",
        help="default: 30",
    )
    add("--resume", action="store_true", help="continue --checkpoint, or the channel's last run")

    add = parser.add_argument_group("PPO (a resumed run keeps what is not given)").add_argument
    for name, purpose in _SETTINGS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(PPOConfig, name)
        if isinstance(default, tuple):
            shown = " ".join(map(str, default))
            add(flag, type=int, nargs="+", metavar="N", help=f"{purpose} (default: {shown})")
        else:
            metavar = "N" if isinstance(default, int) else "X"
            add(flag, type=type(default), metavar=metavar, help=f"{purpose} (default: {default})")


def run(args: argparse.Namespace) -> int:
    require_extra("cloud", "torch", "gymnasium", "mujoco", "rich")
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        _run_as_rank(args)
        return 0
    with stop_signals() as stopping:
        _train(args, stopping)
    return 0


def _run_as_rank(args: argparse.Namespace) -> None:
    if args.from_fleet:
        raise EdgePulseError("--from-fleet trains in one process; start it without torchrun")

    from edge_pulse_cloud.learner.parallel import join_ranks

    # Joining comes first: a rank that failed before it would leave the others waiting.
    with join_ranks(args.device) as ranks, stop_signals() as stopping:
        (_follow if ranks.rank else _train)(args, stopping, ranks)


def _follow(args: argparse.Namespace, stopping: Callable[[], bool], ranks: "Ranks") -> None:
    """Learn beside rank 0, which alone needs the fleet's folder, the checkpoint and the broker."""
    import torch

    from edge_pulse_cloud.learner.learner import Learner

    torch.set_num_threads(min(args.threads, _MAX_THREADS))
    log_mujoco_warnings()
    config, state = ranks.from_first()
    with redirect_stdout(sys.stderr), Learner(config, args.device, state, ranks) as learner:
        while not ranks.agree_to_stop(stopping()):
            learner.update()


def _train(
    args: argparse.Namespace, stopping: Callable[[], bool], ranks: "Ranks | None" = None
) -> None:
    # The quick checks come before the slow imports, and all of them before anything is stored.
    broker, channel = broker_from(args), checked_name("channel", args.channel)
    from_fleet = fleet_settings_from(args)
    if not (is_remote := is_trainer_folder(args.fleet)):
        load_fleet(args.fleet)
    elif from_fleet:
        raise EdgePulseError(
            "robots upload their experience to the fleet, which a trainer's folder cannot read; "
            "leave out --from-fleet, or train where the fleet folder is"
        )
    else:
        load_trainer(args.fleet, channel)

    import torch

    from edge_pulse.budget import ActionBudget
    from edge_pulse.budget.samples import LEAST_OBSERVATIONS
    from edge_pulse_cloud.learner.learner import Learner
    from edge_pulse_cloud.learner.parallel import Ranks
    from edge_pulse_cloud.learner.tasks import resolve_task
    from edge_pulse_cloud.training import checkpoints
    from edge_pulse_cloud.training.fleet import FleetFeed
    from edge_pulse_cloud.training.loop import train
    from edge_pulse_cloud.training.progress import show_end, show_progress

    torch.set_num_threads(min(args.threads, _MAX_THREADS))
    log_mujoco_warnings()
    ranks = ranks or Ranks()
    path = args.checkpoint or checkpoints.default_path(args.fleet, channel, args.resume)
    source = provenance_from(args, file=path.name, run=path.stem, trainer="edge-pulse train")
    _refuse_to_overwrite(path, args.resume)
    saved = checkpoints.load(path) if path.exists() else None
    with redirect_stdout(sys.stderr):  # A task may print when it is imported or made.
        config = _config(resolve_task(args.task), args, saved.config if saved else None)
        least_steps = LEAST_OBSERVATIONS * ranks.count  # A budget sees rank 0's share.
        if args.action_error and config.rollout_steps < least_steps:
            raise EdgePulseError(f"--action-error needs --rollout-steps of {least_steps} or more")
        budget = ActionBudget(args.action_error) if args.action_error else None
        if budget and saved and saved.budget:
            budget.load_state_dict(saved.budget)
        state = saved.learner if saved else None
        learner = Learner(config, args.device, state, ranks)
        ranks.from_first((config, state))

    with (
        learner,
        checkpoints.claim_channel(args.fleet, channel),
        publisher_from(args, broker, precision=args.precision or "exact", **source) as publisher,
        ExitStack() as resources,
    ):
        feed = None
        if from_fleet:
            uploads = resources.enter_context(Uploads(args.fleet, broker, channel))
            feed = FleetFeed(learner, uploads, from_fleet)
        if saved is None and is_remote:  # it cannot see what the fleet runs
            _announce_replacement(None, path, args.resume)
        elif saved is None and publisher.latest is not None:
            _announce_replacement(publisher.latest.version, path, args.resume)
        if stopping():
            return
        with checkpoints.claim(path), show_progress(args.steps, args.json, is_remote) as report:
            _refuse_to_overwrite(path, resume=saved is not None)
            last = train(
                learner,
                publisher,
                budget=budget,
                total_steps=args.steps,
                checkpoint=path,
                checkpoint_every_s=args.checkpoint_every,
                report=report,
                stopping=lambda: ranks.agree_to_stop(stopping()),
                fleet=feed,
            )
        version = released_version(publisher, last.receipt, STOP_WAIT_S if stopping() else WAIT_S)
        if stopping():
            publisher.close(timeout=STOP_WAIT_S)
    last = dataclasses.replace(last, receipt=dataclasses.replace(last.receipt, version=version))
    show_end(last, args.steps, path, args.json)


def _config(task: str, args: argparse.Namespace, saved: PPOConfig | None) -> PPOConfig:
    given: dict[str, Any] = {"task": task}
    for name in _SETTINGS:
        if (value := getattr(args, name)) is not None:
            given[name] = tuple(value) if isinstance(value, list) else value
    if saved is None:
        return PPOConfig(**given)
    config = dataclasses.replace(saved, **given)
    for name in ("task", "hidden_sizes", "initial_log_std"):
        if getattr(config, name) != getattr(saved, name):
            raise EdgePulseError(
                f"the checkpoint has {name} {getattr(saved, name)}, not {getattr(config, name)}; "
                "give the same, or start a new run without --resume"
            )
    return config


def _refuse_to_overwrite(path: Path, resume: bool) -> None:
    if path.is_dir():
        raise EdgePulseError(f"{path} is a folder; give --checkpoint a file: {path / 'run.pt'}")
    if path.exists() and not resume:
        raise EdgePulseError(
            f"{path} already exists; add --resume to continue it, or choose another --checkpoint"
        )


def _announce_replacement(version: int | None, path: Path, resume: bool) -> None:
    """A mistyped checkpoint must not put an untrained policy on robots that have a good one."""
    what = f"version {version}" if version else "whatever the channel runs"
    if resume:
        raise EdgePulseError(
            f"there is no checkpoint at {path}; give its place with --checkpoint, or leave out "
            f"--resume to replace {what} with an untrained policy"
        )
    message = f"an untrained policy replaces {what}; --resume continues a run instead"
    emit("new_run", message, logging.WARNING, version=version)


def _path(text: str) -> Path:
    return Path(text).expanduser()
