"""What every change of trust needs: the folder's lock, and an entry in the audit log.

The keys change first, and never wait for the catalogue.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.room import unwritable
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.disk import FileLock
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import emit
from edge_pulse.keys.folders import PUBLISHER_KEY_FILE, load_keys
from edge_pulse.trust.credentials import Fleet

MAX_REASON_CHARS = 500
_LOCK_FILE = "trust.lock"
_TIMEOUT_S = 30.0


@contextmanager
def changing_trust(folder: Path, *made: Path) -> Iterator[tuple[Fleet, Ed25519PrivateKey]]:
    """Yield the keys, which nobody else changes meanwhile. `made` are the files to be added."""
    load_keys(folder)  # so that a wrong folder gets the usual error, and no lock file
    try:
        lock = FileLock(folder / _LOCK_FILE)
    except OSError as error:
        raise unwritable(folder, error) from error
    with closing(lock):
        give_up_at = time.monotonic() + _TIMEOUT_S
        while not lock.acquire():
            if time.monotonic() > give_up_at:
                raise StoreError(f"another command is changing the keys in {folder}; try again")
            time.sleep(0.02)
        try:
            yield load_keys(folder)
        finally:
            # Root hands what it made to the owner of the publisher's key, who must read it.
            paths = folder / _LOCK_FILE, folder / CATALOGUE.file, *made
            for path in paths if os.geteuid() == 0 else ():
                with suppress(OSError):
                    if path.lstat().st_uid == 0:
                        owner = (folder / PUBLISHER_KEY_FILE).stat()
                        os.lchown(path, owner.st_uid, owner.st_gid)


def checked_reason(reason: str) -> str:
    reason = " ".join(reason.split())
    if len(reason) > MAX_REASON_CHARS:
        raise EdgePulseError(f"the reason is too long; use at most {MAX_REASON_CHARS} characters")
    return reason.encode(errors="replace").decode()


def log_change(folder: Path, action: str, target: str, detail: str) -> None:
    try:
        with Catalogue.open(folder) as catalogue:
            catalogue.audit.append(operator(), action, None, target, detail=detail)
    except StoreError as error:
        emit("store_error", f"the change is made, but not logged: {error}", logging.WARNING)
