import argparse
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import zstandard
from safetensors.numpy import save_file

from edge_pulse import apply_patch, encode_patch
from edge_pulse.cli.main import main
from edge_pulse_cloud.estimate.report import bits_per_second


@pytest.fixture
def series():
    """A frozen tensor, one with a quarter of its values changed, and one that drifts a little."""
    random = np.random.default_rng(0)
    weights = [{name: random.normal(size=(40, 50)).astype(np.float32) for name in "abc"}]
    for _ in range(2):
        new = {name: tensor.copy() for name, tensor in weights[-1].items()}
        new["b"][:10] += 1
        new["c"] *= np.float32(1.0005)
        weights.append(new)
    return weights


@pytest.fixture
def saved(tmp_path):
    def save(series):
        paths = [str(tmp_path / f"modèle {step}.safetensors") for step in range(len(series))]
        for weights, path in zip(series, paths, strict=True):
            save_file(weights, path)
        return paths

    return save


@pytest.fixture
def estimate(capsys):
    def run(*arguments):
        assert main(["estimate", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("precision", "dtype"), [("exact", np.float32), ("bf16", ml_dtypes.bfloat16), ("fp16", "f2")]
)
def test_the_figures_equal_independent_ones(series, saved, estimate, precision, dtype):
    report = estimate(*saved(series), "--link", "64kbit")
    cast = [{name: tensor.astype(dtype) for name, tensor in each.items()} for each in series]
    pairs = [cast[:2], cast[1:]]
    found = report["precisions"][precision]

    shares = {tensor["name"]: tensor["share_changed"][precision] for tensor in report["tensors"]}
    drifted = np.mean([old["c"] != new["c"] for old, new in pairs])
    assert shares == {"a": 0, "b": 0.25, "c": pytest.approx(drifted)}
    assert found["share_changed"] == pytest.approx((0.25 + drifted) / 3)
    assert found["rounded"] == (precision != "exact")
    assert found["snapshot_bytes"] == len(encode_patch({}, cast[0]))
    for (old, new), update in zip(pairs, found["updates"], strict=True):
        patch, dense = encode_patch(old, new), b"".join(t.tobytes() for t in new.values())
        assert b"".join(t.tobytes() for t in apply_patch(old, patch).values()) == dense
        assert update["bytes"]["edge_pulse"] == len(patch)
        assert update["bytes"]["dense"] == len(dense)
        assert update["bytes"]["zstd"] == pytest.approx(len(zstandard.compress(dense, 3)), rel=0.02)
        # The paper's format holds every changed value whole, and at most two bytes of position.
        changed = [new[name][old[name] != new[name]] for name in new]
        values_bytes, count = sum(c.nbytes for c in changed), sum(c.size for c in changed)
        assert 0.7 * values_bytes < update["bytes"]["paper"] < values_bytes + 2 * count
    mean_bytes = np.mean([len(encode_patch(old, new)) for old, new in pairs])
    assert found["mean_seconds"]["edge_pulse"] == pytest.approx(mean_bytes / 8000)


def test_the_tables_name_each_baseline_and_what_is_rounded(series, saved, capsys):
    assert main(["estimate", *saved(series[:2]), "--link", "64kbit"]) == 0
    text = capsys.readouterr().out
    size = len(encode_patch(*series[:2]))
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "Bytes per update exact bf16 (rounded) fp16 (rounded)" in rows
    assert "b 40x50 25.0% 25.0% 25.0%" in rows
    for start in (f"edge-pulse {size:,} ", f"dense, exact {24000 / size:.2f}x ", "Time at 64 kbit"):
        assert any(row.startswith(start) for row in rows), start


def test_it_needs_no_torch_and_no_activation_for_an_rsl_rl_actor(tmp_path):
    for step in (950, 1000):
        shapes = {"actor.0": (8, 4), "actor.2": (2, 8), "critic.0": (1, 4)}
        state = {"std": torch.ones(2)}
        for name, shape in shapes.items():
            state |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
        torch.save({"model_state_dict": state, "iter": step}, tmp_path / f"model_{step}.pt")
    code = (
        "import sys; sys.modules['torch'] = None; from edge_pulse.cli.main import main; "
        "sys.exit(main(['estimate', 'model_1000.pt', 'model_950.pt', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert sum(np.prod(tensor["shape"]) for tensor in report["tensors"]) == 32 + 8 + 16 + 2
    assert any("model_950.pt comes after model_1000.pt" in note for note in report["notes"])


def test_a_changed_architecture_and_an_overflow_are_reported(series, saved, estimate):
    new = {"a": series[0]["a"], "b": np.full(7, 1e6, np.float32), "\x1b[2J": np.zeros(0)}
    report = estimate(*saved([series[0], new]))
    assert list(report["precisions"]) == ["exact", "bf16"]
    assert report["precisions"]["exact"]["share_changed"] == 7 / 2007
    assert any("too large for fp16" in note for note in report["notes"])
    assert any("2 of the 3 tensors" in note for note in report["notes"])


def test_files_are_compared_exactly_whatever_their_names(series, saved, estimate):
    report = estimate(*saved(series), "--files")
    assert list(report["precisions"]) == ["exact"]
    ours = report["precisions"]["exact"]["updates"][0]["bytes"]["edge_pulse"]
    assert ours == pytest.approx(len(encode_patch(*series[:2])), rel=0.05)


def test_bad_input_names_the_file(series, saved, capsys):
    series[1]["a"][0, 0] = np.nan
    first, diverged, _ = saved(series)
    for second, said in ((diverged, "NaN"), (first + "x", first + "x")):
        assert main(["estimate", first, second]) == 1
        error = capsys.readouterr().err
        assert said in error and second in error


def test_rates_are_read_as_people_write_them():
    rates = {"64kbit": 64e3, "1Mbit/s": 1e6, "1.5 mbps": 1.5e6, "100kB/s": 8e5, "9600bps": 9600}
    assert {text: bits_per_second(text) for text in rates} == rates
    for text in ("64", "0kbit", "-1Mbit", "fast", "9" * 400 + "bit"):
        with pytest.raises(argparse.ArgumentTypeError, match="such as 64kbit"):
            bits_per_second(text)
