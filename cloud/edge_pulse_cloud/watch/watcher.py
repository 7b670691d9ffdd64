"""Decides which of a folder's checkpoints to publish, and when."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from edge_pulse import Publisher, Receipt
from edge_pulse.catalogue.channel import Channel
from edge_pulse.errors import EdgePulseError, StoreError
from edge_pulse.events import emit
from edge_pulse.keys.trainers import is_trainer_folder
from edge_pulse_cloud.checkpoints import (
    Checkpoint,
    IncompleteError,
    NotACheckpointError,
    ReadOptions,
    read_checkpoint,
)
from edge_pulse_cloud.checkpoints.isaac_lab import places_of_settings
from edge_pulse_cloud.checkpoints.options import NO_NORMALIZER
from edge_pulse_cloud.checkpoints.sb3_files import find_normaliser
from edge_pulse_cloud.rounding.observations import TooFewUploadsError
from edge_pulse_cloud.watch import bookmarks, names
from edge_pulse_cloud.watch.bookmarks import Bookmark
from edge_pulse_cloud.watch.folder import JobFolder, Stamp, hash_of, stamp_of
from edge_pulse_cloud.watch.names import Order, Position

if TYPE_CHECKING:
    from edge_pulse_cloud.rounding.channel_budget import ChannelBudget

RETRY_S = 5.0
MISSING_FILES_S = 60.0  # how long a folder that lacks some of the last one's files may take
_MOST_FAILURES_AT_START = 3  # or a missing option would be reported for every old checkpoint

_MOST_EARLY_MS = 2000  # some scripts save the normaliser first


@dataclass
class _Entry:
    """One state of one checkpoint. A write to it makes a new one."""

    stamp: Stamp
    seen_s: float
    due_s: float
    said: str = ""


class Watcher:
    """Call `poll` with the time, again and again."""

    def __init__(
        self,
        folder: JobFolder,
        options: ReadOptions,
        publisher: Publisher,
        channel: Channel,
        *,
        settle_s: float,
        start_over: bool = False,
        budget: "ChannelBudget | None" = None,
    ) -> None:
        self._budget = budget
        self._folder, self._options, self._publisher = folder, options, publisher
        self._channel, self._settle_s, self._start_over = channel, settle_s, start_over
        self._last: Bookmark | None = None
        self._identity = ""
        self._has_published = False
        self._ignored_series: set[str] = set()
        self._entries: dict[str, _Entry] = {}
        self._backlog: set[str] | None = None  # what the folder held when it was first seen
        self._passed: set[str] = set()  # behind by name, so not looked at again
        self._failures_at_start: list[str] = []

    @property
    def _position(self) -> Position | None:
        return self._last.position if self._last else None

    def poll(self, now_s: float, stopping: Callable[[], bool] = lambda: False) -> None:
        self._follow_folder()
        paths = self._folder.entries()
        if self._backlog is None and self._folder.path.exists():
            self._backlog = set(paths)
            self._report_start(paths)
        self._backlog = self._backlog and self._backlog & paths.keys()
        self._passed &= paths.keys()
        self._entries = {name: entry for name, entry in self._entries.items() if name in paths}
        for name in self._in_order(paths):
            if stopping():
                return
            if name in self._passed:
                continue
            if self._position and self._position.by_name(name) is Order.OLDER:
                self._pass(name, self._position)
                continue
            path, entry = paths[name], self._entries.get(name)
            stamp = self._stamp_of(path)
            if not stamp.states:
                continue  # deleted just now, or a folder that is still empty
            if entry is None or entry.stamp != stamp:
                said = entry.said if entry else ""
                self._entries[name] = _Entry(stamp, now_s, now_s + self._settle_s, said)
            elif now_s >= entry.due_s:
                self._attempt(name, path, entry, now_s)

    def _follow_folder(self) -> None:
        """A link such as runs/latest may come to mean another job."""
        if (identity := self._folder.identity) != self._identity:
            self._last = None if self._start_over else bookmarks.load(self._channel, identity)
            self._identity, self._backlog, self._entries = identity, None, {}
            self._passed, self._failures_at_start, self._has_published = set(), [], False

    def _in_order(self, paths: dict[str, Path]) -> list[str]:
        """The main series first. In it, what was there at the start goes from the newest down."""
        found = [n for n in paths.keys() - self._passed if self._folder.may_be_checkpoint(paths[n])]
        counts = Counter(map(names.series_of, found))
        followed = self._position and names.series_of(self._position.name)

        def rank(name: str) -> tuple[object, ...]:
            series, order = names.series_of(name), names.order_of(name) or names.numbers_in(name)
            is_old = name in (self._backlog or ()) and not self._has_published
            place = tuple(-number for number in order) if is_old else order
            is_best = "best" in name.lower()  # which may be far from the newest
            return series != followed, not order, -counts[series], is_best, series, is_old, place

        return sorted(found, key=rank)

    def _stamp_of(self, path: Path) -> Stamp:
        try:
            return stamp_of(path, companions_of(path, self._options))
        except OSError:  # as on a network disk; the next poll looks again
            return Stamp(frozenset(), 0)

    def _attempt(self, name: str, path: Path, entry: _Entry, now_s: float) -> None:
        entry.due_s = math.inf
        is_named_like_one = path.is_dir() or path.suffix.lower() in names.MODEL_SUFFIXES
        try:
            checkpoint = self._read(path, is_patient=now_s - entry.seen_s < MISSING_FILES_S)
            file_hash = hash_of(path)
            if self._stamp_of(path) == entry.stamp:
                self._publish_if_newer(name, entry, checkpoint, file_hash)
        except (IncompleteError, StoreError, OSError, MemoryError) as error:
            entry.due_s = now_s + RETRY_S
            if isinstance(error, IncompleteError) and not is_named_like_one:
                return  # an empty log, for all we know
            level = logging.INFO if isinstance(error, IncompleteError) else logging.WARNING
            reason = str(error) or "there is no memory for it"
            self._say(name, entry, "checkpoint_waiting", f"waiting for {name}: {reason}", level)
        except EdgePulseError as error:
            # An export beside the checkpoints is worth a word only if nothing else is found.
            is_followed = not self._position or self._position.by_name(name) is not Order.UNKNOWN
            if (is_named_like_one and is_followed) or not isinstance(error, NotACheckpointError):
                self._report_failure(name, path, entry, str(error))

    def _read(self, path: Path, is_patient: bool) -> Checkpoint:
        checkpoint = read_checkpoint(path, self._options)
        if not self._options.files:
            if path.suffix.lower() == ".zip" and any("obs_mean" in n for n in checkpoint.weights):
                published_ms = self._position.written_ms if self._position else 0
                require_fresh_normaliser(path, self._options, published_ms)
            return checkpoint
        files = dict(checkpoint.files)
        if not path.is_dir():
            files[names.without_number(path.name)] = files.pop(path.name)
        elif is_patient and (unfinished := next(filter(names.is_temporary, files), None)):
            raise IncompleteError(f"it still holds {unfinished}")
        elif is_patient and (missing := self._missing_from(files)):
            raise IncompleteError(f"it lacks {missing}, which the last checkpoint had")
        return replace(checkpoint, files=files)

    def _missing_from(self, files: dict[str, bytes]) -> str | None:
        present = set(map(names.series_of, files))
        parts = self._last.parts if self._last else ()
        return min((n for n in parts if names.series_of(n) not in present), default=None)

    def _publish_if_newer(
        self, name: str, entry: _Entry, checkpoint: Checkpoint, file_hash: str
    ) -> None:
        step, written_ms = checkpoint.metadata.get("step"), entry.stamp.written_ms
        step = step if isinstance(step, int) else None
        parts = bookmarks.parts_of(checkpoint.weights, checkpoint.files)
        content_hash = bookmarks.fingerprint_of(checkpoint.weights, checkpoint.files)
        fingerprints = frozenset({content_hash, f"file {file_hash}"})
        position = Position(1, self._identity, name, written_ms, step)
        if self._last is not None:
            last = self._last.position
            is_changed = not self._last.is_of(fingerprints, position)
            if not is_changed and fingerprints != self._last.fingerprints:
                self._remember(msgspec.structs.replace(self._last, fingerprints=fingerprints))
            order = last.judge(name, step, parts <= self._last.parts, is_changed)
            if order is not Order.NEWER:
                self._report_skip(name, entry, last, order)
                return
            position = last.moved_to(name, written_ms, step)
        metadata = {**checkpoint.metadata, **position.to_metadata()}
        checkpoint = checkpoint.with_source(file=name, run=self._folder.run)
        receipt, error, advice = self._publish(name, replace(checkpoint, metadata=metadata))
        self._remember(Bookmark(1, position, receipt.version, parts, fingerprints))
        self._start_over, entry.said = False, ""
        if not self._has_published:
            self._has_published = True
            for note in checkpoint.notes:
                emit("checkpoint_note", note)
        done = f"published {name} as version"
        if is_trainer_folder(self._channel.catalogue.database.folder):
            done = f"stored {name} as submission"
        emit(
            "checkpoint_published",
            f"{done} {receipt.version}: {receipt.patch_bytes:,} bytes"
            + ("" if error is None else f", action error {error:g}"),
            checkpoint=name,
            version=receipt.version,
            bytes=receipt.patch_bytes,
            action_error=error,
        )
        for line in advice:
            emit("budget_costs", line)

    def _publish(
        self, name: str, checkpoint: Checkpoint
    ) -> tuple[Receipt, float | None, list[str]]:
        if self._budget:
            try:
                # Waiting for another process would keep Ctrl-C waiting too, and it is tried again.
                return self._budget.publish(self._publisher, checkpoint, wait_s=0)
            except TooFewUploadsError as error:
                # Robots have nothing to upload until they run a policy.
                emit("budget_exact", f"publishing {name} exactly: {error}", logging.WARNING)
        return checkpoint.publish_to(self._publisher), None, []

    def _remember(self, bookmark: Bookmark) -> None:
        self._last = bookmark
        bookmarks.save(self._channel, bookmark)

    def _report_start(self, paths: dict[str, Path]) -> None:
        if self._last is None:
            return
        last, newest = self._last.position, self._channel.newest()
        orders = {last.by_name(name) for name in paths}
        if Order.OLDER in orders and not orders & {Order.NEWER, Order.SAME}:
            emit("checkpoint_skipped", _behind("every checkpoint here", last), logging.WARNING)
        else:
            message = f"going on from {last.other or last.name}, which is published"
            if newest and newest.origin > self._last.version:
                message += (
                    f"; version {newest.origin} came after it, and stays until there is a new "
                    "checkpoint, or you pass --start-over"
                )
            emit("watch_resumed", message)

    def _pass(self, name: str, last: Position) -> None:
        self._passed.add(name)
        entry = self._entries.pop(name, None)
        if name not in (self._backlog or ()) and not (entry and entry.due_s == math.inf):
            message = f"skipped {name}: {last.name} has overtaken it" if entry else None
            emit("checkpoint_skipped", message or _behind(name, last), logging.WARNING)

    def _report_skip(self, name: str, entry: _Entry, last: Position, order: Order) -> None:
        is_known_old = name in (self._backlog or ()) and name != (last.other or last.name)
        if order is Order.OLDER and last.by_name(name) is not Order.UNKNOWN and not is_known_old:
            self._say(name, entry, "checkpoint_skipped", _behind(name, last), logging.WARNING)
        elif order is Order.UNKNOWN and names.series_of(name) not in self._ignored_series:
            self._ignored_series.add(names.series_of(name))
            message = (
                f"ignoring {names.series_of(name)}: nothing shows it to be a newer checkpoint of "
                f"{names.series_of(last.name)}; choose between them with --pattern and --start-over"
            )
            self._say(name, entry, "checkpoint_skipped", message, logging.WARNING)

    def _report_failure(self, name: str, path: Path, entry: _Entry, reason: str) -> None:
        if self._backlog and name in self._backlog and self._position is None:
            cause = reason.replace(str(path), "").replace(path.name, "")
            is_known = cause in self._failures_at_start
            self._failures_at_start.append(cause)
            if len(self._failures_at_start) == _MOST_FAILURES_AT_START:
                self._passed |= {other for other in self._backlog if names.precedes(other, name)}
            if is_known:
                return
        self._say(name, entry, "checkpoint_failed", f"skipped {name}: {reason}", logging.ERROR)

    def _say(self, name: str, entry: _Entry, event: str, message: str, level: int) -> None:
        if message != entry.said:
            entry.said = message
            emit(event, message, level, checkpoint=name)


def _behind(what: str, last: Position) -> str:
    return (
        f"skipped {what}: it is older than {last.other or last.name}, which is published; "
        "if a new job has begun in this folder, restart watch with --start-over"
    )


def companions_of(path: Path, options: ReadOptions) -> list[Path]:
    """The files saved along with `path`. A replay buffer may come before the normaliser."""
    if options.files:
        return []
    if path.suffix.lower() != ".zip":
        return places_of_settings(path)
    companions = [other for other in path.parent.glob("*.pkl") if _is_of_same_step(path, other)]
    with suppress(EdgePulseError):  # reading the zip reports it
        if normaliser := _normaliser_of(path, options):
            companions.append(normaliser)
    return companions


def require_fresh_normaliser(path: Path, options: ReadOptions, published_ms: int) -> None:
    """Raise unless the zip has its own VecNormalize file, which is written after it."""
    normaliser = _normaliser_of(path, options)
    if normaliser is None or _is_of_same_step(path, normaliser):
        return
    if not normaliser.parent.resolve().is_relative_to(path.parent.resolve()):
        return  # no part of this job, so it is meant to stay as it is
    zip_ms, normaliser_ms = (file.stat().st_mtime_ns // 10**6 for file in (path, normaliser))
    early_ms = zip_ms - normaliser_ms
    is_the_last_ones = published_ms < zip_ms and abs(normaliser_ms - published_ms) < early_ms
    if early_ms > _MOST_EARLY_MS or is_the_last_ones:
        raise IncompleteError(
            f"{normaliser} is older than it; save the normaliser with each checkpoint or, if its "
            "statistics are frozen, pass a copy outside this folder as --normalizer"
        )


def _normaliser_of(path: Path, options: ReadOptions) -> Path | None:
    if options.normalizer == NO_NORMALIZER:
        return None
    return Path(options.normalizer).expanduser() if options.normalizer else find_normaliser(path)


def _is_of_same_step(path: Path, other: Path) -> bool:
    """As CheckpointCallback names them: PREFIX_N_steps.zip and PREFIX_KIND_N_steps.pkl."""
    ending = path.stem.split("_")[-2:]
    return ending[-1] == "steps" and other.stem.split("_")[-2:] == ending
