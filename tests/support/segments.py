"""Segments of experience for tests."""

import numpy as np

from edge_pulse.bundle.experience import Segment


def segment(digest="ab" * 32, steps=8, sizes=(1, 1), log_prob=0.0, **changes):
    """One unfinished stretch, unless `changes` say otherwise."""
    rng = np.random.default_rng(steps)
    fields = {
        "observations": rng.normal(size=(steps, sizes[0])),
        "actions": 0.3 * rng.normal(size=(steps, sizes[1])),
        "log_probs": np.full(steps, log_prob),
        "rewards": rng.normal(size=steps),
        "terminated": np.zeros(steps),
        "truncated": np.arange(steps) == steps - 1,
        "final_observations": rng.normal(size=(1, sizes[0])),
        "episode_returns": [],
    } | changes
    return Segment(
        digest,
        **{
            name: np.array(value, bool if name in ("terminated", "truncated") else np.float32)
            for name, value in fields.items()
        },
    )
