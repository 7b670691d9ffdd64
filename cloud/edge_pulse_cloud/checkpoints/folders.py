"""Reads a file or a folder as it is, for a release that ships it byte for byte."""

import json
import os
import posixpath
import stat
from pathlib import Path
from typing import NamedTuple

from edge_pulse.codec import DEFAULT_MAX_BYTES
from edge_pulse.containers.file_names import MAX_FILES, check_file_names
from edge_pulse.containers.spans import CutShortError, MalformedError
from edge_pulse.containers.split import find_spans
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import DEVICE_KEY_FILE, PUBLISHER_KEY_FILE, ROOT_KEY_FILE
from edge_pulse_cloud.checkpoints.contents import IncompleteError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MAX_LFS_POINTER_BYTES = 1024
_MAX_ENTRIES = 4 * MAX_FILES  # files and folders, since links can make a small tree vast
_SIGNING_KEYS = (ROOT_KEY_FILE, PUBLISHER_KEY_FILE, DEVICE_KEY_FILE)
# Content decides what a file is, but the first few bytes of one are too little to tell.
_MODEL_SUFFIXES = (".onnx", ".safetensors", ".pt", ".pth", ".ckpt", ".zip", ".h5", ".keras")
_LEAST_MODEL_BYTES = 10


class _Stamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int


def read_files(path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> dict[str, bytes]:
    """Return a folder's contents by relative name, or one file with its ONNX external data.

    Raises IncompleteError if it seems that they are still being written.
    """
    path = Path(path)
    try:
        if path.is_dir():
            return _read_folder(path, max_bytes)
        return _read_single(path, max_bytes)
    except OSError as error:
        raise EdgePulseError(
            f"cannot read {str(error.filename or path)!r} ({error.strerror}); "
            "check the path and its permissions"
        ) from error


def _read_folder(folder: Path, max_bytes: int) -> dict[str, bytes]:
    try:
        stamps = _listing(folder)
        if not stamps:
            raise IncompleteError(f"{folder} holds no files; give the folder of an exported model")
        files = _read(folder, stamps, max_bytes)
        if _listing(folder) != stamps:
            raise _changed(folder)
    except FileNotFoundError:
        raise _changed(folder) from None
    for name, data in files.items():
        _check_present(folder, name, _needed(folder, name, data) | _shards(name, data), files)
    return files


def _read_single(path: Path, max_bytes: int) -> dict[str, bytes]:
    folder, stamps = path.parent, {path.name: _stamp(path, path.stat())}
    try:
        files = _read(folder, stamps, max_bytes)
        needed = _needed(folder, path.name, files[path.name])
        stamps |= {
            name: _stamp(folder / name, (folder / name).stat())
            for name in needed
            if (folder / name).exists()
        }
        files = _read(folder, stamps, max_bytes, known=files)
        if any(_stamp(folder / name, (folder / name).stat()) != stamps[name] for name in stamps):
            raise _changed(path)
    except FileNotFoundError:
        raise _changed(path) from None
    _check_present(folder, path.name, needed, files)
    return files


def _listing(root: Path) -> dict[str, _Stamp]:
    stamps: dict[str, _Stamp] = {}
    entries = 0
    pending: list[tuple[Path, tuple[Path, ...]]] = [(root, (root.resolve(),))]
    while pending:
        folder, ancestors = pending.pop()
        for path in folder.iterdir():
            if path.name == ".git":
                continue
            entries += 1
            if entries > _MAX_ENTRIES or len(stamps) > MAX_FILES:
                raise EdgePulseError(
                    f"{root} holds too many files; a release takes at most {MAX_FILES}, "
                    "so give the model's own folder"
                )
            if path.is_symlink() and not path.exists():
                raise EdgePulseError(f"the link {str(path)!r} leads nowhere; mend or remove it")
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                stamps[path.relative_to(root).as_posix()] = _stamp(path, status)
                continue
            target = path.resolve()
            if any(ancestor.is_relative_to(target) for ancestor in ancestors):
                raise EdgePulseError(f"the link {str(path)!r} makes a loop; remove it")
            pending.append((path, (*ancestors, target)))
    return stamps


def _stamp(path: Path, status: os.stat_result) -> _Stamp:
    if not stat.S_ISREG(status.st_mode):
        raise EdgePulseError(f"{str(path)!r} is not a regular file, so it cannot be shipped")
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _read(
    folder: Path, stamps: dict[str, _Stamp], max_bytes: int, known: dict[str, bytes] | None = None
) -> dict[str, bytes]:
    check_file_names(stamps)
    total_bytes = sum(stamp.size_bytes for stamp in stamps.values())
    if total_bytes > max_bytes:
        raise EdgePulseError(
            f"the files in {folder} take {total_bytes} bytes and the limit is {max_bytes}; "
            "ship only those that the robot needs"
        )
    files = dict(known or {})
    for name in sorted(stamps.keys() - files.keys()):
        files[name] = _read_one(folder / name, stamps[name].size_bytes)
    return files


def _read_one(path: Path, size_bytes: int) -> bytes:
    if path.name in _SIGNING_KEYS:
        raise EdgePulseError(
            f"{path} is named like a signing key, which must not go out to the fleet; "
            "keep fleet and device folders outside what you publish"
        )
    with path.open("rb") as file:
        data = file.read(size_bytes + 1)
    if len(data) != size_bytes:
        raise _changed(path)
    if data.startswith(_LFS_POINTER) and size_bytes < _MAX_LFS_POINTER_BYTES:
        raise EdgePulseError(
            f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull`"
        )
    return data


def _needed(folder: Path, name: str, data: bytes) -> dict[str, int]:
    """Return the other files that hold this one's tensors, each with its least size in bytes."""
    if len(data) < _LEAST_MODEL_BYTES and name.lower().endswith(_MODEL_SUFFIXES):
        raise _cut_short(folder / name)
    try:
        spans = find_spans(name, data)
    except CutShortError:
        raise _cut_short(folder / name) from None
    except MalformedError:
        return {}
    needed: dict[str, int] = {}
    for holder, span in spans:
        if holder != name:
            needed[holder] = max(needed.get(holder, 0), span.end)
    for holder in needed:
        try:
            check_file_names([holder])
        except EdgePulseError:
            raise EdgePulseError(
                f"{folder / name} keeps tensors in {holder!r:.200}, which a release cannot hold; "
                "export it with its external data beside it"
            ) from None
    return needed


def _shards(name: str, data: bytes) -> dict[str, int]:
    """Return the files that an index of sharded safetensors or Keras weights lists."""
    if not name.endswith((".safetensors.index.json", ".weights.json")):
        return {}
    try:
        listed = json.loads(data)["weight_map"].values()
        shards = [s for each in listed for s in (each if isinstance(each, list) else [each])]
        return {posixpath.normpath(posixpath.join(name, "..", shard)): 0 for shard in shards}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def _check_present(
    folder: Path, name: str, needed: dict[str, int], files: dict[str, bytes]
) -> None:
    for holder, least_bytes in needed.items():
        if holder not in files:
            raise IncompleteError(
                f"{folder / name} is incomplete: it keeps tensors in {holder!r:.200}, which is "
                "missing; put that file in its place"
            )
        if len(files[holder]) < least_bytes:
            raise _cut_short(folder / holder)


def _cut_short(path: Path) -> IncompleteError:
    return IncompleteError(
        f"{path} is incomplete: it ends early; wait until it has been written, or copy it again"
    )


def _changed(path: Path) -> IncompleteError:
    return IncompleteError(
        f"{path} changed while it was being read; try again once it has been written"
    )
