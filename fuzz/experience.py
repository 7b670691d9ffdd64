"""The segments of experience that a learner takes from robots."""

from pathlib import Path

import numpy as np

from edge_pulse.bundle.experience import Segment, decode_segment, encode_segment
from fuzz.samples import Target


def segment(_: Path) -> Target:
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    seed = Segment(
        digest="ab" * 32,
        observations=rows,
        actions=rows[:, :2],
        log_probs=-rows[:, 0],
        rewards=rows[:, 1],
        terminated=np.arange(4) == 1,
        truncated=np.arange(4) == 3,
        final_observations=rows[:2],
        episode_returns=rows[0, :1],
    )
    return Target(decode_segment, [encode_segment(seed)])
