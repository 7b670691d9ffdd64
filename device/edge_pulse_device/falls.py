"""Tells whether a release falls far more often than what drove before it."""

import math
from collections.abc import Iterable

import msgspec

RATE_FACTOR = 4.0  # a release may be seen to fall this many times as often
# Beyond that, it must also be unlikely to be the bad luck of one that is about as good.
ABOUT_AS_OFTEN = 1.5
SIGNIFICANCE = 0.002
# One fall may be a shove, and another the pose that the release took over.
LEAST_FALLS = 3
# A longer tally is halved, so that it follows a robot that wears or moves to other ground.
MEMORY_S = 300.0
MAX_TALLIES = 64


class Tally(msgspec.Struct, array_like=True):
    digest: str
    driven_s: float = 0.0
    falls: float = 0.0


class FallHistory:
    """The tallies of the last contents to drive. `span_s` is how much driving to compare with."""

    def __init__(self, tallies: Iterable[Tally], span_s: float) -> None:
        self._tallies = {tally.digest: msgspec.structs.replace(tally) for tally in tallies}
        self._span_s = span_s

    @property
    def tallies(self) -> tuple[Tally, ...]:
        """A copy, with the latest last."""
        return tuple(map(msgspec.structs.replace, self._tallies.values()))

    def add(self, digest: str, driven_s: float = 0.0, falls: int = 0) -> bool:
        """Return whether the tally has aged, which is a good time to store it."""
        tally = self._tallies[digest] = self._tallies.pop(digest, Tally(digest))
        if len(self._tallies) > MAX_TALLIES:
            del self._tallies[next(iter(self._tallies))]
        tally.driven_s += driven_s
        tally.falls += falls
        has_aged = tally.driven_s > max(MEMORY_S, 2 * self._span_s)
        if has_aged:
            tally.driven_s, tally.falls = tally.driven_s / 2, tally.falls / 2
        return has_aged

    def forget(self, digest: str) -> None:
        self._tallies.pop(digest, None)

    def complaint(self, digest: str, significance: float = SIGNIFICANCE) -> str | None:
        """The evidence against this content in words, if there is enough."""
        own, before = self._tallies.get(digest), self._before(digest)
        if own is None or own.falls < LEAST_FALLS:
            return None
        is_far_more = own.falls * before.driven_s > RATE_FACTOR * before.falls * own.driven_s
        if not is_far_more or chance(own, before) >= significance:
            return None
        return (
            f"it fell {own.falls:.0f} times in {own.driven_s:.1f} s, far more often than what "
            f"drove before it ({before.falls:.0f} in {before.driven_s:.1f} s)"
        )

    def _before(self, digest: str) -> Tally:
        """The release before, and as many before that as it takes to fill the span."""
        total = Tally("")
        for tally in reversed(self._tallies.values()):
            if tally.digest != digest:
                total.driven_s += tally.driven_s
                total.falls += tally.falls
                if total.driven_s >= self._span_s:
                    break
        return total


def chance(own: Tally, before: Tally) -> float:
    """The chance of so many falls, if `own` fell just ABOUT_AS_OFTEN times as often as `before`.

    This is the exact test of two Poisson rates: given their sum, each fall is `own`'s with a
    probability that depends only on the driving times. Its binomial tail is summed as a negative
    binomial, which allows for the fractions in a halved tally.
    """
    if own.driven_s <= 0 or before.driven_s <= 0:
        return 1.0
    odds, others = ABOUT_AS_OFTEN * own.driven_s / before.driven_s, before.falls + 1
    share, log_term, fewer = odds / (1 + odds), -others * math.log1p(odds), 0.0
    for count in range(int(own.falls)):
        fewer += math.exp(log_term)
        log_term += math.log(share * (count + others) / (count + 1))
    return 1.0 - fewer
