"""Keeps a release on disk as plain files, behind a symlink that is switched in one step.

    current -> .current.releases/VERSION-RANDOM/files    what runtimes read
    current.accepted -> the same                         except while a release is on trial
    .current.releases/VERSION-RANDOM/release.json        apart from the users' file names

A copy is whole and synced before any link names it, and is never changed afterwards.
"""

import json
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from edge_pulse import Release
from edge_pulse.containers.file_names import check_file_names
from edge_pulse.disk import FileLock, sync_path
from edge_pulse.errors import EdgePulseError
from edge_pulse_device.external.tensor_file import write_tensors

TENSORS_FILE = "model.safetensors"
MANIFEST_FILE = "release.json"
MANIFEST_FORMAT = 1

_FILES = "files"
_READ_BYTES = 2**20


class CurrentFolder:
    """Owns `link` until closed. A *copy* is the folder that holds one release's files."""

    def __init__(self, link: Path) -> None:
        link = link.expanduser().absolute()
        self.link = link.parent.resolve() / link.name
        self._accepted = self.link.parent / f"{link.name}.accepted"
        self._copies = self.link.parent / f".{link.name}.releases"
        self._previous: Path | None = None
        for path in (self.link, self._accepted):
            _require_free(path)
        try:
            self._copies.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self._copies / "lock", may_be_read_only=True)
        except OSError as error:
            raise EdgePulseError(
                f"cannot use {self._copies} ({error.strerror}); it must be writable by this user"
            ) from error
        if not self._lock.acquire():
            self.close()
            raise EdgePulseError(
                f"{self.link} is in use by another agent; stop that one, or if it follows another "
                "channel, give this one its own folder with --current PATH"
            )

    def close(self) -> None:
        self._lock.close()

    @property
    def accepted(self) -> Path | None:
        return self._target(self._accepted)

    def accepted_release(self) -> tuple[int, str] | None:
        """The version and digest of the accepted copy."""
        manifest = self._manifest()
        version, digest = manifest.get("version"), manifest.get("digest")
        return (version, digest) if isinstance(version, int) and isinstance(digest, str) else None

    def is_intact(self, release: Release) -> bool:
        """Whether the accepted copy, which is of `release`, still reads as it was written."""
        with suppress(OSError):
            if copy := self.accepted:
                return self._manifest().get("checksum") == _checksum(copy, release)
        return False

    def write(self, release: Release) -> Path:
        """Make a copy. An EdgePulseError is the release's fault, and an OSError is the disk's."""
        _check_names(release)
        copy = self._copies / f"{release.version}-{secrets.token_hex(4)}" / _FILES
        try:
            _write_copy(copy, release)
            sync_path(self._copies)
        except BaseException:
            shutil.rmtree(copy.parent, ignore_errors=True)
            raise
        return copy

    def show(self, copy: Path) -> None:
        """Switch to `copy` on trial, until `accept` or `restore`."""
        self._point(self.link, copy)

    def accept(self, copy: Path) -> None:
        self._previous = self.accepted
        self._point(self._accepted, copy)
        self._point(self.link, copy)
        self.prune()

    def restore(self) -> bool:
        """Undo any trial, and say whether that changed what runtimes see."""
        accepted = self.accepted
        was_switched = self._target(self.link) != accepted
        if accepted is None:
            self._point(self._accepted, None)
        self._point(self.link, accepted)
        return was_switched

    def withdraw(self) -> None:
        """Leave runtimes with no release. A later `restore` finishes this if it is cut short."""
        self._previous = self.accepted
        self._point(self._accepted, None)
        self._point(self.link, None)

    def prune(self, keep_previous: bool = True) -> None:
        """The previous copy is kept for a runtime that is still reading it."""
        wanted = [self.accepted, self._target(self.link), self._previous if keep_previous else None]
        with suppress(OSError):
            for folder in self._copies.iterdir():
                if folder.is_dir() and folder / _FILES not in wanted:
                    shutil.rmtree(folder, ignore_errors=True)

    def _manifest(self) -> dict[str, object]:
        with suppress(OSError, ValueError):
            if copy := self.accepted:
                manifest = json.loads((copy.parent / MANIFEST_FILE).read_bytes())
                if isinstance(manifest, dict) and manifest.get("format") == MANIFEST_FORMAT:
                    return manifest
        return {}

    def _target(self, link: Path) -> Path | None:
        if not link.is_symlink():
            return None
        copy = link.parent / link.readlink()
        return copy if copy.parent.parent == self._copies and copy.is_dir() else None

    def _point(self, link: Path, copy: Path | None) -> None:
        if copy is None:
            link.unlink(missing_ok=True)
        elif self._target(link) != copy:
            # Relative, so that the folder can be moved, or mounted in a container.
            new = self._copies / "link"
            new.unlink(missing_ok=True)
            new.symlink_to(copy.relative_to(link.parent))
            new.replace(link)
        sync_path(link.parent)


def _require_free(path: Path) -> None:
    if not path.is_symlink() and path.exists():
        try:
            path.rmdir()
        except OSError as error:
            raise EdgePulseError(
                f"{path} must be a symlink of the agent's, and something else is there; "
                "move it away, or choose another place with --current PATH"
            ) from error


def _check_names(release: Release) -> None:
    """Only folders and regular files are made, in a new folder, so plain names cannot leave it."""
    check_file_names(release.files)
    for name in release.files:
        if release.weights and name.split("/")[0] == TENSORS_FILE:
            raise EdgePulseError(
                f"the release's tensors go in {TENSORS_FILE}, and it also has a file {name!r}; "
                "rename the file"
            )
    if "__metadata__" in release.weights:
        raise EdgePulseError("safetensors reserves the name '__metadata__'; rename that tensor")


def _write_copy(copy: Path, release: Release) -> None:
    copy.mkdir(parents=True)
    if release.weights:
        write_tensors(copy / TENSORS_FILE, release.weights)
    for name, data in release.files.items():
        try:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("xb") as file:
                file.write(data)
        except (FileExistsError, NotADirectoryError) as error:
            raise EdgePulseError(
                f"the file {name!r} collides with another on this device's disk; rename it"
            ) from error
    manifest = {
        "format": MANIFEST_FORMAT,
        "version": release.version,
        "digest": release.digest,
        "checksum": _checksum(copy, release),
        "metadata": dict(release.metadata),
    }
    (copy.parent / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n")
    for folder, _, names in os.walk(copy.parent, topdown=False):
        for name in (*names, "."):
            sync_path(Path(folder, name))


def _checksum(copy: Path, release: Release) -> str:
    """Of the release's own files, since a runtime may add caches beside them."""
    hasher = blake3()
    for name in sorted([*release.files, *([TENSORS_FILE] if release.weights else [])]):
        with (copy / name).open("rb") as file:
            while block := file.read(_READ_BYTES):
                hasher.update(block)
    return hasher.hexdigest()
