"""Simulate a fleet under faults, or what a model costs on a link.

Without --link, it runs seeds of random faults and checks the system's promises in each.
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

from edge_pulse.bundle.precision import PRECISIONS, Precision
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.options import number, whole_number
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import load_fleet
from edge_pulse.names import DEFAULT_CHANNEL, checked_name
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.chaos import run_seed
from edge_pulse_sims.simulator.cost import Cost, cost_on
from edge_pulse_sims.simulator.referee import Weights
from edge_pulse_sims.simulator.workload import Training

_MOST_PARAMETERS = 10**8
_COST_OPTIONS = ("every", "loss", "fleet", "parameters", "changed", "step", "precision", "releases")
_MOST_SEEDS = 10**7
_SEEDS_PER_BATCH = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=whole_number(0), help="replay this seed alone, and print its events"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    add = parser.add_argument_group("faults").add_argument
    add(
        "--seeds",
        type=whole_number(1, _MOST_SEEDS),
        default=200,
        metavar="N",
        help="run seeds 0 to N-1 (default: 200)",
    )
    add(
        "--jobs",
        type=whole_number(1, 1024),
        default=os.cpu_count() or 1,
        metavar="N",
        help="processes to use",
    )
    add = parser.add_argument_group("cost on a link").add_argument
    add("--link", type=str.lower, choices=[*PROFILES, "all"], help="the kind of link")
    add(
        "--every",
        type=number(0.001, 86_400),
        default=10,
        metavar="SECONDS",
        help="between releases (default: 10)",
    )
    add(
        "--loss",
        type=number(0, 0.9),
        default=0,
        metavar="SHARE",
        help="of messages lost (default: 0)",
    )
    add("--fleet", type=Path, metavar="FLEET_DIR", help="replay the releases that this fleet keeps")
    add("--channel", default=DEFAULT_CHANNEL, help="of that fleet (default: %(default)s)")
    add = parser.add_argument_group("a synthetic model, without --fleet").add_argument
    add(
        "--parameters",
        type=whole_number(1, _MOST_PARAMETERS),
        default=72_000,
        metavar="N",
        help="default: 72000",
    )
    add(
        "--changed",
        type=number(0, 1),
        default=1,
        metavar="SHARE",
        help="of weights moved (default: 1)",
    )
    add(
        "--step",
        type=number(0, 10),
        default=0.02,
        help="in the weights' deviations (default: 0.02)",
    )
    add("--precision", type=str.lower, choices=PRECISIONS, default="exact", help="default: exact")
    add("--releases", type=whole_number(1, 100_000), default=60, metavar="N", help="default: 60")


def run(args: argparse.Namespace) -> int:
    if args.link:
        return _print_costs(args)
    defaults = argparse.ArgumentParser()
    add_arguments(defaults)
    if given := [
        name for name in _COST_OPTIONS if getattr(args, name) != defaults.get_default(name)
    ]:
        raise EdgePulseError(f"--{given[0]} asks for a cost; add --link NAME or --link all")
    return _run_seeds(args) if args.seed is None else _replay(args.seed, args.json)


def _replay(seed: int, as_json: bool) -> int:
    outcome = run_seed(seed)
    if as_json:
        print(json.dumps(vars(outcome)))
    else:
        print(*outcome.log, sep="\n")
        print(f"seed {seed}, trace {outcome.trace}: {outcome.violation or 'passed'}")
    return 1 if outcome.violation else 0


def _run_seeds(args: argparse.Namespace) -> int:
    counts: Counter[str] = Counter()
    failed: dict[int, str] = {}
    with ProcessPoolExecutor(args.jobs) as pool:
        for start in range(0, args.seeds, _SEEDS_PER_BATCH):
            seeds = range(start, min(start + _SEEDS_PER_BATCH, args.seeds))
            for outcome in pool.map(run_seed, seeds, chunksize=10):
                counts += outcome.counts
                if outcome.violation:
                    failed[outcome.seed] = outcome.violation
            print(
                f"{seeds.stop} of {args.seeds} seeds, failed: {list(failed)[:20]}", file=sys.stderr
            )
    if args.json:
        print(json.dumps({"seeds": args.seeds, "failed": failed, "counts": counts}))
    else:
        for name, count in sorted(counts.items()):
            print(f"{count:10,}  {name}")
        for seed, violation in failed.items():
            print(f"FAILED {violation}; replay it with: edge-pulse simulate --seed {seed}")
        print(f"{args.seeds - len(failed):,} of {args.seeds:,} seeds passed")
    return 1 if failed else 0


def _print_costs(args: argparse.Namespace) -> int:
    for index, name in enumerate(PROFILES if args.link == "all" else [args.link]):
        releases = _kept_releases(args) if args.fleet else _synthetic_releases(args)
        cost = cost_on(PROFILES[name], releases, args.every, args.loss, args.seed or 0)
        if args.json:
            print(json.dumps(asdict(cost)))
            continue
        if index == 0:
            print(
                f"{cost.releases} {'real' if args.fleet else 'synthetic'} releases of "
                f"{cost.raw_bytes_per_release:,.0f} raw bytes, one every {args.every:g} s\n"
                "link        first boot  releases run  bytes each  MB an hour  lag: median   worst"
            )
        print(_row(cost, args.every), flush=True)
    return 0


def _row(cost: Cost, every_s: float) -> str:
    both_ways = cost.bytes_down_per_release + cost.bytes_up_per_release
    return (
        f"{cost.link:10} {cost.first_boot_s:9.1f} s {cost.releases_run:13} {both_ways:11,.0f} "
        f"{both_ways * 3600 / every_s / 1e6:11,.1f} {cost.median_lag_s:10.1f} s "
        f"{cost.worst_lag_s:5.1f} s"
    )


def _synthetic_releases(args: argparse.Namespace) -> Iterator[Weights]:
    training = Training(args.seed or 0, args.parameters, args.changed, args.step)
    precision = Precision(args.precision)
    return (precision.prepare(training.update()) for _ in range(args.releases + 1))


def _kept_releases(args: argparse.Namespace) -> Iterator[Weights]:
    load_fleet(args.fleet)  # so that no catalogue is made in a folder that is no fleet
    channel = checked_name("channel", args.channel)
    with Catalogue.open(args.fleet.expanduser()) as catalogue:
        yield from (content for _, content in Channel(catalogue, channel).releases.contents())
