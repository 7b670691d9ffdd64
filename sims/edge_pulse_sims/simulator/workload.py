"""Synthetic training: Gaussian weights, of which a share takes a small Gaussian step."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Training:
    def __init__(
        self, seed: int, parameters: int, changed_share: float, step: float = 0.003
    ) -> None:
        """`step` is in standard deviations of the weights."""
        self._rng = np.random.default_rng(seed)
        self.changed_share, self._step = changed_share, step
        self._values = 0.1 * self._rng.standard_normal(parameters, dtype=np.float32)

    def update(self) -> dict[str, NDArray[Any]]:
        count = max(round(self.changed_share * self._values.size), 1)
        moved = self._rng.choice(self._values.size, count, replace=False, shuffle=False)
        self._values = self._values.copy()
        self._values[moved] += 0.1 * self._step * self._rng.standard_normal(count, dtype=np.float32)
        return {"weight": self._values}
