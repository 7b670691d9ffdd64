"""The README's snippets, run as a reader would run them."""

import torch
from stable_baselines3 import PPO

from support.paths import ROOT
from support.snippets import Enough, Snippets
from support.waiting import wait_until

README = ROOT / "README.md"
CANNOT_RUN = {
    "make demo": "it installs packages and trains for minutes; tests/sims runs a short demo",
    "make test": "it would run this test again",
}


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ELU(), torch.nn.Linear(16, 2))


def write_what_a_trainer_leaves(folder):
    (folder / "logs").mkdir()
    for step in (950, 1000):
        state = {f"actor.{name}": tensor for name, tensor in network().state_dict().items()}
        checkpoint = {"model_state_dict": {"std": torch.ones(2), **state}, "iter": step}
        checkpoint["model_state_dict"]["critic.0.weight"] = torch.ones(1, 4)
        torch.save(checkpoint | {"optimizer_state_dict": {}}, folder / f"logs/model_{step}.pt")
    (folder / "exported").mkdir()
    (folder / "exported/deploy.yaml").write_text("rate: 50\n")
    (folder / "reload.sh").write_text("#!/bin/sh\necho $EDGE_PULSE_RELEASE_VERSION > reloaded\n")
    (folder / "reload.sh").chmod(0o755)


class OneStepRobot:
    def observe(self):
        return torch.ones(4)

    def step(self, action):
        self.action = action
        raise Enough


def test_the_readme_works(broker, tmp_path):
    torch.manual_seed(0)
    write_what_a_trainer_leaves(tmp_path)
    model, robot = network(), OneStepRobot()
    assumed = {
        "model": model,
        "make_policy": network,
        "robot": robot,
        "observations": torch.randn(2048, 4),
        "ppo": PPO("MlpPolicy", "Pendulum-v1", n_steps=256, n_epochs=1, device="cpu"),
    }

    with Snippets(tmp_path, broker.url, assumed) as page:

        def the_runtime_was_given_the_watched_checkpoint():
            assert (tmp_path / "reloaded").read_text() == "3\n"
            assert (tmp_path / "robot-1/current/policy.json").exists()
            page.stop()

        def the_robot_acts_as_the_model_does():
            assert torch.equal(robot.action, model(robot.observe()))

        def the_robot_gets_a_second_release():
            wait_until(lambda: page.names["subscriber"].current.version == 2)

        page.run(
            README,
            skip=CANNOT_RUN,
            replace={"--steps 200000": "--steps 2048", "100_000": "256"},
            background={
                "edge-pulse watch": "version 3",
                "--on-update": "activated version 3",
                "edge-pulse serve": "serving",
                "--robot gym": "episode",
            },
            before={"edge-pulse train": page.stop},
            after={
                "--on-update": the_runtime_was_given_the_watched_checkpoint,
                "subscriber.take()": the_robot_acts_as_the_model_does,
                "ActionBudget(": the_robot_gets_a_second_release,
            },
        )
