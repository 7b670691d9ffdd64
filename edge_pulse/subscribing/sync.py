"""The first half of a release's way on a device: received, verified, stored."""

import logging
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from edge_pulse.bundle.spending import SpentError
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.errors import (
    DamageError,
    MessageError,
    NoMemoryError,
    PatchError,
    StoreError,
    TooLargeError,
)
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.device.receiver import FROM_STORE, Receiver
from edge_pulse.protocol.download import Download
from edge_pulse.protocol.messages import NO_BASE, Head
from edge_pulse.protocol.patch_lists import Patches, read_transfer
from edge_pulse.subscribing.applying import apply_all
from edge_pulse.subscribing.release_store import ReleaseStore, Stored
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
        spool.restore(receiver.restore)

    def store(
        self,
        now: float,
        download: Download,
        keep: Callable[[], Collection[Head]],
        is_held_in_use: bool,
    ) -> Arrival | None:
        """Raises a lack of memory, or StoreError, if it is to be tried again.

        `keep` is not pruned.
        """
        arrival = None
        try:
            content, patches = self._verified(download, is_held_in_use)
        except (NoMemoryError, MemoryError):
            raise
        except TooLargeError:
            self._receiver.too_large(download.target.head)
        except Exception as error:
            self._refuse(now, download, error)
        else:
            arrival = self._saved(now, download, Stored(download.target, content), patches, keep())
        self._spool.discard(download)
        return arrival

    def _verified(
        self, download: Download, is_held_in_use: bool
    ) -> tuple[TensorSet, Patches | None]:
        head, store = download.target.head, self._store
        is_patch = download.transfer.base != NO_BASE
        if not (is_patch or is_held_in_use):
            store.free_held()
        if download.transfer.id == FROM_STORE:
            earlier = store.head_with(head.digest)
            stored = store.load(earlier) if earlier else None
            if stored is None:
                raise PatchError("its stored copy is damaged")
            return stored.content, None
        patches = read_transfer(self._spool.bytes_of(download))

        def applied(spend_from: int | None) -> TensorSet:
            base = store.intact_content() if is_patch else EMPTY
            return apply_all(base, patches, head, self._max_bytes, spend_from)

        with suppress(SpentError):
            return applied(spend_from=1 if is_held_in_use else 0), patches
        return applied(spend_from=None), patches

    def _saved(
        self,
        now: float,
        download: Download,
        new: Stored,
        patches: Patches | None,
        keep: Collection[Head],
    ) -> Arrival | None:
        before = self._store.held_head
        try:
            self._store.save(new, patches, from_held=download.transfer.base != NO_BASE, keep=keep)
        except DamageError as error:
            self._refuse(now, download, error)
            return None
        except StoreError:
            self._spool.make_room()  # a small download's room may be just what is lacking
            raise
        self._receiver.stored(now, download)
        self._count(download)
        return Arrival(new, before is None or before.digest != new.signed.head.digest)

    def _refuse(self, now: float, download: Download, error: Exception) -> None:
        head = download.target.head
        is_expected = isinstance(error, MessageError | PatchError | DamageError)
        cause = str(error) if is_expected else unexpected(error)
        download.is_doubtful |= isinstance(error, DamageError)
        is_hopeful = self._receiver.unusable(now, download)
        retry = "fetching it again" if download.is_doubtful else "asking for a snapshot"
        remedy = retry if is_hopeful else "waiting for a newer release"
        message = f"cannot apply version {head.version}: {cause}; {remedy}"
        if download.transfer.id != FROM_STORE:  # that is simply fetched instead
            self._tell(Notice("apply_failed", message, fields={"version": head.version}))
        if not is_hopeful:
            self._on_given_up(head, message)
        elif not is_expected or isinstance(error, DamageError):
            self._on_trouble(head.version, message)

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
