"""The MQTT topics of one channel."""

from blake3 import blake3

from edge_pulse.names import escaped

_MAX_LEVEL_BYTES = 112  # with two such names, a topic is within AWS IoT's 256 bytes


def topic_level(name: str) -> str:
    """Spell a name as one topic level that every broker takes. NATS 2.9 refuses a dot."""
    level = escaped(name).replace(".", "%2E")
    if len(level) <= _MAX_LEVEL_BYTES:
        return level
    # No percent-encoded name has "%-", so this is nobody else's level.
    return f"{level[:64]}%-{blake3(name.encode()).hexdigest(16)}"


def from_any_channel(fleet_id: str) -> str:
    return f"ep/{fleet_id}/+/from/+"


class Topics:
    def __init__(self, fleet_id: str, channel: str) -> None:
        self._prefix = f"ep/{fleet_id}/{topic_level(channel)}"
        self.head = f"{self._prefix}/head"
        self.step = f"{self._prefix}/step"
        # These two are where an ACL for chunks allows them.
        self.format3_step = f"{self._prefix}/chunk/3/step"
        self.crowd = f"{self._prefix}/chunk/crowd/offer"
        self.steps = self.step, self.format3_step
        self.from_any_device = f"{self._prefix}/from/+"
        self.up_from_any_device = f"{self._prefix}/up/+"

    def chunk(self, transfer_id: bytes, index: int) -> str:
        """A topic per chunk: one copy serves all who asked, and reaches nobody who did not."""
        return f"{self._prefix}/chunk/{transfer_id.hex()}/{index}"

    def to_device(self, name: str) -> str:
        return f"{self._prefix}/to/{topic_level(name)}"

    def from_device(self, name: str) -> str:
        return f"{self._prefix}/from/{topic_level(name)}"

    def up_from_device(self, name: str) -> str:
        """Apart from its requests, so that only a learner has to take in the bulk."""
        return f"{self._prefix}/up/{topic_level(name)}"
