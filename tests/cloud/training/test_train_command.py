import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.errors import StoreError
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.training import checkpoints
from edge_pulse_device.mlp import MlpPolicy

SMALL = "--hidden-sizes 8 8 --envs 2 --rollout-steps 32 --minibatch-size 16 --epochs 2"
TOY = "support.toy_tasks:Target-v0"


@pytest.fixture
def arguments(fleet, no_broker):
    def build(*more, task=TOY, steps=64):
        common = ["--fleet", fleet, "--broker", no_broker, "--steps", steps]
        return [str(argument) for argument in ("train", task, *common, *SMALL.split(), *more)]

    return build


@pytest.fixture
def train(arguments, capsys):
    def run(*more, **options):
        assert main(arguments("--json", *more, **options)) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def refusal(arguments, capsys):
    def run(*more, **options):
        assert main(arguments(*more, **options)) == 1
        return capsys.readouterr().err

    return run


def files_under(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_trains_and_publishes_every_update_while_the_broker_is_down(train, fleet, no_broker):
    *updates, done = train(steps=50)

    assert [(e["event"], e["version"], e["step"]) for e in updates] == [
        ("update", 1, 0),
        ("update", 2, 32),
        ("update", 3, 64),
    ]
    assert updates[0]["return"] is None
    assert -2 < updates[-1]["return"] < 0
    assert all(e["patch_bytes"] > 0 and e["steps_per_second"] > 0 for e in updates[1:])
    assert (done["event"], done["stopped"]) == ("done", False)
    with Publisher(fleet, broker=no_broker) as publisher:
        assert publisher.latest.digest == done["digest"] == updates[-1]["digest"]
        assert publisher.latest.metadata == {"task": TOY, "step": 64}


@pytest.mark.parametrize("task", ["hopper-v5", "support.toy_tasks:Truncating-v0"])
def test_a_device_acts_as_the_learner_does(train, fleet, enroll, broker, task):
    done = train("--broker", broker.url, "--learning-rate", 0.05, task=task)[-1]
    with (
        Publisher(fleet, broker=broker.url),
        Subscriber(enroll("robot"), broker=broker.url) as subscriber,
    ):
        release = subscriber.wait(newer_than=done["version"] - 1, timeout=60)
    policy = MlpPolicy(release)
    saved = checkpoints.load(fleet / "checkpoints" / "default" / "run-1.pt")
    rng = np.random.default_rng(0)

    with Learner(saved.config, "cpu", saved.learner) as learner, torch.no_grad():
        assert learner.actor.obs_mean.any()
        for scale in (0.01, 0.1, 1, 1000):  # The last saturates the normaliser.
            observation = rng.normal(0, scale, policy.observation_size).astype(np.float32)
            expected = learner.actor(torch.from_numpy(observation))
            np.testing.assert_allclose(policy(observation), expected, atol=1e-5)


def test_precision_rounds_the_published_weights_only(train, fleet, no_broker):
    train("--precision", "FP16")
    with Publisher(fleet, broker=no_broker) as publisher:
        weights = publisher.latest.weights
    assert weights["layers.0.weight"].dtype == np.float16
    assert weights["obs_var"].dtype == weights["action_low"].dtype == np.float32


def test_an_action_budget_is_recorded_and_survives_a_resume(train, fleet, no_broker):
    budget = ["--action-error", 0.01, "--rollout-steps", 128, "--hidden-sizes", 64, 64]
    first, *_, last = train(*budget, steps=512)
    with Publisher(fleet, broker=no_broker) as publisher:
        recorded = publisher.latest.metadata["action_error"]
    assert 0 < recorded <= 0.02
    assert recorded == pytest.approx(last["action_error"], rel=0.01)
    resumed = train(*budget, "--resume", steps=640)
    assert max(update["patch_bytes"] for update in resumed) < first["patch_bytes"] / 3


def test_an_action_budget_needs_enough_observations(refusal):
    assert "--rollout-steps" in refusal("--action-error", 0.01)


def test_a_resumed_run_keeps_its_policy_and_settings(train, fleet):
    before = train("--gamma", 0.5)[-1]
    *updates, _ = train("--resume", "--learning-rate", 0.001, steps=96)

    assert [update["step"] for update in updates] == [64, 96]
    assert updates[0]["digest"] == before["digest"]
    assert updates[1]["version"] > before["version"]
    config = checkpoints.load(fleet / "checkpoints" / "default" / "run-1.pt").config
    assert (config.gamma, config.learning_rate) == (0.5, 0.001)


def test_a_new_run_leaves_earlier_checkpoints_alone(train, refusal, fleet, caplog):
    train()
    path = fleet / "checkpoints" / "default" / "run-1.pt"
    content = path.read_bytes()

    assert train("--seed", 1)[-1]["checkpoint"].endswith("run-2.pt")
    assert "untrained policy replaces version 3" in caplog.text
    assert "add --resume" in refusal("--checkpoint", path)
    assert "not Hopper-v5" in refusal("--checkpoint", path, "--resume", task="Hopper-v5")
    assert "hidden_sizes" in refusal("--checkpoint", path, "--resume", "--hidden-sizes", 4)
    assert path.read_bytes() == content


def test_resume_without_a_checkpoint_starts_only_on_an_empty_channel(train, refusal, tmp_path):
    path = tmp_path / "mes essais" / "été.pt"
    assert train("--resume", "--checkpoint", path)[0]["step"] == 0
    assert "no checkpoint at" in refusal("--resume", "--checkpoint", tmp_path / "typo.pt")
    assert train("--resume", "--checkpoint", path)[0]["step"] == 64


def test_one_run_at_a_time_may_train_on_a_channel(train, refusal, fleet, no_broker):
    with checkpoints.claim_channel(fleet, "default"):
        assert "choose another --channel" in refusal()
        assert train("--channel", "experiment")[-1]["step"] == 64
    with Publisher(fleet, broker=no_broker) as publisher:
        assert publisher.latest is None


def test_what_a_task_prints_stays_out_of_the_json(train, tmp_path, monkeypatch):
    (tmp_path / "chatty_task.py").write_text("import support.toy_tasks\nprint('a banner')")
    monkeypatch.syspath_prepend(tmp_path)
    assert train(task="chatty_task:Target-v0")[0]["event"] == "update"


def test_a_closed_pipe_ends_the_run_with_a_checkpoint(arguments, tmp_path):
    path = tmp_path / "run.pt"
    options = ["--json", "--checkpoint", path, "--checkpoint-every", 3600]
    command = arguments(*options, task="Pendulum-v1", steps="1e9")
    with subprocess.Popen(
        [sys.executable, "-m", "edge_pulse", *command], stdout=subprocess.PIPE
    ) as process:
        try:
            while (step := json.loads(process.stdout.readline())["step"]) == 0:
                pass
            process.stdout.close()
            assert process.wait(60) != 0
        finally:
            process.kill()
    assert checkpoints.load(path).learner["step"] > step


def test_divergence_keeps_the_last_good_release_and_checkpoint(refusal, fleet, no_broker):
    assert "diverged" in refusal(task="support.toy_tasks:Broken-v0")
    saved = checkpoints.load(fleet / "checkpoints" / "default" / "run-1.pt")
    with Publisher(fleet, broker=no_broker) as publisher:
        assert publisher.latest.metadata["step"] == saved.learner["step"] == 0


def test_training_outlasts_a_full_disk(train, monkeypatch, caplog):
    publish = Publisher.publish

    def publish_unless_full(self, weights, **options):
        if options["metadata"]["step"] == 32:
            raise StoreError("the disk is full")
        return publish(self, weights, **options)

    monkeypatch.setattr(Publisher, "publish", publish_unless_full)
    assert [event["step"] for event in train()] == [0, 64, 64]
    assert "the disk is full" in caplog.text


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("HalfCheeta-v5", [], "did you mean HalfCheetah-v5"),
        ("Hopper-v9", [], "did you mean Hopper-v5"),
        ("", [], "such as HalfCheetah-v5"),
        ("CartPole-v1", [], "actions of CartPole-v1 are Discrete"),
        ("no_such_module:Task-v0", [], "cannot import 'no_such_module'"),
        (TOY, ["--broker", "http://127.0.0.1"], "mqtt"),
        (TOY, ["--fleet", "missing"], "edge-pulse init"),
        (TOY, ["--device", "cuda:99"], "no device 'cuda:99'"),
        (TOY, ["--gamma", "2"], "gamma is 2"),
        (TOY, ["--checkpoint", "."], "is a folder"),
    ],
)
def test_bad_input_is_explained_and_stores_nothing(
    refusal, fleet, tmp_path, monkeypatch, task, more, message
):
    monkeypatch.chdir(tmp_path)
    before = files_under(tmp_path), files_under(fleet)
    assert message in refusal(*more, task=task)
    assert (files_under(tmp_path), files_under(fleet)) == before


