"""How far watch has come. Each release's metadata holds it, so it survives any restart."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, Literal

import msgspec

from edge_pulse_cloud.watch.names import order_of, series_of

METADATA_KEY = "watch"


class Order(Enum):
    NEWER = auto()
    SAME = auto()
    OLDER = auto()
    UNKNOWN = auto()  # of another series, so its name does not say


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    format: Literal[1]
    folder: str  # a hash of its path, since another folder holds another job
    name: str  # the last published of the series that is followed
    written_ms: int
    step: int | None = None  # as the last published checkpoint states it
    other: str | None = None  # that checkpoint's name, if it is of another series

    def by_name(self, name: str) -> Order:
        if series_of(name) != series_of(self.name):
            return Order.UNKNOWN
        return _compared(order_of(name), order_of(self.name))

    def judge(self, name: str, written_ms: int, step: int | None, is_same_model: bool) -> Order:
        """Place a checkpoint that has been read, against the last one published."""
        by_name = self.by_name(name)
        by_step = None if step is None or self.step is None else _compared(step, self.step)
        if by_name is Order.NEWER:
            return (self.other and by_step) or by_name
        if by_name is Order.OLDER or by_step is Order.OLDER:
            return Order.OLDER
        by_time = _compared(written_ms, self.written_ms)
        if by_name is Order.SAME or name == self.other:  # overwritten in place
            return by_step if by_step is Order.NEWER else by_time
        if self._gives_way_to(name) and is_same_model:
            return by_step or by_time
        return by_step if by_step and is_same_model else Order.UNKNOWN

    def moved_to(self, name: str, written_ms: int, step: int | None) -> "Position":
        if self.by_name(name) is Order.UNKNOWN and not self._gives_way_to(name):
            return Position(1, self.folder, self.name, written_ms, step, other=name)
        return Position(1, self.folder, name, written_ms, step)

    def to_metadata(self) -> dict[str, Any]:
        return {METADATA_KEY: msgspec.to_builtins(self)}

    def _gives_way_to(self, name: str) -> bool:
        """Numbered checkpoints take over from one such as best.pt, which happened to come first."""
        return bool(order_of(name)) and not order_of(self.name)


def position_in(metadata: Mapping[str, Any]) -> Position | None:
    try:
        return msgspec.convert(metadata.get(METADATA_KEY), Position)
    except msgspec.ValidationError:
        return None  # something else published that release


def _compared(new: Any, old: Any) -> Order:
    return Order.SAME if new == old else Order.NEWER if new > old else Order.OLDER
