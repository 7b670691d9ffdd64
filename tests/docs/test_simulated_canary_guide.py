"""The guide's commands, with a simulated quadruped in front of a device that reports no returns."""

import numpy as np

from edge_pulse import Subscriber
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.cli.main import main
from support.paths import ROOT
from support.snippets import Snippets
from support.trotter import lab_file, save_policy, scene, trot
from support.waiting import wait_until

FEW_EPISODES = "--min-episodes 5 --confidence 0.9 --tolerated-drop 0.2 --tolerated-fall-rise 0.3"


def test_a_release_must_walk_in_simulation_first(mosquitto, fleet, enroll, tmp_path):
    def publish(name, weight):
        folder = save_policy(tmp_path / name, weight, lab_file())
        where = ["--fleet", str(fleet), "--broker", mosquitto.url]
        assert main(["publish", str(folder), "--files", "--wait", "0", *where]) == 0

    def end_of(version):
        found = Channel(catalogue, "default").rollouts.recent(1)
        return next((r for r in found if r.candidate == version and not r.is_open), None)

    (tmp_path / "scene.xml").write_text(scene())
    publish("first", trot())
    save_policy(tmp_path / "next-policy", np.roll(trot(), 1, axis=0), lab_file())
    received = []
    with (
        Snippets(tmp_path, mosquitto.url) as page,
        Catalogue.open(fleet) as catalogue,
        Subscriber(enroll("robot-1"), mosquitto.url, prepare=lambda r: received.append(r.version)),
    ):
        page.run(
            ROOT / "docs/guides/simulated-canary.md",
            replace={
                "--canary-group sim": f"--canary-group sim --stages {FEW_EPISODES}",
                "--speed 10": "--speed max --seed 0 --report-every 0.5",
            },
            background={"edge-pulse serve": "serving", "edge-pulse agent": "episode 1: "},
            before={"next-policy": lambda: wait_until(lambda: received)},
        )
        wait_until(lambda: end_of(2), 120)
        assert (end_of(2).state, list(end_of(2).canaries)) == ("rolled_back", ["sim-1"])
        assert "mean return" in end_of(2).reason

        publish("good", trot(stride=0.51))
        wait_until(lambda: len(received) > 1, 120)
        assert end_of(received[1]).state == "promoted" and 2 not in received
