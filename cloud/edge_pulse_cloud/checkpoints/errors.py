"""How reading a checkpoint fails."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from edge_pulse.containers.spans import CutShortError, MalformedError
from edge_pulse.errors import EdgePulseError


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
        raise EdgePulseError(f"there is not enough memory to read {path}") from None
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
