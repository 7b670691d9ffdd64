"""Sends RLlib's weights from the driver to remote EnvRunners as patches.

RLlib has no hook for its weight sync. Every one that it pushes ends in one method of the
`EnvRunnerGroup`, which is wrapped on that object alone. So RLlib still decides what is sent, to
whom and when, and the runner's own `set_state` gets the state that it would have got.
"""

import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import ray

from edge_pulse.codec import EMPTY, TensorSet, decode, encode
from edge_pulse.codec.dtypes import BY_DTYPE, Array
from edge_pulse.codec.threads import usable_threads
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import emit

_WEIGHTS = "rl_module"
_BASE = "_edge_pulse_base"


class _Offer(NamedTuple):
    """Ray moves an object only when it is asked for, so a runner fetches one of the two."""

    whole: Any  # RLlib's own state or a reference to it, whose weights may be a reference too
    patch: Any  # a reference to the patch and the rest of the state, or None
    base_digest: bytes


class PatchSender:
    def __init__(self, group: Any) -> None:
        self._group, self._send = group, group.foreach_env_runner_async_fetch_ready
        self._base, self._has_warned = EMPTY, False

    @classmethod
    def install(cls, group: Any) -> None:
        if not isinstance(group.foreach_env_runner_async_fetch_ready, cls):
            group.foreach_env_runner_async_fetch_ready = cls(group)

    def __call__(self, func: Any, kwargs: Any = None, *args: Any, **options: Any) -> Any:
        is_sync = func == "set_state" and isinstance(kwargs, dict) and kwargs.keys() == {"state"}
        if is_sync and self._group.num_remote_workers() and (offer := self._offer(kwargs["state"])):
            func, kwargs = _receive, {"offer": offer}
        return self._send(func, kwargs, *args, **options)

    def _offer(self, whole: Any) -> _Offer | None:
        """None leaves the sync to RLlib."""
        if _WEIGHTS not in (state := _fetched(whole)):
            return None
        base, (arrays, rest) = self._base, _split(state)
        try:
            self._base = new = TensorSet.copy_of(arrays, like=base)
            patch = encode(base, new, threads=usable_threads()) if base else None
        except EdgePulseError as error:
            if not self._has_warned:
                self._has_warned = True
                emit("sync_unpatched", f"EnvRunners get whole weights: {error}", logging.WARNING)
            return None
        return _Offer(whole, ray.put((patch, rest)) if patch else None, base.digest)


def _receive(runner: Any, offer: _Offer) -> None:
    """On a runner. One that lacks the base, as after a restart, takes the whole weights at once."""
    base, state, received_bytes = getattr(runner, _BASE, EMPTY), None, 0
    if offer.patch is not None and base.digest == offer.base_digest:
        patch, rest = ray.get(offer.patch)
        received_bytes = len(patch)
        try:
            base = decode(base, patch, max_bytes=sys.maxsize)
            state = _joined(base, rest)
        except EdgePulseError as error:  # such as a newer patch format than this runner reads
            emit("sync_unpatched", f"this EnvRunner takes whole weights: {error}", logging.WARNING)
    is_whole = state is None
    if state is None:
        state = _fetched(offer.whole)
        base = TensorSet.copy_of(_split(state)[0])
        received_bytes += base.nbytes
    runner.set_state(state)
    setattr(runner, _BASE, base)
    counts = {"received_bytes": received_bytes, "dense_bytes": base.nbytes}
    counts |= {"patches": int(not is_whole), "whole_syncs": int(is_whole)}
    runner.metrics.log_dict(counts, key="edge_pulse", reduce="lifetime_sum")


def _fetched(whole: Any) -> dict[str, Any]:
    state: dict[str, Any] = ray.get(whole) if isinstance(whole, ray.ObjectRef) else whole
    if isinstance(state.get(_WEIGHTS), ray.ObjectRef):
        return {**state, _WEIGHTS: ray.get(state[_WEIGHTS])}
    return state


class _Hole:
    """Where an array was."""


def _split(state: dict[str, Any]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The weights' arrays, and the state without them. Anything else travels as it is."""
    arrays: dict[str, Array] = {}

    def take(name: str, leaf: Any) -> Any:
        if type(leaf) is not np.ndarray or leaf.dtype not in BY_DTYPE:
            return leaf
        arrays[name] = leaf
        return _Hole

    return arrays, {**state, _WEIGHTS: _mapped(take, state[_WEIGHTS])}


def _joined(arrays: TensorSet, rest: dict[str, Any]) -> dict[str, Any]:
    weights = _mapped(lambda name, leaf: arrays[name] if leaf is _Hole else leaf, rest[_WEIGHTS])
    return {**rest, _WEIGHTS: weights}


def _mapped(change: Callable[[str, Any], Any], node: Any, name: str = "") -> Any:
    if not isinstance(node, dict):
        return change(name, node)
    changed = node.copy()
    for key, child in node.items():
        changed[key] = _mapped(change, child, f"{name}[{key!r}]")
    return changed
