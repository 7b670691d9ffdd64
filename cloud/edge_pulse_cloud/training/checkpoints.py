"""Where a run's checkpoint lives, and how it is read and written."""

import dataclasses
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch

from edge_pulse.budget import ActionBudget
from edge_pulse.disk import FileLock, make_folder, sync_path
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.names import escaped
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner

CHECKPOINT_FORMAT = 1
_KIND = "edge-pulse train"


class Checkpoint(msgspec.Struct, frozen=True):
    config: PPOConfig
    learner: dict[str, Any]
    budget: dict[str, Any] | None = None


def default_path(fleet_folder: Path, channel: str, resume: bool) -> Path:
    """The channel's newest run when resuming, else a number that no run has had."""
    folder = _channel_folder(fleet_folder, channel)
    matches = (re.fullmatch(r"run-([1-9][0-9]*)\.pt", path.name) for path in folder.glob("*.pt"))
    newest = max((int(match[1]) for match in matches if match), default=0)
    return folder / f"run-{newest if resume and newest else newest + 1}.pt"


def claim(path: Path) -> AbstractContextManager[None]:
    """Keep every other run from writing `path`."""
    return _locked(
        path.with_name(f"{path.name}.lock"),
        f"another run is writing {path}; stop it, or choose another --checkpoint",
    )


def claim_channel(fleet_folder: Path, channel: str) -> AbstractContextManager[None]:
    """Two runs on one channel would switch its robots back and forth between their policies."""
    return _locked(
        _channel_folder(fleet_folder, channel) / "training.lock",
        f"another run is training on channel {channel!r}; stop it, or choose another --channel",
    )


def save(path: Path, learner: Learner, budget: ActionBudget | None = None) -> None:
    content = {
        "kind": _KIND,
        "format": CHECKPOINT_FORMAT,
        "config": dataclasses.asdict(learner.config),
        "learner": learner.state(),
        "budget": budget.state_dict() if budget else None,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(buffer.getbuffer())
        sync_path(partial)
        partial.replace(path)
        sync_path(path.parent)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise _unwritable(path, error) from error


def load(path: Path) -> Checkpoint:
    remedy = "pass a checkpoint written by edge-pulse train"
    try:
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many unrelated types for a damaged file.
        raise StoreError(
            f"cannot load {path} ({type(error).__name__}): it is unreadable, damaged, "
            f"or holds more than tensors; {remedy}"
        ) from error
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise StoreError(f"{path} is another program's file; {remedy}")
    if content.get("format") != CHECKPOINT_FORMAT:
        raise StoreError(
            f"{path} has format {content.get('format')} and this edge-pulse reads "
            f"{CHECKPOINT_FORMAT}; upgrade edge-pulse"
        )
    try:
        return msgspec.convert(content, Checkpoint)
    except msgspec.ValidationError as error:
        raise StoreError(f"{path} is damaged ({error}); {remedy}") from error


def _channel_folder(fleet_folder: Path, channel: str) -> Path:
    return fleet_folder / "checkpoints" / escaped(channel)


@contextmanager
def _locked(path: Path, refusal: str) -> Iterator[None]:
    """The lock ends with this process at the latest."""
    try:
        make_folder(path.parent)
        lock = FileLock(path)
    except OSError as error:
        raise StoreError(
            f"cannot write in {path.parent} ({error.strerror}); "
            "it must be a folder that this user can write, with free space"
        ) from error
    with closing(lock):
        if not lock.acquire():
            raise EdgePulseError(refusal)
        yield


def _unwritable(path: Path, error: OSError) -> StoreError:
    return StoreError(
        f"cannot write the checkpoint {path} ({error.strerror}); "
        "free some space, or choose another --checkpoint"
    )
