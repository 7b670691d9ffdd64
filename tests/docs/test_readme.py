"""The README's and the quickstart's commands, run as a reader would run them."""

import json
import re

from stable_baselines3 import PPO

from edge_pulse.cli.main import main
from support.paths import ROOT
from support.snippets import Snippets
from support.waiting import wait_until

INSTALLED = "the tests' environment has the packages"
ANY_PORT = {"edge-pulse serve": "edge-pulse serve --listen 127.0.0.1:0"}
RUNNING = {"edge-pulse serve": "serving", "edge-pulse agent": "episode 1: .* on version 1"}


def test_the_readme_works(broker, tmp_path):
    PPO("MlpPolicy", "Hopper-v5", seed=0, device="cpu").save(tmp_path / "hopper.zip")
    with Snippets(tmp_path, broker.url) as page:
        page.run(
            ROOT / "README.md",
            skip={
                "make demo": "it installs packages and trains; tests/sims runs a short demo",
                "make test": "it would run this test again",
                "pip install": INSTALLED,
            },
            replace=ANY_PORT,
            background=RUNNING,
        )


def test_the_quickstart_works(mosquitto, tmp_path, capsys):
    def the_agent_says(pattern):
        return lambda: page.wait_for("edge-pulse agent", pattern)

    def the_robot_has_reported():
        def is_active():
            assert main(["status", "--json", "--fleet", str(tmp_path / "fleet")]) == 0
            return json.loads(capsys.readouterr().out)["devices"][0]["active"]

        capsys.readouterr()
        wait_until(is_active, 60)

    with Snippets(tmp_path, mosquitto.url) as page:
        page.run(
            ROOT / "docs/quickstart.md",
            skip={
                "venv": INSTALLED,
                "pip install": INSTALLED,
                "sudo apt": "the test starts a Mosquitto of its own",
            },
            replace=ANY_PORT | {"20_000": "1", "--robot gym": "--report-every 0.5 --robot gym"},
            background=RUNNING,
            before={"edge-pulse status": the_robot_has_reported},
            after={
                "publish runs/second.zip": the_agent_says(
                    "(?s)(?=.*received version 2 as a patch).*activated version 2"  # two threads
                ),
                "edge-pulse rollback": the_agent_says(
                    r"(?s)activated version 1 (\(\w+\)).*activated version 3 \1"
                ),
            },
        )
    assert re.search(r"robot-1 +online .* v1 +v1 ", page.outputs["edge-pulse status --fleet fleet"])
