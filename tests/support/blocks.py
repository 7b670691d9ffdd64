"""Seeded pairs of old and new words, of every kind that the coding of moves tells apart."""

import ml_dtypes
import numpy as np

from edge_pulse.codec.dtypes import BY_DTYPE, words_of

DTYPES = [
    *("f4", "f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    *("i1", "u2", "i4"),
]
SMALL = [(1, 1), (3, 5), (70, 1), (1, 300), (16, 40), (33, 61), (130, 64)]
LARGE = [(257, 512), (17_000, 8), (2, 70_001)]


def random_block(seed, shapes=SMALL):
    """Return the old and new words, the columns, and the mantissa's bits."""
    rng = np.random.default_rng(seed)
    dtype = np.dtype(DTYPES[rng.integers(len(DTYPES))])
    shape = shapes[rng.integers(len(shapes))]
    is_integer = dtype.kind in "iu"
    size = 2.0 ** rng.uniform(2, 8 * dtype.itemsize) if is_integer else 10.0 ** rng.uniform(-3, 1)
    old = size * rng.normal(size=shape)
    step = size * 10 ** rng.uniform(-6 if shapes is LARGE else -4, 0) * rng.standard_t(3, shape)
    for lines in (shape[0], 1), shape[1]:
        if rng.random() < 0.5:
            step *= rng.lognormal(0, rng.uniform(0, 2), lines)
        if rng.random() < 0.2:
            step *= rng.random(lines) < 0.6
    if rng.random() < 0.3:
        step *= rng.random(shape) < 10 ** rng.uniform(-3, 0)
    if rng.random() < 0.1:
        old *= rng.random(shape) < 0.5
    with np.errstate(all="ignore"):
        pair = [x.astype(np.int64) if is_integer else x for x in (old, old + step)]
        pair = [words_of(x.astype(dtype)) for x in pair]
    word, mantissa_bits = pair[0].dtype, BY_DTYPE[dtype].mantissa_bits
    if rng.random() < 0.2:
        idle = word.type(rng.integers(mantissa_bits + 1))
        pair = [words >> idle << idle for words in pair]
    if rng.random() < 0.3:  # any bits at all, and the extremes
        top = np.iinfo(word).max
        for words in pair:
            count = int(words.size * rng.random() ** 8) + 1
            odd = np.r_[rng.integers(top, size=8), 0, 1, top, top // 2, top // 2 + 1].astype(word)
            words[rng.integers(words.size, size=count)] = rng.choice(odd, count)
    return *pair, shape[1], mantissa_bits
