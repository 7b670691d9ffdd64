"""Takes in the observation that a caller gives a policy, whichever runtime it has."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from edge_pulse.errors import EdgePulseError


def observation_vector(
    observation: ArrayLike, size: int, dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """A copy, in which a value too large for `dtype` is infinite."""
    with np.errstate(all="ignore"):
        x = np.array(observation, dtype=dtype)
    if x.shape != (size,):
        raise EdgePulseError(
            f"the policy takes a vector of {size} values, and this observation has shape {x.shape}"
        )
    return x
