"""What a checkpoint's name says: its series, its place in it, and so how far watch has come."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec

from edge_pulse.bundle.release import POSITION

MODEL_SUFFIXES = {
    *(".bin", ".ckpt", ".engine", ".jit", ".msgpack", ".npz", ".onnx", ".pt", ".pt2", ".pth"),
    *(".h5", ".keras", ".safetensors", ".tflite", ".zip"),
}
_LOG_SUFFIXES = {
    *(".csv", ".diff", ".err", ".gif", ".html", ".jpg", ".json", ".jsonl", ".log", ".md", ".mp4"),
    *(".out", ".png", ".py", ".sh", ".toml", ".txt", ".wandb", ".yaml", ".yml"),
}
_PARTIAL = re.compile(r"^\.?tmp|[-_.]tmp([-_.]|$)|\.(temp|part|partial|incomplete)$", re.I)
_NO_POLICY = re.compile(
    r"tfevents|vec_?norm|-\d+-of-\d+\.|(?<![a-z])"
    r"(optim|optimi[sz]er|scheduler|scaler|rng|replay|buffer|evaluations|training_args)(?![a-z])",
    re.I,
)
_CRITIC = re.compile(r"(?<![a-z])(?<!actor.)(critic|q_?net|value)(?![a-z])", re.I)
_NOT_FINITE = r"(?<![a-z])(?:inf|nan)(?![a-z])"
_DIGITS = r"(?!(?<=\.h)5$)[0-9]+"  # but not the 5 of .h5
_NUMBER = re.compile(rf"-*(?:{_DIGITS}(?:\.[0-9]+)?(?:e[-+][0-9]+)?|{_NOT_FINITE})")
_SCORE = re.compile(
    r"(?:=|(?:rew|reward|return|score|loss|acc)[-_]?)-?[0-9]+(?:\.[0-9]|e-)[0-9]*(?:e[-+][0-9]+)?"
)
# rl_games prints a number or an array there: 1.98e-15, -inf, [512.3] or _512.3_.
_REWARD = re.compile(r"((?:ep|frame)_?[0-9]+)_?rew(?:[-+_.e 0-9\[\]]|inf|nan)+(?=\.\w+$)")
_STEP = re.compile(r"([0-9]+)_steps|(?:step|iter|iteration)s?[-_=]?([0-9]+)", re.I)


def series_of(name: str) -> str:
    """The name with `#` for each number, which the checkpoints of one job share."""
    return _NUMBER.sub("#", _REWARD.sub(r"\1", name))


def order_of(name: str) -> tuple[int, ...]:
    """The name's numbers, as they come, less any score. A step goes first."""
    order = []
    for part in _SCORE.sub("", _REWARD.sub(r"\1", name)).split("/"):
        if step := _STEP.search(part):
            order.append(int(step[1] or step[2]))
        order += numbers_in(part)
    return tuple(order)


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(_DIGITS, name)))


def precedes(name: str, other: str) -> bool:
    return series_of(name) == series_of(other) and order_of(name) < order_of(other)


def is_temporary(name: str) -> bool:
    return any(_PARTIAL.search(part) for part in name.split("/"))


def is_something_else(name: str) -> bool:
    """Logs, and the parts of a job's state that hold no policy."""
    path = PurePosixPath(name.lower())
    if path.name.endswith(".index.json"):  # stands for its shards
        return False
    return path.suffix in _LOG_SUFFIXES or any(p.search(path.name) for p in (_NO_POLICY, _CRITIC))


def without_number(file_name: str) -> str:
    """policy_100.onnx becomes policy.onnx, so that a robot finds each release in one place."""
    path = PurePosixPath(_REWARD.sub(r"\1", file_name))
    suffix = ".weights.h5" if path.name.endswith(".weights.h5") else path.suffix
    stem = re.sub(r"(^|[-_.=])[0-9]+(_steps)?$", "", path.name.removesuffix(suffix))
    return (stem or "model") + suffix


class Order(Enum):
    NEWER = auto()
    SAME = auto()
    OLDER = auto()
    UNKNOWN = auto()  # of another series, so its name does not say


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each release's metadata holds it, and so does the folder's bookmark."""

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

    def judge(self, name: str, step: int | None, is_same_model: bool, is_changed: bool) -> Order:
        """Place a checkpoint that has been read, against the last one published.

        Its time plays no part: copies, restores and other machines' clocks all change that.
        """
        by_name = self.by_name(name)
        by_step = None if step is None or self.step is None else _compared(step, self.step)
        if by_name is Order.NEWER:
            return (self.other and by_step) or by_name
        if by_name is Order.OLDER or by_step is Order.OLDER:
            return Order.OLDER
        by_content = Order.NEWER if is_changed else Order.SAME
        if name in (self.name, self.other):  # overwritten in place
            return by_step if by_step is Order.NEWER else by_content
        if by_name is Order.SAME:  # the names differ in a score alone
            return by_step or _compared(numbers_in(name), numbers_in(self.name))
        if self._gives_way_to(name) and is_same_model:
            return by_step or by_content
        return by_step if by_step and is_same_model else Order.UNKNOWN

    def moved_to(self, name: str, written_ms: int, step: int | None) -> "Position":
        if self.by_name(name) is Order.UNKNOWN and not self._gives_way_to(name):
            return Position(1, self.folder, self.name, written_ms, step, other=name)
        return Position(1, self.folder, name, written_ms, step)

    def to_metadata(self) -> dict[str, Any]:
        return {POSITION: msgspec.to_builtins(self)}

    def _gives_way_to(self, name: str) -> bool:
        """Numbered checkpoints take over from one such as best.pt, which happened to come first."""
        return bool(numbers_in(name)) and not numbers_in(self.name)


def position_in(metadata: Mapping[str, Any]) -> Position | None:
    try:
        return msgspec.convert(metadata.get(POSITION), Position)
    except msgspec.ValidationError:
        return None  # something else published that release


def _compared(new: Any, old: Any) -> Order:
    return Order.SAME if new == old else Order.NEWER if new > old else Order.OLDER
