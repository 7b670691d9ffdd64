"""Checks the numbers that users pass as limits."""

from math import inf
from numbers import Real

from edge_pulse.errors import EdgePulseError


def require_positive(**limits: object) -> None:
    for name, value in limits.items():
        if not isinstance(value, Real) or not 0 < float(value) < inf:
            raise EdgePulseError(f"{name} is {value!r}; it must be a finite number above 0")
