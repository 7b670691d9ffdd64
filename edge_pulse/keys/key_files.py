"""The formats of key files, and how they are read and written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from edge_pulse.disk import make_folder, sync_path
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.trust.credentials import Fleet, Key

KEY_FILE_FORMAT = 1
_MAX_KEY_FILE_BYTES = 16 * 2**20


class KeyFile(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int


class FleetFile(KeyFile, frozen=True):
    id: str
    root_public_key: Key  # the first
    trust_list: bytes
    encrypted: bool
    earlier_trust_lists: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, fleet: Fleet) -> "FleetFile":
        *earlier, newest = (link.signed for link in fleet.chain)
        encrypted = fleet.content_key is not None
        return cls(
            KEY_FILE_FORMAT, fleet.id, fleet.first_root_key, newest, encrypted, tuple(earlier)
        )

    def fleet(self, content_key: bytes | None) -> Fleet:
        """Raises MessageError unless every list verifies."""
        fleet = Fleet(self.root_public_key, content_key=content_key)
        for signed in (*self.earlier_trust_lists, self.trust_list):
            fleet = fleet.advanced_by(signed)
        return fleet


class ForksFile(KeyFile, frozen=True):
    trust_lists: tuple[bytes, ...]


class RootKeyFile(KeyFile, frozen=True):
    root_key: Key
    next_root_key: Key | None = None  # only while it is being rotated


class EpochKeys(msgspec.Struct, frozen=True):
    epoch: int
    signing_key: Key
    content_key: Key | None


class PublisherKeyFile(KeyFile, frozen=True):
    """`coming` is written before fleet.json moves to its epoch, so a crash loses no key."""

    signing_key: Key
    content_key: Key | None
    coming: EpochKeys | None = None


class CertificateFile(KeyFile, frozen=True):
    certificate: bytes


class DeviceKeyFile(KeyFile, frozen=True):
    fleet: FleetFile
    certificate: bytes
    signing_key: Key
    wrapping_key: Key
    content_key: Key | None


class TrainerRecordFile(CertificateFile, frozen=True):
    channels: tuple[str, ...]  # none stands for all


class TrainerKeyFile(DeviceKeyFile, frozen=True):
    channels: tuple[str, ...]  # only for an early error; the fleet folder's record decides


class PrivateKeyFile(KeyFile, frozen=True):
    """The keys that a device made for itself."""

    signing_key: Key
    wrapping_key: Key


class RequestFile(KeyFile, frozen=True):
    """Their public halves, signed by the first."""

    signing_key: Key
    wrapping_key: Key
    signature: bytes


class EnrolmentFile(KeyFile, frozen=True):
    """The answer to a request."""

    fleet: FleetFile
    certificate: bytes
    wrapped_content_key: bytes | None


_File = TypeVar("_File", bound=KeyFile)


def read_key_file(kind: type[_File], path: Path, remedy: str) -> _File:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_KEY_FILE_BYTES)
        found = msgspec.json.decode(text, type=KeyFile).format
        if found != KEY_FILE_FORMAT:
            raise StoreError(f"{path} has format {found}; upgrade edge-pulse to read it")
        return msgspec.json.decode(text, type=kind)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StoreError(f"{path} is missing; {remedy}") from error
    except OSError as error:
        raise StoreError(
            f"cannot read {path} ({error.strerror}); it must be a file that this user may read"
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StoreError(f"{path} is damaged ({error}); {remedy}") from error


def encoded(content: KeyFile) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def create_key_files(files: dict[Path, KeyFile]) -> None:
    """Create every file, for its owner alone, or none of them."""
    created: list[Path] = []
    try:
        for path, content in files.items():
            with _new_private_file(path) as out:
                created.append(path)
                out.write(encoded(content))
            sync_path(path.parent)
    except OSError as error:
        for done in created:
            done.unlink()
        if isinstance(error, FileExistsError):
            raise EdgePulseError(
                f"{error.filename} already exists and is never overwritten; choose another folder"
            ) from error
        raise StoreError(
            f"cannot write {path} ({error.strerror}); choose another folder"
        ) from error


def replace_key_file(path: Path, content: KeyFile) -> None:
    replace_file(path, encoded(content))


def replace_file(path: Path, data: bytes, kept_mode: int = 0o770) -> None:
    """A crash leaves the old file or the new one, which keeps the old one's owner."""
    path = path.resolve()  # a link to a removable disk must not become a copy of the key
    unfinished = path.with_name(f"{path.name}.unfinished")
    try:
        unfinished.unlink(missing_ok=True)
        with _new_private_file(unfinished) as out:
            out.write(data)
            with suppress(OSError):  # an operator's sudo must not lock the service out
                old = path.stat()
                os.fchown(out.fileno(), old.st_uid, old.st_gid)
                os.fchmod(out.fileno(), old.st_mode & kept_mode)
        unfinished.replace(path)
        sync_path(path.parent)
    except OSError as error:
        with suppress(OSError):
            unfinished.unlink()
        raise StoreError(
            f"cannot write {path} ({error.strerror}); its folder must be writable and have room"
        ) from error


@contextmanager
def _new_private_file(path: Path) -> Iterator[BinaryIO]:
    make_folder(path.parent)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as out:
        yield out
        out.flush()
        os.fsync(out.fileno())
