"""The runs of observations that a channel's devices have shared, one in each file.

A file has no lock for a publisher to wait on, and its damage or loss costs only that run.
"""

import re
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from edge_pulse.catalogue.room import unwritable
from edge_pulse.errors import MessageError, StoreError
from edge_pulse.names import checked_name, escaped
from edge_pulse.protocol.runs import MAX_RUN_BYTES, Run, decode_run
from edge_pulse.trust.credentials import Certificate

MAX_RUNS = 256
MAX_RUNS_PER_DEVICE = 64

# A serial number, the device's key, and the upload's id. A file has the device's name on one line,
# and then the run.
_FILE_NAME = re.compile(r"(\d{1,18})-([0-9a-f]{64})-([0-9a-f]{0,24})\.run", re.ASCII)
_MAX_NAME_BYTES = 1024


def fleet_observations(fleet_folder: Path, channel: str, size: int | None = None) -> list[Run]:
    """The stored runs, oldest first, whose observations have `size` values or as many as the last.

    Runs arrive while a Publisher is open, and their numbers of steps may differ.
    """
    folder, runs = _folder_of(fleet_folder, channel), []
    try:
        files = _files_in(folder)
    except OSError as error:
        raise StoreError(
            f"cannot read {folder} ({error.strerror}); it must be a folder that this user may read"
        ) from error
    for file in files:
        with suppress(OSError, ValueError, MessageError), (folder / file[0]).open("rb") as stream:
            name = stream.readline(_MAX_NAME_BYTES).strip().decode()
            # Revoking removes this record, and the next publisher then removes the runs.
            if (fleet_folder / "devices" / f"{name}.json").exists():
                runs.append(decode_run(stream.read(MAX_RUN_BYTES + 1)))
    return [run for run in runs if run.shape[1] == (size or runs[-1].shape[1])]


class RunWriter:
    """For the holder of the channel's lease. Its calls raise StoreError."""

    def __init__(self, fleet_folder: Path, channel: str) -> None:
        self._folder = _folder_of(fleet_folder, channel)

    def add(self, device: Certificate, upload_id: bytes, data: bytes) -> None:
        """When it is full, the device with the most runs gives up its oldest."""
        folder, key = self._folder, device.signing_key.hex()
        try:
            for each in (folder.parent, folder):
                each.mkdir(mode=0o700, exist_ok=True)  # what a robot sees may be private
            files = _files_in(folder)
            if any(file.group(2, 3) == (key, upload_id.hex()) for file in files):
                return
            counts = Counter([key, *(file[2] for file in files)])
            while len(files) >= MAX_RUNS or counts[key] > MAX_RUNS_PER_DEVICE:
                oldest = max(files, key=lambda file: counts[file[2]])
                (folder / oldest[0]).unlink(missing_ok=True)
                files.remove(oldest)
                counts[oldest[2]] -= 1
            serial = int(files[-1][1]) + 1 if files else 1
            partial = folder / "partial"
            partial.write_bytes(f"{escaped(device.name)}\n".encode() + data)
            partial.replace(folder / f"{serial}-{key}-{upload_id.hex()}.run")
        except OSError as error:
            raise unwritable(folder, error) from error

    def forget(self, revoked_keys: Container[bytes]) -> None:
        try:
            for file in _files_in(self._folder):
                if bytes.fromhex(file[2]) in revoked_keys:
                    (self._folder / file[0]).unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(self._folder, error) from error


def _folder_of(fleet_folder: Path, channel: str) -> Path:
    return fleet_folder / "observations" / escaped(checked_name("channel", channel))


def _files_in(folder: Path) -> list[re.Match[str]]:
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []
    return sorted(filter(None, map(_FILE_NAME.fullmatch, names)), key=lambda file: int(file[1]))
