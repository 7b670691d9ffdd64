"""The encoder's estimate of how far values moved: overall, by row and by column.

Scales and levels are logarithms, in quarters of an octave. Nothing here affects correctness, since
the decoder is sent the results.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.floats import FloatFormat

MOST_SCALE = 8400
MOST_LEVEL = 48

_REALS: dict[int, Any] = {7: ml_dtypes.bfloat16, 10: np.float16, 23: np.float32, 52: np.float64}
_NATS_PER_LEVEL = math.log(2) / 4
_LEAST_GAIN_NATS = 60  # pays for the extra groups and headers
_SAMPLE = 1024


class Levels(NamedTuple):
    """Row or column i moved 2 ** (pitch * steps[i] / 4) times as far as the block did."""

    pitch: int
    steps: Array


def distances(old: Array, new: Array, mantissa_bits: int) -> Array:
    """Return |new - old|, finite and with outliers capped so that they cannot sway a mean."""
    if mantissa_bits:
        real, wide = _REALS[mantissa_bits], np.float64 if mantissa_bits > 23 else np.float32
        with np.errstate(all="ignore"):
            moved = new.view(real).astype(wide) - old.view(real).astype(wide, copy=False)
    else:
        moved = (new - old).view(f"i{new.itemsize}").astype(np.float32)
    moved = np.fmin(np.abs(moved), 1e30)
    sample = moved[:: moved.size // _SAMPLE | 1]
    sample = np.sort(sample[sample > 0])
    if sample.size:
        np.minimum(moved, 16 * sample[sample.size * 9 // 10], out=moved)
    return np.asarray(moved)


def float_scale(mean_distance: float, form: FloatFormat) -> int:
    """Return s such that a float of exponent e moved about 2 ** (s / 4 - e) values."""
    if not mean_distance > 0:
        return 0
    octaves = math.log2(mean_distance) + form.top_exponent // 2 + form.mantissa_bits
    return min(max(round(4 * octaves), 0), MOST_SCALE)


def fit_levels(moved: Array, expected: Array, dense: bool) -> list[Levels | None]:
    """Fit levels to the rows, then to the columns, of `moved / expected`, where they pay."""
    rows = _fit_axis(moved.sum(axis=1), expected.sum(axis=1), dense)
    if rows:
        factors = np.exp2(rows.pitch * rows.steps / 4).astype(np.float32)[:, None]
        moved, expected = (moved / factors, expected) if dense else (moved, expected * factors)
    return [rows, _fit_axis(moved.sum(axis=0), expected.sum(axis=0), dense)]


def _fit_axis(moved: Array, expected: Array, dense: bool) -> Levels | None:
    """Choose each line's level by the cost of its values plus the cost of the level itself."""
    evidence = float(expected.mean())
    if moved.size < 2 or not evidence >= 1 or moved.size > 1 << 14:
        return None
    pitch = min(max(round(2.5 / math.sqrt(evidence) / _NATS_PER_LEVEL), 1), 8)
    steps = np.arange(-(MOST_LEVEL // pitch), MOST_LEVEL // 2 // pitch + 1)
    logs = (steps * (pitch * _NATS_PER_LEVEL)).astype(np.float32)
    moved, expected = moved[:, None], expected[:, None]
    if dense:  # distances are about exponential
        nats = expected * logs + moved * np.exp(-logs)
    else:  # changes are about Poisson
        nats = expected * np.exp(logs) - moved * logs
    level_nats = np.abs(logs)
    for _ in range(3):
        choice = (nats + level_nats).argmin(axis=1)
        shares = (np.bincount(choice, minlength=steps.size) + 0.05) / choice.size
        level_nats = -np.log(shares).astype(np.float32)
    chosen_nats = nats[np.arange(choice.size), choice].sum() + level_nats[choice].sum()
    if not nats.sum(axis=0).min() - chosen_nats > _LEAST_GAIN_NATS:
        return None
    return Levels(pitch, steps[choice].astype(np.int16))
