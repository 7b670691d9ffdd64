"""The examples of the guides and of the library's reference."""

from contextlib import ExitStack

import pytest
import torch
from stable_baselines3 import PPO

from edge_pulse import Publisher
from support.paths import ROOT
from support.snippets import Enough, Snippets

GUIDES = ROOT / "docs/guides"


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ELU(), torch.nn.Linear(16, 2))


class OneStepRobot:
    def observe(self):
        return torch.ones(4)

    def step(self, action):
        self.action = action
        raise Enough


@pytest.fixture
def page(broker, fleet, enroll, tmp_path):
    torch.manual_seed(0)
    enroll("robot-1")
    with Snippets(tmp_path, broker.url) as snippets:
        yield snippets


def test_the_library_reference_works(page, broker, fleet):
    model, robot = network(), OneStepRobot()
    page.names |= {"model": model, "make_policy": network, "robot": robot}
    with ExitStack() as serving:
        page.run(
            ROOT / "docs/reference/library.md",
            before={
                "Subscriber(": lambda: serving.enter_context(Publisher(fleet, broker.url, "walker"))
            },
        )
    assert torch.equal(robot.action, model(robot.observe()))
    assert page.names["upload"].data == b"experience"
    assert (page.names["restored"]["w"] == page.names["new"]["w"]).all()


def test_the_guide_for_trainers_works(page, tmp_path):
    (tmp_path / "logs").mkdir()
    for step in (950, 1000):
        state = {f"actor.{name}": tensor for name, tensor in network().state_dict().items()}
        state |= {"std": torch.ones(2), "critic.0.weight": torch.ones(1, 4)}
        checkpoint = {"model_state_dict": state, "optimizer_state_dict": {}, "iter": step}
        torch.save(checkpoint, tmp_path / f"logs/model_{step}.pt")
    page.names |= {
        "ppo": PPO("MlpPolicy", "Pendulum-v1", n_steps=256, n_epochs=1, device="cpu"),
        "model": network(),
        "train_one_update": lambda model: torch.nn.init.normal_(model[0].weight),
    }
    page.run(
        GUIDES / "trainers.md",
        replace={"1_000_000": "256"},
        background={"edge-pulse watch": "published model_1000.pt as version 1"},
        after={"edge-pulse watch": page.stop},
    )
    assert page.names["callback"].receipt.version > 1


def test_the_guide_to_the_action_budget_works(page, broker, fleet):
    publisher = Publisher(fleet, broker.url)  # the page closes it
    page.names |= {"publisher": publisher, "actor": network(), "observations": torch.randn(2048, 4)}
    page.run(GUIDES / "action-budget.md")
    assert publisher.latest.version == 1 and page.names["budget"].error <= 0.01


def test_the_example_robot_runs_what_the_learner_published(page, broker, tmp_path):
    guide = GUIDES / "your-robot.md"
    robot = guide.read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    (tmp_path / "my_robot.py").write_text(robot)
    page.run(GUIDES / "training.md", replace={"--steps 500000": "--steps 2048"})
    with Publisher("fleet", broker.url):
        page.run(
            guide,
            replace={"my_robot:Arm": "my_robot:Arm --robot-id HalfCheetah"},
            background={"edge-pulse agent": "activated version 2"},
            before={"--share-observations": page.stop},
        )


def test_the_guide_to_runtimes_hands_files_over(page, broker, tmp_path):
    (tmp_path / "exported").mkdir()
    (tmp_path / "exported/deploy.yaml").write_text("rate: 50\n")
    (tmp_path / "reload.sh").write_text("#!/bin/sh\necho $EDGE_PULSE_RELEASE_VERSION > reloaded\n")
    (tmp_path / "reload.sh").chmod(0o755)
    with Publisher("fleet", broker.url):
        page.run(
            GUIDES / "runtimes.md",
            skip={
                "pip install": "the tests' environment has the packages",
                "my_robot:Arm": "tests/device runs ONNX models",
            },
            background={"--on-update": "activated version 1"},
        )
    assert (tmp_path / "reloaded").read_text() == "1\n"
    assert (tmp_path / "robot-1/current/deploy.yaml").read_text() == "rate: 50\n"
