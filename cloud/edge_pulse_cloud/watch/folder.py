"""Lists what may be checkpoints in a job's folder, and tells when one has changed."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.watch.names import MODEL_SUFFIXES, is_something_else, is_temporary, order_of

MAX_ENTRIES = 100_000


class Stamp(NamedTuple):
    """Differs after any write to a checkpoint's files."""

    states: frozenset[tuple[str, int, int, int]]  # path, size, mtime and ctime in nanoseconds
    written_ms: int  # of the checkpoint itself, and not its companions


class JobFolder:
    """`path` need not exist yet. If it is a file, that one file is watched."""

    def __init__(self, path: Path, pattern: str | None, as_files: bool) -> None:
        parts = (pattern or "*").split("/")
        if not parts[0] or ".." in parts or "**" in (pattern or ""):
            raise EdgePulseError(
                f"the pattern {pattern!r} must lie within the folder and hold no '**'; "
                "use one such as 'model_*.pt' or '*/pretrained_model'"
            )
        self.path = path.expanduser()
        self._pattern, self._as_files = pattern, as_files

    @property
    def identity(self) -> str:
        return blake3(os.fsencode(os.path.realpath(self.path))).hexdigest(4)

    @property
    def run(self) -> str:
        """The name of the job's folder."""
        folder = self.path.resolve()
        folder = folder.parent if folder.is_file() else folder
        return (folder.parent if folder.name.lower() == "checkpoints" else folder).name

    def entries(self) -> dict[str, Path]:
        """By name relative to the folder."""
        if self.path.is_file():
            return {self.path.name: self.path}
        found = glob.iglob((self._pattern or "*").rstrip("/"), root_dir=self.path)  # noqa: PTH207
        names = list(islice(found, MAX_ENTRIES + 1))
        if len(names) > MAX_ENTRIES:
            raise EdgePulseError(
                f"{self.path} holds over {MAX_ENTRIES} entries; narrow them with --pattern"
            )
        paths = {name: self.path / name for name in names if not is_temporary(name)}
        # A link such as `last` beside the checkpoints is one of them again.
        return {n: path for n, path in paths.items() if order_of(n) or not self._is_alias(n, paths)}

    def may_be_checkpoint(self, path: Path) -> bool:
        """Without --files, reading a file has the last word."""
        try:
            return self._looks_like_checkpoint(path)
        except OSError:
            return path.suffix.lower() in MODEL_SUFFIXES  # reading it reports why

    def _looks_like_checkpoint(self, path: Path) -> bool:
        if path == self.path or path.name == self._pattern:
            return True
        if path.is_dir():
            if self._pattern:
                return True
            if self._as_files:
                return any(file.suffix.lower() in MODEL_SUFFIXES for file in _files_in(path))
            return any(path.glob("*.safetensors"))
        if not path.is_file():  # a pipe, or a link to nowhere
            return False
        if self._pattern and self._pattern.endswith(path.suffix or "/"):
            return True
        if self._as_files and not self._pattern and path.suffix.lower() not in MODEL_SUFFIXES:
            return False
        return not is_something_else(path.name)

    def _is_alias(self, name: str, paths: dict[str, Path]) -> bool:
        target = os.path.relpath(os.path.realpath(paths[name]), os.path.realpath(self.path))
        return target != name and target in paths


def stamp_of(path: Path, companions: Iterable[Path] = ()) -> Stamp:
    own = _states_of(_files_of(path))
    written_ns = max((modified_ns for _, _, modified_ns, _ in own), default=0)
    return Stamp(own | _states_of(companions), written_ns // 10**6)


def hash_of(path: Path) -> str:
    """Of the checkpoint's bytes, which stay the same whatever is chosen from them."""
    hasher = blake3()
    for file in sorted(filter(Path.is_file, _files_of(path))):
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                hasher.update(block)
    return hasher.hexdigest(16)


def _files_of(path: Path) -> Iterable[Path]:
    if path.is_dir():
        return _files_in(path)
    if path.name.endswith(".index.json"):
        return path.parent.glob(glob.escape(path.name.partition(".")[0]) + "*")
    return [path, path.with_name(path.name + ".data")]  # ONNX's external weights


def _states_of(paths: Iterable[Path]) -> frozenset[tuple[str, int, int, int]]:
    states = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            states.add((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return frozenset(states)


def _files_in(folder: Path) -> Iterator[Path]:
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return islice(files, MAX_ENTRIES)
