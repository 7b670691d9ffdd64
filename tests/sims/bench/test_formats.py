import shutil

import ml_dtypes
import numpy as np
import pytest

from edge_pulse import EdgePulseError
from edge_pulse_cloud.estimate import baselines
from edge_pulse_sims.bench import timing
from edge_pulse_sims.bench.results import (
    Cost,
    Point,
    Usage,
    Workload,
    delivery_s,
    return_change_percent,
)
from edge_pulse_sims.bench.timing import find_formats

needs_zstd = pytest.mark.skipif(not shutil.which("zstd"), reason="zstd is not on PATH")


def awkward_update():
    random = np.random.default_rng(0)
    old = {
        "wide": random.normal(size=(300, 700)).astype(ml_dtypes.bfloat16),
        "conv": random.normal(size=(4, 3, 5)).astype(np.float32),
        "bias": np.zeros(9, np.float32),
        "count": np.array(3),
        "complex": np.ones(3, np.complex128),
        "empty": np.zeros((0, 3)),
    }
    new = {name: tensor.copy() for name, tensor in old.items()}
    new["wide"][[0, 0, 0, 299, 299], [0, 1, 600, 2, 699]] = 7
    new["conv"] += 1
    new["bias"][[4, 5]] = -0.0, np.nan
    new["count"] += 1
    new["complex"][2] = 1j
    return old, new


def bits(weights):
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in weights.items()}


@needs_zstd
def test_every_format_gives_back_the_same_bits_and_leaves_the_base_alone():
    old, new = awkward_update()
    before = bits(old)
    for label, form in find_formats().items():
        for wanted in (new, old):
            result, cost = form.round_trip(old, wanted, with_memory=False)
            assert bits(result) == bits(wanted), label
            assert bits(old) == before, label
            is_delta = not label.startswith("dense")
            assert (cost.patch_bytes < baselines.dense_bytes(new) / 100) == is_delta, label


@needs_zstd
def test_a_format_that_loses_a_bit_stops_the_benchmark(monkeypatch):
    monkeypatch.setattr(baselines, "apply_xor_patch", lambda old, patch: old)
    old = {"w": np.zeros(4, np.float32)}
    with pytest.raises(EdgePulseError, match=r"XOR \+ zstd did not give back the same bits"):
        timing.measure("zeros", "exact", [old, {"w": -old["w"]}])


def test_changes_are_counted_by_their_bits():
    assert baselines.changed_values(*awkward_update()) == 5 + 60 + 2 + 1 + 1


def test_delivery_adds_the_budget_the_codec_and_the_link():
    cost = Cost(12_500, Usage(0.25, None), Usage(0.5, None))
    workload = Workload("robot", "budget", 1, 1.0, 4, {}, budget_cpu_s=2.0)
    assert delivery_s(workload, cost, 0.1) == pytest.approx(2 + 0.25 + 1 + 0.5)


def test_returns_are_compared_in_pairs():
    def point(returns):
        return Point("exact", 1, None, 0, 0, 0, returns)

    change = return_change_percent(point([49, 147]), point([50, 150]))
    assert (change.mean, change.margin) == pytest.approx((-2, 1.96), abs=0.001)
