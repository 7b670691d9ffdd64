"""The first half of a release's way on a device: received, verified, stored."""

import logging
import traceback
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import NamedTuple

from edge_pulse import codec
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.errors import MessageError, NoMemoryError, PatchError, StoreError, TooLargeError
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.device.receiver import FROM_STORE, Receiver
from edge_pulse.protocol.download import Download
from edge_pulse.protocol.messages import NO_BASE, Head, split_patches
from edge_pulse.subscribing.release_store import Patches, ReleaseStore, Stored, apply_all
from edge_pulse.subscribing.spool import Spool

UNEXPECTED = "an unexpected error,"


def unexpected(error: Exception) -> str:
    """Enough for a bug report, from a log or from `status`."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{UNEXPECTED} {error!r} in {PurePath(place.filename).name}, line {place.lineno}"


class Arrival(NamedTuple):
    stored: Stored
    is_other_content: bool  # than that of the release before


class Sync:
    """Turns the Receiver's complete downloads into stored releases. It selects nothing."""

    def __init__(
        self,
        receiver: Receiver,
        store: ReleaseStore,
        spool: Spool,
        max_bytes: int,
        tell: Callable[[Notice], None],
        on_given_up: Callable[[Head, str], None],
        on_trouble: Callable[[int, str], None],
    ) -> None:
        self._receiver, self._store, self._spool = receiver, store, spool
        self._max_bytes, self._tell, self._on_given_up = max_bytes, tell, on_given_up
        self._on_trouble = on_trouble
        self.patches = self.snapshots = 0
        for chunk in spool.load():
            receiver.restore(chunk)

    def store(
        self, now: float, download: Download, keep: Callable[[], Collection[Head]]
    ) -> Arrival | None:
        """Raises NoMemoryError or StoreError if it is to be tried again. `keep` is not pruned."""
        head, is_patch = download.target.head, download.transfer.base != NO_BASE
        arrival = None
        try:
            content, patches = self._verified(download)
        except NoMemoryError:
            raise
        except TooLargeError:
            self._receiver.too_large(head)
        except Exception as error:
            is_expected = isinstance(error, MessageError | PatchError)
            cause = str(error) if is_expected else unexpected(error)
            is_hopeful = self._receiver.unusable(now, download)
            retry = "fetching it again" if download.is_inherited else "asking for a snapshot"
            remedy = retry if is_hopeful else "waiting for a newer release"
            message = f"cannot apply version {head.version}: {cause}; {remedy}"
            if download.transfer.id != FROM_STORE:  # that is simply fetched instead
                self._tell(Notice("apply_failed", message, fields={"version": head.version}))
            if not is_hopeful:
                self._on_given_up(head, message)
            elif not is_expected:
                self._on_trouble(head.version, message)
        else:
            before = self._store.held_head
            is_other = before is None or before.digest != head.digest
            arrival = Arrival(Stored(download.target, content), is_other)
            try:
                self._store.save(arrival.stored, patches, from_held=is_patch, keep=keep())
            except StoreError:
                self._spool.clear()  # its room may be just what is lacking
                raise
            self._receiver.stored(now, download)
            self._count(download)
        self._spool.discard(download.transfer.id)
        return arrival

    def _verified(self, download: Download) -> tuple[TensorSet, Patches]:
        head = download.target.head
        if download.transfer.id == FROM_STORE:
            earlier = self._store.head_with(head.digest)
            stored = self._store.load(earlier) if earlier else None
            if stored is None:
                raise PatchError("its stored copy is damaged")
            return stored.content, [codec.encode(EMPTY, stored.content)]
        patches = split_patches(download.assemble())
        base = EMPTY if download.transfer.base == NO_BASE else self._store.intact_content()
        return apply_all(base, patches, head, self._max_bytes), patches

    def _count(self, download: Download) -> None:
        head, transfer = download.target.head, download.transfer
        kind, size = "snapshot" if transfer.base == NO_BASE else "patch", transfer.size
        if transfer.id == FROM_STORE:
            kind, size = "rollback", 0
        self.patches += kind == "patch"
        self.snapshots += kind == "snapshot"
        fields = {"version": head.version, "digest": head.digest.hex(), "kind": kind, "bytes": size}
        message = f"received version {head.version} as a {kind} of {size:,} bytes"
        self._tell(Notice("received", message, logging.INFO, fields))
