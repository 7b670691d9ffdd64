"""The guide's commands, with a simulated quadruped in front of a device that reports no returns."""

import numpy as np

from edge_pulse import Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from support.paths import ROOT
from support.snippets import Snippets
from support.trotter import gym_file, save_policy, scene, trot
from support.waiting import wait_until

COARSE = gym_file(simulation_dt=0.01, control_decimation=8)  # for quick episodes
FEW_EPISODES = "--min-episodes 5 --confidence 0.9 --tolerated-drop 0.2 --tolerated-fall-rise 0.3"


def test_a_release_must_walk_in_simulation_first(mosquitto, fleet, enroll, tmp_path):
    def publish(name, weight):
        folder = save_policy(tmp_path / name, weight, COARSE)
        where = ["--fleet", str(fleet), "--broker", mosquitto.url]
        assert main(["publish", str(folder), "--files", "--wait", "0", *where]) == 0

    def end_of(number):
        found = Channel(catalogue, "default").rollouts.recent(2)
        return next((r for r in found if r.number == number and not r.is_open), None)

    (tmp_path / "scene.xml").write_text(scene())
    publish("first", trot(35, stride=0.3))
    save_policy(tmp_path / "next-policy", 8 * np.roll(trot(35), 1, axis=0), COARSE)
    received = set()
    with (
        Snippets(tmp_path, mosquitto.url) as page,
        Catalogue.open(fleet) as catalogue,
        Subscriber(enroll("robot-1"), mosquitto.url, prepare=lambda r: received.add(r.digest)),
    ):
        page.run(
            ROOT / "docs/guides/simulated-canary.md",
            replace={
                "--canary-group sim": f"--canary-group sim --stages {FEW_EPISODES}",
                "scene.xml --speed 10": "scene.xml,vx=0.15 --speed 100 --seed 0 --report-every 0.5",
            },
            background={"edge-pulse serve": "serving", "edge-pulse agent": "episode 1: "},
            before={"next-policy": lambda: wait_until(lambda: received)},
        )
        wait_until(lambda: end_of(1), 120)
        bad = end_of(1)
        assert (bad.state, list(bad.canaries)) == ("rolled_back", ["sim-1"])
        assert "timed out" not in bad.reason

        publish("good", trot(35, stride=0.301))
        wait_until(lambda: end_of(2), 120)
        good = end_of(2)
        assert good.state == "promoted"
        wait_until(lambda: len(received) > 1)
        assert received == {good.baseline_digest.hex(), good.candidate_digest.hex()}
