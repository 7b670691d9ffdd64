"""The output folder. A stage leaves files in it, and is skipped once they are there.

Each file appears whole or not at all, so a stopped run can go on.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec
import numpy as np

from edge_pulse.errors import EdgePulseError
from edge_pulse.names import escaped
from edge_pulse_cloud.estimate.baselines import Weights

_FORMAT = 1
_Plan = TypeVar("_Plan")
_Content = TypeVar("_Content")


class OutputFolder(Generic[_Plan]):
    """`plan` is a dataclass of the settings that its files share."""

    def __init__(self, plan: _Plan, path: Path) -> None:
        self._plan, self._path = plan, path
        plan_file = path / "plan.json"
        if not plan_file.exists():
            save(plan_file, plan)
        if load(plan_file, type(plan)) != plan:
            raise EdgePulseError(
                f"{path} holds a run with other settings (see plan.json); choose another --out"
            )

    def forget(self, stages: Collection[str]) -> None:
        for stage in stages:
            for path in (self._path / stage).glob("*.json"):
                path.unlink()

    def recorded(self, name: str, suffix: str, record: Callable[[Path], None]) -> Path:
        path = self._path / "traces" / f"{escaped(name)}{suffix}"
        if not path.exists():
            print(f"recording {name}", file=sys.stderr)
            record(path)
        return path

    def measured(
        self, stage: str, name: str, kind: type[_Content], measure: Callable[[], _Content]
    ) -> _Content:
        path = self._path / stage / f"{escaped(name)}.json"
        if not path.exists():
            print(f"measuring {stage} of {name}", file=sys.stderr)
            save(path, measure())
        return load(path, kind)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _Saved(msgspec.Struct, Generic[_Content]):
    format: int
    content: _Content


def save(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.encode(_Saved(_FORMAT, content)))


def load(path: Path, kind: type[_Content]) -> _Content:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=_Saved[msgspec.Raw])
        if saved.format != _FORMAT:
            raise msgspec.DecodeError(f"it has format {saved.format}")
        return msgspec.json.decode(saved.content, type=kind)
    except msgspec.DecodeError as error:
        raise EdgePulseError(f"cannot read {path} ({error}); delete it, and run again") from error


def save_releases(path: Path, releases: Sequence[Weights]) -> None:
    stacks: dict[str, Any] = {name: [r[name] for r in releases] for name in releases[0]}
    with replacing(path) as file:
        np.savez(file, **stacks)


def load_releases(path: Path) -> list[Weights]:
    with np.load(path) as file:
        stacks = dict(file)
    return [dict(zip(stacks, parts, strict=True)) for parts in zip(*stacks.values(), strict=True)]
