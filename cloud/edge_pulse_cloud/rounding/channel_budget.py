"""Publishes under a budget whose progress lives in the fleet folder, so any process can go on.

Each release's error is measured anew, so progress that is lost or out of date costs only bytes.
It is written as `pending.pt` before its release is stored, and becomes `state.pt` afterwards.
"""

import io
import logging
import time
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import torch

from edge_pulse import Publisher, Receipt, Release
from edge_pulse.bundle.gates import GATES_FILE
from edge_pulse.bundle.release import pack
from edge_pulse.catalogue.room import unwritable
from edge_pulse.codec import TensorSet
from edge_pulse.disk import FileLock, FolderDisk, make_folder
from edge_pulse.errors import StoreError
from edge_pulse.events import emit
from edge_pulse.names import escaped
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.rounding.checkpoint_budget import CheckpointBudget, Progress, Rounded
from edge_pulse_cloud.rounding.observations import UPLOAD_WAIT_S, Sample, uploaded

LOCK_WAIT_S = 600.0
_LOOK_S = 0.05
_STATE, _PENDING = "state.pt", "pending.pt"


class _Saved(msgspec.Struct, frozen=True):
    format: Literal[1]
    release: str  # the mark of the release that this progress gave
    progress: Progress


class Outcome(NamedTuple):
    receipt: Receipt
    error: float
    advice: list[str]


class ChannelBudget:
    """Without a `sample`, each release is fitted on what robots have uploaded by then."""

    def __init__(
        self, budget: CheckpointBudget, sample: Sample | None, fleet_folder: Path, channel: str
    ) -> None:
        self._budget, self._sample = budget, sample
        self._fleet_folder, self._channel = fleet_folder, channel
        self._folder = fleet_folder / "budgets" / escaped(channel)
        self._disk = FolderDisk(self._folder)

    def preview(self, checkpoint: Checkpoint) -> Rounded:
        """What `publish` would ship. It writes nothing."""
        return self._round(checkpoint, self._load_state())

    def publish(
        self, publisher: Publisher, checkpoint: Checkpoint, wait_s: float = LOCK_WAIT_S
    ) -> Outcome:
        """`wait_s` is for another process under this budget, and limits the wait for uploads."""
        with self._locked(wait_s):
            newest = None
            with suppress(StoreError):  # damaged history must not stop new releases
                newest = publisher.latest
            mark = _mark_of(newest) if newest else None
            if (pending := self._load(_PENDING)) and pending.release == mark:
                self._commit()  # a crash came just after its release
            saved = self._load_state()
            # Without a release, no robot has seen anything yet.
            rounded = self._round(checkpoint, saved, min(wait_s, UPLOAD_WAIT_S) if newest else 0)
            self._save_pending(_Saved(1, _mark_of(rounded.checkpoint), rounded.progress))
            receipt = rounded.checkpoint.publish_to(publisher)
            with suppress(OSError):  # the release is out, and the next one finds what is pending
                self._commit()
        is_following = saved and saved.release == mark and not rounded.restart
        if newest and not is_following:
            advice = [
                f"this budget did not make version {newest.version}, so later patches should be "
                "smaller than this one"
            ]
        else:
            advice = rounded.advice(receipt.patch_bytes) if newest else []
        return Outcome(receipt, rounded.error, advice)

    def _round(self, checkpoint: Checkpoint, saved: _Saved | None, wait_s: float = 0) -> Rounded:
        sample = self._sample or uploaded(self._fleet_folder, self._channel, wait_s)
        rounded = self._budget.round(checkpoint, sample, saved.progress if saved else None)
        if rounded.restart:
            _report_restart(rounded.restart)
        return rounded

    def _load_state(self) -> _Saved | None:
        saved = self._load(_STATE)
        if saved is None and (path := self._folder / _STATE).exists():
            _report_restart(f"{path} is damaged, or from a newer edge-pulse")
        return saved

    def _load(self, name: str) -> _Saved | None:
        with suppress(Exception):  # torch raises many unrelated types for a damaged file
            data = self._disk.read(name)
            if zipfile.ZipFile(io.BytesIO(data)).testzip() is None:  # torch ignores the checksums
                content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                return msgspec.convert(content, _Saved)
        return None

    def _save_pending(self, saved: _Saved) -> None:
        buffer, asdict = io.BytesIO(), msgspec.structs.asdict
        torch.save(asdict(saved) | {"progress": asdict(saved.progress)}, buffer)
        self._disk.remove(_PENDING)
        self._disk.append(_PENDING, buffer.getvalue())
        self._disk.sync(_PENDING)
        self._disk.sync_names()

    def _commit(self) -> None:
        self._disk.rename(_PENDING, _STATE)
        self._disk.sync_names()

    @contextmanager
    def _locked(self, wait_s: float) -> Iterator[None]:
        give_up_at = time.monotonic() + wait_s
        try:
            make_folder(self._folder)
            with closing(FileLock(self._folder / "lock")) as lock:
                while not lock.acquire():
                    if time.monotonic() >= give_up_at:
                        raise StoreError(
                            f"another process is rounding a release for channel {self._channel!r}; "
                            "try again when it has finished"
                        )
                    time.sleep(_LOOK_S)
                yield
        except OSError as error:
            raise unwritable(self._folder, error) from error


def _mark_of(release: Release | Checkpoint) -> str:
    files = {name: data for name, data in release.files.items() if name != GATES_FILE}
    return TensorSet(pack(release.weights, files, {})).digest.hex()


def _report_restart(reason: str) -> None:
    emit("budget_restarted", f"the action budget starts afresh: {reason}", logging.WARNING)
