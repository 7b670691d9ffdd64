"""Lets one change of trust at a time into a fleet folder."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from edge_pulse.disk import FileLock
from edge_pulse.errors import StoreError

_LOCK_FILE = "trust.lock"
_TIMEOUT_S = 30.0


@contextmanager
def trust_lock(folder: Path, owned_like: Path, *made: Path) -> Iterator[None]:
    """Root hands what the change `made` to the owner of `owned_like`, who must read it."""
    try:
        lock = FileLock(folder / _LOCK_FILE)
    except OSError as error:
        raise StoreError(
            f"cannot write in {folder} ({error.strerror}); it must be writable by this user"
        ) from error
    with closing(lock):
        give_up_at = time.monotonic() + _TIMEOUT_S
        while not lock.acquire():
            if time.monotonic() > give_up_at:
                raise StoreError(f"another command is changing the keys in {folder}; try again")
            time.sleep(0.02)
        try:
            yield
        finally:
            for path in (folder / _LOCK_FILE, *made) if os.geteuid() == 0 else ():
                with suppress(OSError):
                    if path.lstat().st_uid == 0:
                        owner = owned_like.stat()
                        os.lchown(path, owner.st_uid, owner.st_gid)
