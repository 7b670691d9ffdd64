import errno
import os

import pytest
import torch

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training import checkpoints
from support.paths import GOLDEN_FILES

GOLDEN = GOLDEN_FILES / "checkpoint-v1.pt"
CONFIG = PPOConfig(
    "support.toy_tasks:Target-v0", hidden_sizes=(4,), envs=2, rollout_steps=16, minibatch_size=8
)


def test_everything_learnt_comes_back(tmp_path):
    with Learner(CONFIG, "cpu") as learner:
        learner.update()
    checkpoints.save(tmp_path / "run.pt", learner)

    saved = checkpoints.load(tmp_path / "run.pt")
    with Learner(saved.config, "cpu", saved.learner) as restored:
        torch.testing.assert_close(restored.state(), learner.state(), rtol=0, atol=0)
    assert saved.config == CONFIG
    assert len(restored.state()["adam"]) == 9


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "run.pt"
    path.write_bytes(GOLDEN.read_bytes())
    monkeypatch.setattr(os, "fsync", fail)
    with Learner(CONFIG, "cpu") as learner, pytest.raises(EdgePulseError, match="No space"):
        checkpoints.save(path, learner)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == GOLDEN.read_bytes()


def test_the_golden_checkpoint_still_trains():
    saved = checkpoints.load(GOLDEN)
    with Learner(saved.config, "cpu", saved.learner) as learner:
        assert (learner.config, learner.step) == (CONFIG, 16)
        assert 950 < learner.actor.obs_mean.item() < 1050
        learner.update()
    assert learner.step == 32


def test_loading_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"kind": MakesFolder()}, tmp_path / "run.pt")
    with pytest.raises(EdgePulseError, match="more than tensors"):
        checkpoints.load(tmp_path / "run.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 10, 3000])
def test_a_cut_file_is_reported(tmp_path, length):
    (tmp_path / "run.pt").write_bytes(GOLDEN.read_bytes()[:length])
    with pytest.raises(EdgePulseError, match="damaged"):
        checkpoints.load(tmp_path / "run.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "other"}, "another program"),
        ({"format": 2}, "format 2.*upgrade"),
        ({"config": {"task": 3}}, "damaged"),
        ({"learner": {"model": {}}}, "does not fit"),
    ],
)
def test_a_foreign_newer_or_incomplete_checkpoint_is_refused(tmp_path, change, message):
    torch.save(torch.load(GOLDEN, weights_only=True) | change, tmp_path / "run.pt")
    with pytest.raises(EdgePulseError, match=message):
        saved = checkpoints.load(tmp_path / "run.pt")
        Learner(saved.config, "cpu", saved.learner)


def test_one_run_at_a_time_may_write_a_checkpoint(tmp_path):
    path = tmp_path / "run.pt"
    with (
        checkpoints.claim(path),
        pytest.raises(EdgePulseError, match="another run"),
        checkpoints.claim(path),
    ):
        pass
    with checkpoints.claim(path):
        pass


def test_default_paths_go_by_number_and_stay_in_the_fleet(tmp_path):
    first = checkpoints.default_path(tmp_path, "../a b", resume=True)
    assert first.resolve().parents[1] == tmp_path.resolve() / "checkpoints"
    first.parent.mkdir(parents=True)
    for name in ("run-9.pt", "run-10.pt", "run-best.pt"):
        (first.parent / name).touch()
    assert checkpoints.default_path(tmp_path, "../a b", resume=True).name == "run-10.pt"
    assert checkpoints.default_path(tmp_path, "../a b", resume=False).name == "run-11.pt"
