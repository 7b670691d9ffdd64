import json
import math

import ml_dtypes
import numpy as np
import zstandard

from edge_pulse_cloud.estimate.baselines import dense_bytes, dense_float32_bytes, pulse_patch


def apply_pulse_patch(old, patch):
    """A decoder written from the description, to show that the baseline is a whole format."""
    line, _, body = zstandard.decompress(patch).partition(b"\n")
    new = {name: tensor.copy() for name, tensor in old.items()}
    offset = 0
    for name, shape, count, row_type, column_type in json.loads(line):
        parts = []
        for dtype in (row_type, column_type, old[name].dtype):
            parts.append(np.frombuffer(body, dtype, count, offset))
            offset += parts[-1].nbytes
        width = math.prod(shape[1:] if len(shape) > 1 else shape)
        row = column = 0
        for row_gap, column_gap, value in zip(*parts, strict=True):
            row += int(row_gap)
            column = int(column_gap) + (0 if row_gap else column)
            new[name].reshape(-1)[row * width + column] = value
    assert offset == len(body)
    return new


def test_the_papers_format_rebuilds_the_new_weights_bit_for_bit():
    random = np.random.default_rng(0)
    old = {
        "wide": random.normal(size=(300, 700)).astype(ml_dtypes.bfloat16),
        "conv": random.normal(size=(4, 3, 5)).astype(np.float32),
        "bias": np.zeros(9, np.float32),
        "count": np.array(3),
        "same": np.ones(5),
        "empty": np.zeros((0, 3)),
    }
    new = {name: tensor.copy() for name, tensor in old.items()}
    new["wide"][[0, 0, 0, 299, 299], [0, 1, 600, 2, 699]] = 7
    new["conv"] += 1
    new["bias"][4] = -0.0
    new["count"] += 1

    rebuilt = apply_pulse_patch(old, pulse_patch(old, new))

    assert {k: v.tobytes() for k, v in rebuilt.items()} == {k: v.tobytes() for k, v in new.items()}


def test_the_papers_format_spends_nothing_on_what_is_unchanged():
    old = {"a": np.arange(10_000, dtype=np.float32), "b": np.zeros((2, 2), np.float32)}
    new = old | {"b": np.array([[0, 0], [0, 1]], np.float32)}
    expected = b'[["b",[2,2],1,"|u1","|u1"]]\n' + bytes([1, 1]) + np.float32(1).tobytes()
    assert zstandard.decompress(pulse_patch(old, new)) == expected


def test_dense_float32_widens_only_16_bit_floats():
    weights = {"w": np.zeros(10, ml_dtypes.bfloat16), "n": np.zeros(1, np.int16), "m": np.zeros(2)}
    assert dense_bytes(weights) == 20 + 2 + 16
    assert dense_float32_bytes(weights) == 40 + 2 + 16
