"""Chooses which of a checkpoint's tensors to ship, and says so."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import Contents
from edge_pulse_cloud.checkpoints.options import ReadOptions
from edge_pulse_cloud.checkpoints.roles import training_roles

_MAX_GROUPS_SHOWN = 8


def select(contents: Contents, options: ReadOptions) -> tuple[list[str], list[str]]:
    """The names to ship, and a note for each reason to leave others out."""
    tensors, actor = contents.tensors, contents.actor
    names = list(dict.fromkeys([*(actor.weights if actor else ()), *tensors]))
    for option, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            if not any(_match_length(name, [pattern]) for name in names):
                raise EdgePulseError(
                    f"{option} {pattern!r} matches no tensor; there are {_listed(names, names)}"
                )
    roles = training_roles(tensors)
    taken: list[str] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    for name in names:
        reason = roles.get(name)
        if actor:
            reason = None if name in actor.weights else reason or "not needed to act"
        included = _match_length(name, options.include)
        excluded = _match_length(name, options.exclude)
        if included or excluded:
            reason = None if included > excluded else "--exclude"
        (left_out[reason] if reason else taken).append(name)
    return taken, [
        f"left out {_counted(group)} ({reason}): {_listed(group, names)}"
        for reason, group in left_out.items()
    ]


def taken_note(weights: dict[str, Array], contents: Contents) -> str:
    values = sum(array.size for array in weights.values())
    listed = _listed(weights, contents.tensors)
    return f"took {_counted(weights)} with {values:,} values: {listed}"


def _match_length(name: str, patterns: Sequence[str]) -> int:
    """Ranks the longest pattern, less its stars, that matches the name or a module of it."""
    lengths = (
        1 + len(pattern.replace("*", ""))
        for pattern in patterns
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./,]*")
    )
    return max(lengths, default=0)


def _counted(names: Collection[str]) -> str:
    return "1 tensor" if len(names) == 1 else f"{len(names)} tensors"


def _modules_of(name: str) -> list[str]:
    return [name[: separator.end()] for separator in re.finditer("[./,]", name)]


def _listed(names: Collection[str], among: Iterable[str]) -> str:
    """Shorten the names to patterns that match none of the others."""
    mixed = {module for other in set(among) - set(names) for module in _modules_of(other)}
    groups = defaultdict(list)
    for name in names:
        groups[next((f"{m}*" for m in _modules_of(name) if m not in mixed), name)].append(name)
    shown = [group[0] if len(group) == 1 else pattern for pattern, group in groups.items()]
    hidden = len(shown) - _MAX_GROUPS_SHOWN
    return ", ".join(shown[:_MAX_GROUPS_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
