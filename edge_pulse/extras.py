"""Turns a missing optional dependency into the line that installs it."""

from importlib.util import find_spec

from edge_pulse.errors import EdgePulseError


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless every top-level module in `modules`, which `extra` provides, is installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise EdgePulseError(
            f"this needs {', '.join(missing)}; in a clone of edge-pulse, "
            f'run: pip install ".[{extra}]"'
        )
