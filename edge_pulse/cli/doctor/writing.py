"""Checks that a folder, and the files that a program opens in it, can be written."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.disk import is_full

_TRIAL_BYTES = 128 * 1024
_OWNER = "run as its owner, on a writable disk"


def check_writable(folder: Path, files: Iterable[Path]) -> Iterator[Finding]:
    """Files that are missing must be possible to make."""
    try:
        # It has no name, so nothing is left. Only a real write shows a quota.
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(os.urandom(_TRIAL_BYTES))
            trial.flush()
            os.fsync(trial.fileno())
    except OSError as error:
        if is_full(error):
            message = f"the disk of {folder} is full, so no release can be stored"
            yield Finding("folder", "failure", message, "free some room on it")
        else:
            message = f"this user cannot write to {folder} ({error.strerror})"
            yield Finding("folder", "failure", message, _OWNER)
        return
    failures = dict.fromkeys(filter(None, map(_obstacle_to, files)))
    yield from failures or [Finding("folder", "ok", f"{folder} can be written, and has room")]


def _obstacle_to(file: Path) -> Finding | None:
    # Opening a database to try it would drop the locks that this process has on it.
    found = next(path for path in (file, *file.parents) if os.path.lexists(path))
    kind, access = ("file", os.R_OK) if found == file else ("folder", os.X_OK)
    if not (os.path.isfile if found == file else os.path.isdir)(found):
        return Finding("folder", "failure", f"{found} is not a {kind}", "move it away")
    if not os.access(found, access | os.W_OK):
        return Finding("folder", "failure", f"this user cannot write to {found}", _OWNER)
    return None
