"""Offers a snapshot to a crowd of first boots in one message, instead of one each.

An offer has 200 bytes, so a thousand of them outweigh several snapshots of a small policy. The
shared one names who asked, or a device that is yet to hear of its pin could take it.
"""

from math import inf

from edge_pulse.protocol.messages import MAX_ASKERS, CrowdOffer, Transfer, asker_tag
from edge_pulse.protocol.pacing import RateLimit

_GATHER_S = 0.5


class Crowd:
    def __init__(self) -> None:
        self._alone = RateLimit(per_second=8, burst=16)
        self._transfer: Transfer | None = None
        self._askers: dict[bytes, None] = {}
        self.deadline = inf

    def joins(self, now: float, device: str, snapshot: Transfer) -> bool:
        """Return False if the device is to get an offer of its own. All get the latest snapshot."""
        if self._alone.take(now) or len(self._askers) >= MAX_ASKERS:
            return False
        self._transfer, self._askers[asker_tag(device)] = snapshot, None
        is_full = len(self._askers) >= MAX_ASKERS
        self.deadline = min(self.deadline, now if is_full else now + _GATHER_S)
        return True

    def pop(self, now: float) -> CrowdOffer | None:
        if self._transfer is None or now < self.deadline:
            return None
        offer = CrowdOffer(self._transfer, askers=tuple(self._askers))
        self._transfer, self._askers, self.deadline = None, {}, inf
        return offer
