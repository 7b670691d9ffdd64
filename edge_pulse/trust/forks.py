"""Tells a trust list of another history from those of a fleet's own.

A fleet folder that is restored from a backup, and whose keys are then changed, signs a list for an
epoch that its lost history may have used. A device keeps whichever of the two it got first.
"""

from typing import NamedTuple

from edge_pulse.errors import MessageError
from edge_pulse.trust.credentials import Fleet, TrustList, open_statement


class Fork(NamedTuple):
    epoch: int
    revoked: frozenset[bytes] = frozenset()  # by the other history alone
    has_other_root: bool = False  # then its devices accept no list that this fleet can sign


def fork_of(fleet: Fleet, signed: bytes) -> Fork | None:
    """Return what sets this list apart, unless the fleet has it, has passed it or can adopt it."""
    handovers = [link.trust for link in fleet.chain if link.trust.next_root_key]
    for root_key, handover in zip(fleet.root_keys, [*handovers, None], strict=True):
        try:
            trust = open_statement(TrustList, signed, fleet.id, [root_key])
        except MessageError:
            continue
        last = handover or fleet.trust  # that this root key signed here
        if trust == last or (handover is None and trust.epoch > last.epoch):
            return None
        if trust.next_root_key or (handover and trust.epoch >= last.epoch):
            return Fork(min(trust.epoch, last.epoch), has_other_root=True)
        if handover:  # a former root key may have been stolen, so it can revoke nobody
            return None
        revoked = frozenset(trust.revoked_device_keys) - fleet.revoked_device_keys
        return Fork(trust.epoch, revoked) if revoked or trust.epoch == last.epoch else None
    return None
