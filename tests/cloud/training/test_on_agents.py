import json
import os
import signal
import threading
from contextlib import ExitStack

import pytest
import torch

from edge_pulse import Publisher, Subscriber
from edge_pulse.catalogue.releases import Releases
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse_cloud.training import checkpoints
from edge_pulse_sims.processes import EDGE_PULSE, Child, one_thread
from support.lossy_mqtt import LossyMqtt
from support.waiting import wait_until

SMALL = "--hidden-sizes 32 32 --envs 1 --rollout-steps 64 --minibatch-size 32 --epochs 2"


def start_agent(identity, url, *options):
    command = [*EDGE_PULSE, "agent", "--identity", identity, "--json"]
    command += ["--broker", url, "--robot", "gym:Hopper-v5", *options]
    return Child(command, identity.with_suffix(".log"), env=one_thread())


def command(fleet, url, options):
    return ["train", "Hopper-v5", "--fleet", str(fleet), "--broker", url, *options.split()]


@pytest.fixture
def train(capsys):
    def run(fleet, url, options):
        assert main(command(fleet, url, f"{SMALL} --from-fleet --json {options}")) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_ten_lockstep_updates_are_bit_identical_by_lossy_patches_and_by_snapshots(
    train, broker, tmp_path, monkeypatch
):
    def run(folder, urls):
        init_fleet(folder / "fleet", encrypt=True)
        with ExitStack() as stack:
            agents = []
            for name, url in zip("ab", urls, strict=True):
                enroll_device(folder / "fleet", name, folder / name)
                agents.append(stack.enter_context(start_agent(folder / name, url, "--explore")))
            options = "--lockstep 2 --steps 640 --chunk-bytes 2048"
            *updates, done = train(folder / "fleet", broker.url, options)
            with Publisher(folder / "fleet", broker.url, chunk_bytes=2048):
                for agent in agents:
                    agent.wait_for("activated", version=done["version"])
        counts = [(s["patches"], s["snapshots"]) for a in agents for s in a.events("stopped")]
        state = checkpoints.load(folder / done["checkpoint"]).learner
        return [update["digest"] for update in updates], state, counts

    with LossyMqtt(broker.port, loss=0.08, repeat=0.05, reorder=0.03) as lossy:
        digests, state, counts = run(tmp_path / "patches", [lossy.url] * 2)
    assert counts == [(10, 1)] * 2
    assert lossy.faults["lost"]

    route = Releases.route
    monkeypatch.setattr(Releases, "route", lambda self, _, *rest: route(self, b"", *rest))
    snapshot_digests, snapshot_state, counts = run(tmp_path / "snapshots", [broker.url] * 2)
    assert counts == [(0, 11)] * 2

    assert digests == snapshot_digests
    assert len(set(digests)) == 11
    assert state["step"] == 640
    assert state["adam"][0]["step"] == 40
    for name, tensor in state["model"].items():
        assert tensor.numpy().tobytes() == snapshot_state["model"][name].numpy().tobytes(), name
    torch.testing.assert_close(state["adam"], snapshot_state["adam"], rtol=0, atol=0)


def test_it_outlasts_robots_that_come_go_and_babble_and_a_signal_ends_their_exploring(
    train, fleet, enroll, broker, caplog
):
    def version():
        return babbler.current.version

    def meddle():
        try:
            wait_until(lambda: "waiting for robots: 0 of 64 steps" in caplog.text, 90)
            babbler.upload(babbler.wait(timeout=60), b"not a segment")
            wait_until(lambda: "from babbler" in caplog.text, 60)
            with start_agent(enroll("leaver"), broker.url, "--explore", "--swap", "episode"):
                wait_until(lambda: version() >= 3, 90)
            agents.append(
                stack.enter_context(start_agent(enroll("joiner"), broker.url, "--explore"))
            )
            agents[0].wait_for("exploring", active=True)
            joined_at = version()
            wait_until(lambda: version() >= joined_at + 2, 90)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    agents, meddler = [], threading.Thread(target=meddle)
    with ExitStack() as stack:
        babbler = stack.enter_context(Subscriber(enroll("babbler"), broker.url))
        bystander = stack.enter_context(start_agent(enroll("bystander"), broker.url))
        meddler.start()
        *updates, done = train(fleet, broker.url, "--steps 9999999 --action-error 0.01")
        meddler.join()
        with Publisher(fleet, broker.url):
            agents[0].wait_for("exploring", active=False, version=done["version"])

    assert done["stopped"]
    assert done["step"] >= 4 * 64
    assert done["malformed"] == {"babbler": 1}
    assert min(done["waiting_seconds"], done["learning_seconds"], done["uploaded_bytes"]) > 0
    assert [update["action_error"] is None for update in updates[:2]] == [True, False]
    assert {episode["explored"] for episode in bystander.events("episode")} == {False}
    assert bystander.events("stopped")[0]["uploads"] == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--lockstep 2", "--lockstep needs --from-fleet"),
        ("--from-fleet --lockstep 2 --max-staleness 1", "leave out --max-staleness"),
        ("--from-fleet --max-staleness 65", "at most 64"),
        ("--from-fleet --lockstep 3", "such as 66"),
        ("--from-fleet --segment-steps 70000", "too large for one upload"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_published(
    fleet, no_broker, capsys, options, reason
):
    assert main(command(fleet, no_broker, f"{SMALL} --steps 64 {options}")) == 1
    assert reason in capsys.readouterr().err
    with Publisher(fleet, no_broker) as publisher:
        assert publisher.latest is None
