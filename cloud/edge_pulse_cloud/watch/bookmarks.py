"""Remembers what watch last published from a folder, whatever the channel has had since."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

import msgspec
import numpy as np
from blake3 import blake3

from edge_pulse.bundle.gates import GATES_FILE
from edge_pulse.bundle.release import Release, unpack
from edge_pulse.catalogue.channel import Channel
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse_cloud.watch.names import Order, Position, numbers_in, position_in


class Bookmark(msgspec.Struct, frozen=True):
    format: Literal[1]
    position: Position
    version: int
    parts: frozenset[str]  # the names of its tensors and files
    fingerprints: frozenset[str]  # of its content and, unless found in the history, of its bytes

    def is_of(self, fingerprints: frozenset[str], now: Position) -> bool:
        """Whether a checkpoint is the published one. `now` is the position that it would have."""
        if self.fingerprints & fingerprints:
            return True
        # A release alone cannot show a change, since it may be a rounded copy.
        last = self.position
        if len(self.fingerprints) > 1 or now.name != (last.other or last.name):
            return False
        is_same_step = now.step is not None and now.step == last.step
        return is_same_step or bool(numbers_in(now.name)) or now.written_ms == last.written_ms


def fingerprint_of(weights: Mapping[str, Array], files: Mapping[str, bytes]) -> str:
    hasher = blake3()
    for name in sorted(weights):
        hasher.update(np.ascontiguousarray(weights[name]).tobytes())
    for name in sorted(files.keys() - {GATES_FILE}):
        hasher.update(files[name])
    return hasher.hexdigest(16)


def load(channel: Channel, folder: str) -> Bookmark | None:
    stored = None
    with suppress(msgspec.DecodeError):  # there is none, or it is damaged
        stored = msgspec.json.decode(channel.bookmark(folder), type=Bookmark)
    # Release 0.1.0 stores no bookmarks, and a crash may come between a release and its bookmark.
    found = stored
    with suppress(EdgePulseError):  # damaged history must not stop new releases
        for entry, content in channel.releases.contents(after=stored.version if stored else 0):
            if stored and channel.versions.had(entry.digest, stored.version):
                continue  # it has the position of that earlier release
            release = unpack(entry.version, content)
            position = position_in(release.metadata)
            if position and position.folder == folder and not _is_a_copy(position, stored):
                found = _bookmark_of(release, position)
    if found and found is not stored:
        save(channel, found)
    return found


def save(channel: Channel, bookmark: Bookmark) -> None:
    with suppress(StoreError):  # as on a full disk; the release itself still holds the position
        channel.set_bookmark(bookmark.position.folder, msgspec.json.encode(bookmark))


def parts_of(weights: Iterable[str], files: Iterable[str]) -> frozenset[str]:
    return frozenset({*weights, *files} - {GATES_FILE})


def _is_a_copy(position: Position, stored: Bookmark | None) -> bool:
    """An operator may publish an earlier release again, along with its metadata."""
    if stored is None:
        return False
    last = stored.position
    is_earlier = position.step is not None and position.step < (last.step or 0)
    if position.step == last.step:  # nothing else tells two releases of one latest.pt apart
        is_earlier = position.written_ms < last.written_ms
    by_name = last.by_name(position.name)
    return position == last or by_name is Order.OLDER or (is_earlier and by_name is not Order.NEWER)


def _bookmark_of(release: Release, position: Position) -> Bookmark:
    fingerprints = {fingerprint_of(release.weights, release.files)}
    parts = parts_of(release.weights, release.files)
    return Bookmark(1, position, release.version, parts, frozenset(fingerprints))
