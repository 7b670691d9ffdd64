"""Keeps what probation has learned across restarts, without making the control loop wait."""

import logging
import threading
import time
from pathlib import Path
from typing import Literal

import msgspec

from edge_pulse.disk import sync_path
from edge_pulse.events import Repeats, emit
from edge_pulse.worker import Worker
from edge_pulse_device.falls import Tally


class Record(msgspec.Struct, frozen=True):
    format: Literal[1] = 1
    passed: tuple[str, ...] = ()  # digests, the latest last
    stand_in: str = ""  # the fallback's digest while none has passed
    stand_in_s: float = 0.0  # how long that drove
    is_robot_suspect: bool = False
    tallies: tuple[Tally, ...] | msgspec.UnsetType = msgspec.UNSET  # version 0.1.0 ignores it


class RecordFile:
    """Losing it costs only another probation, since rejections are in the Subscriber's store."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.record = self._saved = _read(path)
        self._has_news, self._errors = threading.Event(), Repeats()
        self._worker = Worker("edge-pulse probation", self._save_news)
        self._worker.start()

    def keep(self, record: Record) -> None:
        self.record = record
        self._has_news.set()

    def close(self) -> None:
        self._worker.stop(self._has_news.set)
        self._save()

    def _save_news(self) -> None:
        self._has_news.wait()
        self._has_news.clear()
        self._save()

    def _save(self) -> None:
        if (record := self.record) == self._saved:
            return
        unfinished = self._path.with_name(f"{self._path.name}.new")
        try:
            unfinished.write_bytes(msgspec.json.encode(record) + b"\n")
            sync_path(unfinished)
            unfinished.replace(self._path)
            sync_path(self._path.parent)
        except OSError as error:
            problem = (
                f"cannot write {self._path}: {error.strerror}; free some room or mend the disk"
            )
            if message := self._errors.wording(time.monotonic(), problem):
                emit("store_error", message, logging.ERROR)
        else:
            self._saved = record


def _read(path: Path) -> Record:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Record)
    except FileNotFoundError:
        return Record()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        message = f"cannot read {path} ({error}); the release goes on probation again"
        emit("store_damaged", message, logging.WARNING, file=str(path))
        return Record()
