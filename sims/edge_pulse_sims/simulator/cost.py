"""What a series of releases costs one device on one link."""

import statistics
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from math import isfinite

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.simulator.network import Faults
from edge_pulse_sims.simulator.referee import Violation, Weights
from edge_pulse_sims.simulator.world import World

_MOST_WAIT_S = 7 * 24 * 3600.0


@dataclass(frozen=True)
class Cost:
    """All but `first_boot_s` count from the moment the device has the first release."""

    link: str
    first_boot_s: float
    releases: int
    releases_run: int
    raw_bytes_per_release: float
    bytes_down_per_release: float
    bytes_up_per_release: float
    median_lag_s: float  # from a publish until the device runs that release or a later one
    worst_lag_s: float


def cost_on(
    profile: LinkProfile, releases: Iterable[Weights], every_s: float, loss: float, seed: int
) -> Cost:
    try:
        with World(seed, encrypt=True) as world:
            return _measure(world, profile, releases, every_s, loss)
    except Violation as error:
        raise EdgePulseError(
            f"on {profile.name}, {error}; try less loss or a smaller model"
        ) from error


def _measure(
    world: World, profile: LinkProfile, releases: Iterable[Weights], every_s: float, loss: float
) -> Cost:
    releases = iter(releases)
    for first in islice(releases, 1):
        world.publisher.publish(first)
    world.clock.run(1)
    device = world.add_device(profile)
    link = device.link
    link.faults = Faults(loss)

    def cut_later() -> None:
        if isfinite(profile.mean_s_between_cuts):
            up_s = world.rng.expovariate(1 / profile.mean_s_between_cuts)
            world.clock.after(profile.cut_s + up_s, cut)

    def cut() -> None:
        link.cut(profile.cut_s)
        cut_later()

    cut_later()
    first_boot_s = world.converge(_MOST_WAIT_S)
    link.bytes_down = link.bytes_up = link.bytes_lost = raw_bytes = 0
    published_at = []
    for weights in releases:
        world.clock.run(every_s)
        world.publisher.publish(weights)
        published_at.append(world.clock.now)
        raw_bytes += sum(array.nbytes for array in weights.values())
    if not published_at:
        raise EdgePulseError("a cost needs at least two releases; publish again first")
    world.converge(_MOST_WAIT_S)

    times, versions = zip(*device.activations, strict=True)
    lags_s = [
        times[bisect_left(versions, version)] - at for version, at in enumerate(published_at, 2)
    ]
    count = len(published_at)
    return Cost(
        profile.name,
        first_boot_s,
        count,
        len(versions) - 1,
        raw_bytes / count,
        (link.bytes_down + link.bytes_lost) / count,
        link.bytes_up / count,
        statistics.median(lags_s),
        max(lags_s),
    )
