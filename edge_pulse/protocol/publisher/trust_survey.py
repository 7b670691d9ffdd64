"""Chooses the devices to ask for their trust list, which an epoch's number does not identify.

The question is our oldest list: a device of any release answers it with those that it has since.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

from edge_pulse.protocol.messages import Head, Status
from edge_pulse.protocol.wire import trust_message
from edge_pulse.trust.credentials import Fleet

_SAMPLE = 16
_MOST_ASKS = 3  # of one device
_SMALL_LIST_BYTES = 4096  # a larger answer is not worth a slow link's time without cause


class TrustSurvey:
    def __init__(self, fleet: Fleet, rng: Random, enrolled: Callable[[], Sequence[str]]) -> None:
        self._rng, self._enrolled = rng, enrolled
        self._epoch, self._oldest_epoch = fleet.trust.epoch, fleet.chain[0].trust.epoch
        self.question = trust_message(fleet.chain[0].signed)
        self._statuses: Counter[str] = Counter()
        self._can_ask = self._oldest_epoch < self._epoch
        is_cheap = sum(map(len, fleet.lists_after(0))) <= _SMALL_LIST_BYTES
        self._sample = _SAMPLE if is_cheap and self._can_ask else 0

    def first_asked(self) -> list[str]:
        """Those that are online answer long before their next Status."""
        names = self._enrolled() if self._sample else ()
        return self._rng.sample(names, min(self._sample, len(names)))

    def should_ask(self, device: str, its_epoch: int, shows_our_keys: bool) -> bool:
        """Call it for each Status. Two lists may name the same signing key, so ask a few anyway."""
        if not self._can_ask or its_epoch <= self._oldest_epoch:
            return False
        if shows_our_keys and (device in self._statuses or len(self._statuses) >= self._sample):
            return False
        self._statuses[device] += 1
        # A device answers one list at a time, and one that is ahead is first shown our newest.
        return 0 < self._statuses[device] - (its_epoch > self._epoch) <= _MOST_ASKS

    def is_forked_unasked(self, status: Status, verified: Head | None) -> bool:
        """Release 0.1.0 kept no older list if it only revoked. Then a head is all the evidence."""
        is_strange = bool(status.head) and verified is None
        return is_strange and not self._can_ask and status.epoch == self._epoch > 1
