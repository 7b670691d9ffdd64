import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Publisher, Subscriber, check_release
from edge_pulse.cli.main import main
from edge_pulse_device.mlp import MlpPolicy


@pytest.fixture
def publish(fleet, no_broker, capsys):
    """Returns the bytes that the command reports."""

    def run(path, *options, broker=no_broker):
        arguments = [path, *options, "--fleet", fleet, "--broker", broker]
        assert main(["publish", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        assert "edge-pulse serve" in out or "running it" in out
        return int(re.search(r"published version \d+ .*: ([\d,]+) bytes", out)[1].replace(",", ""))

    return run


@pytest.fixture
def latest(fleet, no_broker):
    def release():
        with Publisher(fleet, no_broker) as publisher:
            return publisher.latest

    return release


@pytest.fixture
def actor(tmp_path):
    """It is saved as model.pt, in rsl_rl's layout."""
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ELU(), torch.nn.Linear(8, 2))
    model = {"std": torch.ones(2), **mlp.state_dict(prefix="actor.")}
    torch.save({"model_state_dict": model, "iter": 5}, tmp_path / "model.pt")
    return mlp.requires_grad_(False)


def test_a_robot_gets_the_actor_and_its_gates(actor, publish, fleet, enroll, broker, tmp_path):
    observations = torch.randn(4, 4)
    np.savez(tmp_path / "probes.npz", observations=observations, actions=actor(observations))
    gates = ["--robot-id", "hyq", "--joints", "hip, knee", "--probes", tmp_path / "probes.npz"]
    gates += ["--wait", "0"]
    publish(tmp_path / "model.pt", "--activation", "elu", *gates, broker=broker.url)
    with Publisher(fleet, broker.url), Subscriber(enroll("late"), broker.url) as subscriber:
        release = subscriber.wait(newer_than=0, timeout=60)
        assert release.metadata == {"step": 5}
        check_release(release, robot="hyq", joints=["hip", "knee"], policy=MlpPolicy(release))
        with pytest.raises(EdgePulseError, match="go2"):
            check_release(release, robot="go2")

        publish(tmp_path / "model.pt", "--activation", "relu", *gates, broker=broker.url)
        release = subscriber.wait(newer_than=1, timeout=60)
        with pytest.raises(EdgePulseError, match="probe"):
            check_release(release, policy=MlpPolicy(release))


def test_it_stays_for_an_online_robot_that_is_behind(publish, enroll, broker, tmp_path):
    weights = np.random.default_rng(0).random(100_000, np.float32)
    np.savez(tmp_path / "a.npz", w=weights)
    publish(tmp_path / "a.npz")  # which reaches no one
    weights[0] += 1
    np.savez(tmp_path / "a.npz", w=weights)
    # At this rate the snapshot takes longer than the wait for a first request.
    with Subscriber(enroll("behind"), broker.url, max_bytes_per_second=80_000) as subscriber:
        publish(tmp_path / "a.npz", broker=broker.url)
        assert (subscriber.wait(newer_than=1, timeout=30).weights["w"] == weights).all()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_prefix_that_appears_in_mid_run_leaves_the_patch_small(prefix, publish, latest, tmp_path):
    weight = torch.randn(100, 100)
    torch.save({"net.weight": weight}, tmp_path / "a.pt")
    weight[0, 0] += 1
    torch.save({f"{prefix}net.weight": weight}, tmp_path / "b.pt")
    assert publish(tmp_path / "a.pt") > 30_000
    assert publish(tmp_path / "b.pt") < 300
    assert list(latest().weights) == ["net.weight"]


def test_shared_storage_travels_once(publish, latest, tmp_path):
    weight = torch.randn(100, 100)
    torch.save({"embedding": weight, "head": weight}, tmp_path / "tied.pt")
    assert publish(tmp_path / "tied.pt") < weight.nbytes
    weights = latest().weights
    assert (weights["embedding"] == weight.numpy()).all()
    assert (weights["head"] == weight.numpy()).all()


def test_precision_rounds_weights_and_spares_statistics(publish, latest, tmp_path):
    np.savez(tmp_path / "a.npz", weight=np.ones(2), obs_mean=np.ones(2), mask=[-np.inf])
    publish(tmp_path / "a.npz", "--precision", "BF16", "--allow-infinite", "mask")
    weights = latest().weights
    assert (weights["weight"].dtype, weights["obs_mean"].dtype) == (ml_dtypes.bfloat16, np.float64)


def test_files_ship_byte_for_byte(actor, publish, latest, tmp_path):
    publish(tmp_path / "model.pt", "--files")
    assert dict(latest().files) == {"model.pt": (tmp_path / "model.pt").read_bytes()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.pt --dry-run", "cannot read missing.pt"),
        ("model.pt --activation elu", "needs --fleet and --broker"),
        ("model.pt --dry-run --files --precision bf16", "leave out --precision"),
        ("model.pt --dry-run --files --exclude std", "leave out --include"),
        ("model.pt --dry-run --activation elu --joints a,b,c", "3 joints.*2 actions"),
        ("model.pt --dry-run --activation elu --probes nan.npz", "holds no probes"),
        ("model.pt --dry-run --activation elu --probes wide.npz", r"\(1, 9\).*4 values"),
        ("nan.npz --dry-run", "'w' holds a NaN"),
    ],
)
def test_mistakes_are_explained(arguments, message, actor, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("nan.npz", w=[np.nan])
    np.savez("wide.npz", observations=np.ones((1, 9)), actions=np.ones((1, 2)))
    assert main(["publish", *arguments.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_reading_needs_no_torch(actor, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, stable_baselines3=None, gymnasium=None);"
        "from edge_pulse.cli.main import main; sys.exit(main())"
    )
    arguments = ["publish", tmp_path / "model.pt", "--activation", "elu", "--dry-run"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    assert "took 4 tensors with 58 values: actor.*" in output
    assert "4-8-2: linear, elu, linear" in output
