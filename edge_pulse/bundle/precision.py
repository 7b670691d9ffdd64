"""Prepares a trainer's tensors for a release: rounds the weights if asked, and refuses NaN."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from edge_pulse.bundle.floats import all_finite, has_nan
from edge_pulse.codec.gpu import Mirror
from edge_pulse.codec.tensors import Given, to_array
from edge_pulse.errors import EdgePulseError

PRECISIONS: dict[str, Any] = {"exact": None, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}

# A small error in one of these shifts every input or output, and they are few, so they stay exact.
_NORMALISER_WORDS = {"normalizer", "normaliser", "normalize", "normalise", "normalization"}
_STATISTIC_WORDS = {"mean", "var", "variance", "std", "count", "rms", "running", "stats"}
_LIMIT_WORDS = {"low", "high", "min", "max"}
_PARAMETER_WORDS = {"weight", "bias", "kernel"}


class Precision:
    def __init__(
        self, name: str, keep_exact: Iterable[str] = (), allow_infinite: Iterable[str] = ()
    ) -> None:
        self._name = str(name).lower()
        if self._name not in PRECISIONS:
            raise EdgePulseError(f"unknown precision {name!r}; use one of {', '.join(PRECISIONS)}")
        self._keep_exact = checked_patterns("keep_exact", keep_exact)
        self._allow_infinite = checked_patterns("allow_infinite", allow_infinite)

    def prepare(self, weights: Mapping[str, object]) -> dict[str, NDArray[Any]]:
        """Return the arrays to publish, which may share memory with `weights`."""
        marked = self.prepare_marked(weights, Mirror(is_enabled=False))
        return {name: np.asarray(array) for name, array in marked.items()}

    def prepare_marked(
        self, weights: Mapping[str, object], mirror: Mirror
    ) -> dict[str, NDArray[Any]]:
        """Like `prepare`, with each array that is already a copy marked as `Given`."""
        for name in weights:
            if not isinstance(name, str):
                raise EdgePulseError(f"the tensor name {name!r} is not text; use strings")
        mirror.keep_only(weights)
        return {name: self._prepared(name, value, mirror) for name, value in weights.items()}

    def _prepared(self, name: str, value: object, mirror: Mirror) -> NDArray[Any]:
        dtype = PRECISIONS[self._name]
        if dtype and (_is_float8(value) or _is_statistic(name) or matches(name, self._keep_exact)):
            dtype = None
        from_gpu = mirror.read(name, value, dtype and dtype.__name__)
        if from_gpu is not None:
            return from_gpu.view(Given)
        array = to_array(name, value)
        if array.dtype.kind in "biu":
            return array
        is_finite = all_finite(array)
        if not is_finite and has_nan(array):
            raise EdgePulseError(
                f"tensor {name!r} holds a NaN, so nothing was published; training has diverged"
            )
        if not is_finite and not matches(name, self._allow_infinite):
            raise EdgePulseError(
                f"tensor {name!r} holds an infinity, so nothing was published; if it is "
                f"deliberate, pass --allow-infinite {name!r}, or "
                f"allow_infinite=[{name!r}] in Python"
            )
        if dtype is None or array.dtype.kind == "c" or array.dtype == dtype:
            return array
        with np.errstate(over="ignore"):
            rounded = array.astype(dtype)
        if not all_finite(rounded) and (np.isinf(rounded) != np.isinf(array)).any():
            raise EdgePulseError(
                f"tensor {name!r} holds a value too large for {self._name}, so nothing was "
                f"published; use another precision, or pass --keep-exact {name!r}, or "
                f"keep_exact=[{name!r}] in Python"
            )
        return rounded.view(Given)


def _is_float8(value: object) -> bool:
    """Of NumPy or torch. Rounding would only widen it."""
    return "float8" in str(getattr(value, "dtype", ""))


def _is_statistic(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
    if _NORMALISER_WORDS.intersection(words):
        return True
    if _PARAMETER_WORDS.intersection(words[-1:]):  # such as actor_mean.0.weight
        return False
    return bool((_STATISTIC_WORDS | _LIMIT_WORDS).intersection(words))


def checked_patterns(option: str, patterns: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(patterns, Iterable):
        raise EdgePulseError(f"{option} takes tensor names or patterns, such as ['mask', 'limit*']")
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
