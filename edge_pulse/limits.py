"""Checks the numbers that users pass as limits."""

from numbers import Real

from edge_pulse.errors import EdgePulseError


def require_positive(**limits: object) -> None:
    for name, value in limits.items():
        if not isinstance(value, Real) or not float(value) > 0:
            raise EdgePulseError(f"{name} is {value!r}; it must be a number above 0")
