"""A recurrent policy's state, as it is handed to a successor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_pulse.errors import EdgePulseError

State = dict[str, NDArray[Any]]


def shapes_of(state: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, ...]]:
    """One policy can take another's state if these are equal."""
    return {name: array.shape for name, array in state.items()}


def fitted(state: State, own: State) -> State:
    """A copy of `state` with the order and types of `own`."""
    if shapes_of(state) != shapes_of(own):
        raise EdgePulseError(f"the policy's state is {shapes_of(own)}, not {shapes_of(state)}")
    return {name: np.array(state[name], array.dtype) for name, array in own.items()}
