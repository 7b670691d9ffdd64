"""Makes the same weights the same content, whether or not `watch` publishes them.

`watch` puts its position in a release's metadata, where programs written for 0.1.0 read it. That
changes the digest, by which robots remember a rejection and rollouts a withdrawal.
"""

import json
from contextlib import suppress

from edge_pulse.bundle.release import POSITION, metadata_of, with_metadata
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import ADD_POSITIONS
from edge_pulse.catalogue.versions import Versions
from edge_pulse.codec import TensorSet
from edge_pulse.errors import EdgePulseError

MAX_POSITIONS = 2048  # per channel


class Positions:
    def __init__(self, database: Database, channel: str) -> None:
        self._db, self._channel, self._versions = database, channel, Versions(database, channel)

    def as_before(self, content: TensorSet) -> TensorSet:
        """A release that the channel holds and that differs only in its position, or `content`."""
        with suppress(EdgePulseError, ValueError):  # damage must not stop new releases
            bare, position = _parted(content)
            if position and self._versions.highest_of(bare.digest):
                return bare
            if earlier := self._position_of(bare.digest):
                twin = with_metadata(bare, {**metadata_of(bare), POSITION: json.loads(earlier)})
                return twin if self._versions.highest_of(twin.digest) else content
        return content

    def note(self, content: TensorSet) -> None:
        bare, position = _parted(content)
        if position:
            self._db.run(ADD_POSITIONS)
            row = self._channel, bare.digest, position
            self._db.run("REPLACE INTO positions VALUES (?, ?, ?)", *row)
            self._db.keep_last(MAX_POSITIONS, "positions", "channel = ?", self._channel)

    def _position_of(self, digest: bytes) -> str:
        if not self._db.exists("sqlite_master WHERE name = 'positions'"):
            return ""
        query = "SELECT position FROM positions WHERE channel = ? AND digest = ?"
        return "".join(self._db.column(str, query, self._channel, digest))


def _parted(content: TensorSet) -> tuple[TensorSet, str]:
    """The content without its position, and that as JSON. A program may have its own `watch`."""
    with suppress(EdgePulseError):
        metadata = metadata_of(content)
        position = metadata.pop(POSITION, None)
        if isinstance(position, dict) and "written_ms" in position:
            return with_metadata(content, metadata), json.dumps(position)
    return content, ""