def test_without_a_terminal_progress_is_plain_lines(arguments, capsys):
    assert main(arguments()) == 0
    out = capsys.readouterr().out
    assert "step 32/64  version 2  return " in out
    assert "\x1b" not in out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_with_a_checkpoint_of_its_last_release(arguments, tmp_path, number):
    path = tmp_path / "run.pt"
    command = arguments("--json", "--checkpoint", path, task="HalfCheetah-v5", steps="1e9")
    with subprocess.Popen(
        [sys.executable, "-m", "edge_pulse", *command],
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # nohup ignores SIGHUP
    ) as process:
        try:
            while json.loads(process.stdout.readline())["step"] == 0:
                pass
            process.send_signal(number)
            done = json.loads(process.stdout.readlines()[-1])
            assert process.wait(60) == 0
        finally:
            process.kill()

    assert (done["event"], done["stopped"]) == ("done", True)
    assert checkpoints.load(path).learner["step"] == done["step"] > 0
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


def test_a_terminal_shows_a_bar_and_ctrl_c_stops_cleanly(arguments):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "edge_pulse", *arguments(task="Pendulum-v1", steps="1e9")],
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    )
    os.close(terminal)
    shown = b""
    try:
        while b"steps/s" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        while b"catch up" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(screen)
    assert b"0%" in shown
    assert b"Stopped at step" in shown
    assert b"Traceback" not in shown
