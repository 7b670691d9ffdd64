"""Deals with heads that this fleet's key signed but this catalogue did not issue."""

import logging
from math import inf
from random import Random

from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.pacing import Backoff
from edge_pulse.protocol.publisher.plan import Plan, Releases

MAX_LEAP = 2**32  # no backup is this far behind, and following a thief would use up the versions


class ForeignHeads:
    def __init__(self, channel: str, releases: Releases, rng: Random) -> None:
        self._channel, self._releases = channel, releases
        self._foreign_version = self._overtaken_version = self._forged_version = 0
        self._has_warned = False
        self._backoff = Backoff(rng, first_s=10.0, most_s=600.0)
        self._at = -inf

    @property
    def deadline(self) -> float:
        return self._at if self._foreign_version > self._overtaken_version else inf

    def note_if_foreign(self, head: Head, plan: Plan) -> bool:
        """`head` is of the current epoch."""
        entry = plan.channel
        is_foreign = head.version > plan.top_version or bool(
            entry and head.version == entry.version and head.digest != entry.digest
        )
        if head.version > plan.top_version + MAX_LEAP:
            self._forged_version = head.version
        elif is_foreign:
            self._foreign_version = max(self._foreign_version, head.version)
        return is_foreign

    def poll(self, now: float) -> list[Notice]:
        if self._forged_version and not self._has_warned:
            self._has_warned = True
            return [
                self._notice(
                    "forged_head",
                    self._forged_version,
                    "it is so far ahead that the "
                    "signing key was probably stolen; run: edge-pulse rotate FLEET_DIR",
                    logging.ERROR,
                )
            ]
        if now < self.deadline:
            return []
        version = self._foreign_version
        self._releases.continue_above(version)
        # Two live copies would otherwise outbid each other without pause.
        self._overtaken_version, self._at = version, now + self._backoff.next_delay_s()
        advice = (
            "continuing above it. That is expected after a restore from a backup. If it repeats, "
            "two copies of the fleet folder are publishing to the channel: stop one, or rotate "
            "the keys if it is not yours"
        )
        return [self._notice("foreign_head", version, advice, logging.WARNING)]

    def _notice(self, event: str, version: int, advice: str, level: int) -> Notice:
        message = (
            f"version {version} of channel {self._channel!r} did not come from this fleet folder"
        )
        return Notice(
            event, f"{message}; {advice}", level, {"channel": self._channel, "version": version}
        )
