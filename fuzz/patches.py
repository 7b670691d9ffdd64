"""The binary formats: patches, and the segments of experience that a learner takes from robots."""

from pathlib import Path

import ml_dtypes
import numpy as np

from edge_pulse import codec
from edge_pulse.bundle.experience import Segment, decode_segment, encode_segment
from edge_pulse.codec import EMPTY, TensorSet
from edge_pulse.protocol.runs import decode_run, encode_run
from fuzz.samples import MAX_BYTES, Target


def patch(_: Path) -> Target:
    """The first byte of an input picks one of several bases."""
    pairs = [(TensorSet(old), TensorSet(new)) for old, new in _changes()]
    bases = [old for old, _ in pairs]

    def run(data: bytes) -> None:
        if data:
            codec.decode(bases[data[0] % len(bases)], data[1:], max_bytes=MAX_BYTES)

    formats = codec.OLDEST_FORMAT, codec.NEWEST_FORMAT
    seeds = (
        bytes([n]) + codec.encode(*pair, newest_format=newest)
        for n, pair in enumerate(pairs)
        for newest in formats
    )
    return Target(run, list(dict.fromkeys(seeds)))


def _changes():
    """Pairs of tensor sets, chosen to make the encoder use each of its ways to code a block."""
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.int8, np.int64):
        values = 30 * rng.standard_normal((24, 32))
        yield EMPTY, {"w": values.astype(dtype)}
        for share in (0.01, 0.3, 1.0):
            by_row = 2.0 ** rng.integers(-6, 3, (24, 1))
            step = by_row * rng.standard_normal(values.shape) * (rng.random(values.shape) < share)
            yield {"w": values.astype(dtype)}, {"w": (values + step).astype(dtype)}
    large = rng.standard_normal(2**17)
    moved = large + 2e-6 * rng.standard_normal(large.size)
    yield {"w": large.astype(ml_dtypes.bfloat16)}, {"w": moved.astype(ml_dtypes.bfloat16)}
    huge = np.tile(large, 5)  # several blocks
    nudged = huge + 2e-7 * rng.standard_normal(huge.size)
    yield {"w": huge.astype(ml_dtypes.bfloat16)}, {"w": nudged.astype(ml_dtypes.bfloat16)}
    yield EMPTY, {"zeros": np.zeros(4096, np.float32), "ramp": np.arange(4096)}
    text = np.frombuffer(b" ".join(b"%d" % n for n in rng.integers(0, 999, 200)), np.uint8)
    yield EMPTY, {"file": np.tile(text, 3)}
    yield {"file": text}, {"file": np.insert(text, 100, [1, 2, 3])}
    mask, flat = rng.random(300) < 0.5, rng.standard_normal(12, np.float32)
    yield (
        {"flat": flat, "gone": np.complex64(1j), "mask": mask},
        {"a": flat + 1, "b": flat + 1, "e": np.empty((0, 3)), "mask": ~mask, "é": flat[:, None]},
    )
    levels = np.rint(20 * rng.standard_normal((16, 16)))
    for dtype in (np.float32, np.float64):
        old, new = (x.astype(dtype) * dtype(0.0123) for x in (levels, levels + (levels > 9)))
        yield EMPTY, {"w": old}
        yield {"w": old}, {"w": new}


def observations(_: Path) -> Target:
    return Target(decode_run, [encode_run(np.arange(12, dtype=np.float32).reshape(4, 3))])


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
