"""The observations that a budget is fitted on: from a file or the fleet, as rows or sequences."""

import io
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import numpy as np

from edge_pulse.catalogue.observations import fleet_observations
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit
from edge_pulse_cloud.checkpoints.archives import ZIP_MAGIC, Archive
from edge_pulse_cloud.checkpoints.contents import reading
from edge_pulse_cloud.checkpoints.formats import from_npy

MAX_FILE_BYTES = 256 * 2**20
LEAST_OBSERVATIONS = 64  # as the budget needs; importing its constant would load torch
UPLOAD_WAIT_S = 10.0
_QUIET_S = 1.0  # without a new run, after which robots have no more
_MOST_STEPS = 512  # in a sequence; a longer run is cut into several
_LEAST_SEQUENCES = 4
_MEMBER = "observations.npy"
_SAVE = "write it with np.save(file, observations), or np.savez(file, observations=...)"


class TooFewUploadsError(EdgePulseError):
    """Robots have not uploaded enough that fits this policy. They may yet."""


class Sample(NamedTuple):
    """Runs of consecutive observations, each with its steps on the first axis."""

    runs: Callable[[int], Sequence[Array]]  # given the number of values in one observation
    file: Path | str | None  # or what else gave them; None for the fleet's

    def arranged(self, shape: tuple[int, ...], is_recurrent: bool) -> Array:
        """Rows of this shape or, for a recurrent policy, sequences of such rows."""
        runs = [run for given in self.runs(math.prod(shape)) for run in self._runs_in(given, shape)]
        count = sum(map(len, runs))
        if count >= LEAST_OBSERVATIONS and is_recurrent:
            steps = min(median_high(map(len, runs)), _MOST_STEPS)
            if sum(len(run) >= steps for run in runs) < _LEAST_SEQUENCES:
                steps = min(steps, count // (2 * _LEAST_SEQUENCES))
            runs = [
                run[None, start : start + steps]
                for run in runs
                for start in range(0, len(run) - steps + 1, steps)
            ]
            count = len(runs) * steps
        if count < LEAST_OBSERVATIONS:
            raise self._unfit(f"{count} usable observations, and {LEAST_OBSERVATIONS} are needed")
        arranged = np.concatenate(runs)
        rows = arranged.reshape(count, -1)
        if (rows == rows[0]).all():  # as when one array was appended again and again
            raise self._unfit("one observation many times, which says nothing of others")
        return arranged

    def _runs_in(self, given: Array, shape: tuple[int, ...]) -> list[Array]:
        for row in (shape, (math.prod(shape),)):
            axes = given.ndim - len(row)
            if axes in (1, 2) and given.shape[axes:] == row:
                return list(given.reshape(-1, given.shape[axes - 1], *shape))
        raise self._unfit(
            f"observations of shape {given.shape}, and the policy takes rows of "
            f"{' x '.join(map(str, shape))} values"
        )

    def _unfit(self, what: str) -> EdgePulseError:
        if self.file:
            return EdgePulseError(f"{self.file} holds {what}; record more from this policy's robot")
        return TooFewUploadsError(
            f"robots have uploaded {what}; pass --observations FILE, or start an agent with "
            "--share-observations and let it run an exact release first"
        )


def uploaded(fleet_folder: Path, channel: str, wait_s: float = 0) -> Sample:
    """Robots keep their runs until a Publisher is open, so `wait_s` is for one that just opened."""

    def runs(size: int) -> Sequence[Array]:
        found = fleet_observations(fleet_folder, channel, size)
        if wait_s and not _is_enough(found):
            emit("awaiting_observations", f"waiting up to {wait_s:g} s for robots' observations")
            give_up_at = time.monotonic() + wait_s
            while (left_s := give_up_at - time.monotonic()) > 0:
                time.sleep(min(_QUIET_S, left_s))
                count, found = len(found), fleet_observations(fleet_folder, channel, size)
                if _is_enough(found) and len(found) == count:
                    break
        return found

    return Sample(runs, None)


def _is_enough(runs: Sequence[Array]) -> bool:
    return sum(map(len, runs)) >= LEAST_OBSERVATIONS


def read_sample(path: Path) -> Sample:
    path = path.expanduser()
    try:
        with reading(path), path.open("rb") as file:
            array = _array_in(file.read(MAX_FILE_BYTES + 1), path)
    except EdgePulseError as error:
        # The readers' remedies are for checkpoints.
        cause = str(error).rpartition("; ")[0] or str(error)
        raise EdgePulseError(f"cannot use the observations: {cause}; {_SAVE}") from error
    if array.ndim < 2 or not array.size or array.dtype.kind == "c":
        raise EdgePulseError(
            f"{path} holds {array.dtype} of shape {array.shape}; save real numbers, as "
            "[rows, values] or [sequences, steps, values]"
        )
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise EdgePulseError(
            f"row {is_finite.argmin()} of {path} holds a NaN or an infinity; leave such rows out"
        )
    return Sample(lambda _: [array], path)


def _array_in(data: bytes, path: Path) -> Array:
    if data.startswith(ZIP_MAGIC) and len(data) <= MAX_FILE_BYTES:
        archive = Archive(io.BytesIO(data), path, MAX_FILE_BYTES)
        if _MEMBER not in archive.names:
            raise EdgePulseError(f"{path} has no array named observations")
        data = archive.read(_MEMBER)
    if len(data) > MAX_FILE_BYTES:
        raise EdgePulseError(f"{path} is over {MAX_FILE_BYTES} bytes (a few thousand rows will do)")
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        raise EdgePulseError(f"{path} is neither an npy nor an npz file")
    return from_npy(data)
