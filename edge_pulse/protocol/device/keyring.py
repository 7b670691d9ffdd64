"""Keeps a device's trust lists and content key in step with the publisher's."""

import logging
from dataclasses import replace
from itertools import accumulate

from edge_pulse.errors import MessageError, OtherKeysError
from edge_pulse.protocol.actions import Action, Notice, Publish
from edge_pulse.protocol.messages import MAX_LISTS_PER_REPLY, MAX_MESSAGE_BYTES, Grant
from edge_pulse.protocol.pacing import RateLimit
from edge_pulse.protocol.wire import Wire, signed_list_in, trust_message
from edge_pulse.trust import cipher
from edge_pulse.trust.credentials import DeviceIdentity, TrustList, open_statement

# A publisher that has adopted one list may be unable to sign, and so to ask for the rest.
_MOST_RETURNED = 32
_MOST_RETURNED_BYTES = MAX_LISTS_PER_REPLY * MAX_MESSAGE_BYTES


class Keyring:
    """It changes `wire.fleet`. The caller stores that before anything that depends on it."""

    def __init__(self, identity: DeviceIdentity, wire: Wire, topic: str) -> None:
        self._identity, self._wire, self._topic = identity, wire, topic
        self._returns = RateLimit(per_second=0.5, burst=1)

    def take_list(self, now: float, payload: bytes) -> list[Action]:
        fleet, signed = self._wire.fleet, signed_list_in(payload)
        try:
            trust = open_statement(TrustList, signed, fleet.id, fleet.root_keys)
        except MessageError as error:
            raise OtherKeysError("the list before this one may have been lost") from error
        if trust.epoch > fleet.trust.epoch:
            self._wire.fleet = fleet.advanced_by(signed)
            message = f"the fleet's keys have changed; now at trust epoch {trust.epoch}"
            return [Notice("trust_changed", message, logging.INFO, {"epoch": trust.epoch})]
        # The publisher may have been restored from a backup.
        later = fleet.lists_after(trust.epoch)[:_MOST_RETURNED]
        if later and self._returns.take(now):
            fitting = sum(size <= _MOST_RETURNED_BYTES for size in accumulate(map(len, later)))
            return [Publish(self._topic, trust_message(each)) for each in later[:fitting]]
        return []

    def take_grant(self, payload: bytes) -> None:
        grant, fleet = self._wire.open_signed(Grant, payload), self._wire.fleet
        if fleet.content_key is None:  # no rotation could take a thief's key away again
            raise MessageError("it grants a content key, but this fleet is not encrypted")
        if (grant.device, grant.epoch) == (self._identity.name, fleet.trust.epoch):
            key = cipher.unwrap(grant.wrapped_key, self._identity.wrapping_key, fleet)
            self._wire.fleet = replace(fleet, content_key=key)
