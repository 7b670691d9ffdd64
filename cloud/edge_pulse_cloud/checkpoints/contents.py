"""What a reader finds in a file, and how reading fails.

It finds named tensors, which are loaded on demand, and perhaps an actor.
"""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

from edge_pulse.bundle.memory import Headroom
from edge_pulse.bundle.policy import PolicyDescription
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import MAX_NAME_BYTES, MAX_TENSORS
from edge_pulse.containers.spans import CutShortError, MalformedError
from edge_pulse.errors import EdgePulseError, out_of_memory

MAX_FILE_BYTES = 16 * 2**30
_MAX_NAMES = 4 * MAX_TENSORS  # with room for an optimiser's
_MAX_GROWTH = 200
_ALWAYS_ALLOWED_BYTES = 256 * 2**20

Loader = Callable[[], Array]


class IncompleteError(EdgePulseError):
    """A checkpoint is cut short, or a file of it is missing. It is worth trying again later."""


class NotACheckpointError(EdgePulseError):
    """A file is of no known kind, such as a log."""


class UnreadableTensorError(Exception):
    """Raised by a tensor's loader, with a phrase that follows the tensor's name."""


def cut_short(what: object) -> IncompleteError:
    return IncompleteError(
        f"{what} is incomplete: it is still being written, or was cut short; "
        "wait for the trainer to finish it, or copy it again"
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Readers assume the layout that they expect. This names the file when it is otherwise."""
    try:
        yield
    except OSError as error:
        raise EdgePulseError(
            f"cannot read {error.filename or path} ({error.strerror}); "
            "check the path and its permissions"
        ) from error
    except CutShortError:
        raise cut_short(path) from None
    except MemoryError:
        raise out_of_memory(f"read {path}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        MalformedError,
        RuntimeError,
        SyntaxError,
        TokenError,
        TypeError,
        UnreadableTensorError,
        ValueError,
        zlib.error,
    ) as error:
        raise EdgePulseError(
            f"{path} is damaged, or laid out in an unknown way ({error!s:.200}); "
            "save it again, or ship it as it is with --files"
        ) from error


def most_bytes_from(file_bytes: int) -> int:
    """How large a file's contents may be, once inflated or expanded."""
    return min(MAX_FILE_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MAX_GROWTH * file_bytes))


def without_wrappers(name: str) -> str:
    """Drop what DataParallel and torch.compile add to a name."""
    return re.sub(r"^(module\.)+", "", re.sub(r"(?<![^.])_orig_mod\.", "", name))


class Tensors(Mapping[str, Array]):
    """A tensor that is never asked for is never read, and so need not be readable."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.file_bytes = path.stat().st_size
        self._loaded: dict[str, Array] = {}
        self._loaded_bytes, self._headroom = 0, Headroom()
        self._loaders: dict[str, Loader] = {}
        self._stored_names: dict[str, str] = {}
        self.roles: dict[str, str] = {}  # in training, where the file's structure shows it

    def add(
        self, name: str, loader: Loader, stored_name: str | None = None, role: str | None = None
    ) -> None:
        stored_name, name = stored_name or name, without_wrappers(name)
        if role and (len(name) > MAX_NAME_BYTES or name in self._loaders):
            return  # it would not ship anyway; Lightning's callbacks have paths for keys
        if len(name) > MAX_NAME_BYTES:
            raise EdgePulseError(f"the name {name!r:.80} is too long for a release; rename it")
        if len(self._loaders) >= _MAX_NAMES:
            raise EdgePulseError(
                f"{self._path} holds over {_MAX_NAMES} tensors; save the actor alone"
            )
        if name in self._loaders:
            raise EdgePulseError(
                f"tensors {self._stored_names[name]!r} and {stored_name!r} collide: both would "
                f"be published as {name!r}; rename one of them, or save only one"
            )
        self._loaders[name], self._stored_names[name] = loader, stored_name[:MAX_NAME_BYTES]
        if role:
            self.roles[name] = role

    def __getitem__(self, name: str) -> Array:
        if name in self._loaded:
            return self._loaded[name]
        try:
            array = self._loaders[name]()
        except UnreadableTensorError as error:
            raise EdgePulseError(
                f"{name!r} in {self._path} {error}; save it as a dense array of numbers, "
                f"or leave it out with --exclude {name!r}"
            ) from None
        # Views can repeat a few stored bytes without end, and publishing copies each of them.
        self._loaded_bytes += array.nbytes
        if self._loaded_bytes > most_bytes_from(self.file_bytes):
            raise EdgePulseError(
                f"with {name!r}, the tensors of {self._path} expand to {self._loaded_bytes} bytes, "
                "far more than it holds; leave the repeats out with --exclude"
            )
        self._headroom.require(array.nbytes)  # for the next, or for its copy
        self._loaded[name] = array
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


@dataclass(frozen=True)
class Actor:
    """What acts: its tensors, and either the steps that run them or why there are none."""

    weights: dict[str, Array]
    description: PolicyDescription | None
    reason: str = ""


@dataclass(frozen=True)
class Contents:
    kind: str
    tensors: Tensors
    actor: Actor | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    options_used: tuple[str, ...] = ()  # of "activation" and "normalizer"
    trainer: str | None = None


def step_metadata(step: object) -> dict[str, Any]:
    return {"step": step} if isinstance(step, int) and 0 <= step < 2**63 else {}
