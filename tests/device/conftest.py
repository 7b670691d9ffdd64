import itertools
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from edge_pulse import Publisher
from edge_pulse.bundle.policy import Linear, PolicyDescription
from support.commands import Command

ROBOTS = Path(__file__).parent / "robots"


class AgentProcess(Command):
    """`edge-pulse agent`, started in the folder of the test robots, which it must find itself."""

    def __init__(self, arguments, folder, python_options):
        folder.mkdir()
        self.folder = folder
        env = os.environ | {"TRACE_FOLDER": str(folder)}
        super().__init__(["agent", *arguments], folder, python_options, cwd=ROBOTS, env=env)

    def calls(self, name=None):
        path = self.folder / "calls.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [call for call in map(json.loads, lines) if name in (call["call"], None)]

    def next_stats(self, skip=1):
        """A stats event that was made after this call."""
        seen = len(self.events("stats"))
        self.wait(lambda: len(self.events("stats")) > seen + skip)
        return self.events("stats")[-1]

    def next_steps(self, count=10):
        """Steps whose actions were computed after this call."""
        first = len(self.calls("step")) + 1
        self.wait(lambda: len(self.calls("step")) >= first + count)
        return self.calls("step")[first : first + count]

    def end_episode(self):
        seen = len(self.events("episode"))
        (self.folder / "end_episode").touch()
        self.wait(lambda: len(self.events("episode")) > seen)
        return self.events("episode")[seen]


@pytest.fixture
def device(enroll):
    return enroll("robot-1")


@pytest.fixture
def publisher(fleet, broker):
    with Publisher(fleet, broker=broker.url) as publisher:
        yield publisher


@pytest.fixture
def reported(fleet):
    def first_value(query):
        with closing(sqlite3.connect(fleet / "reports.sqlite")) as sql:
            return (sql.execute(query).fetchone() or [None])[0]

    return first_value


@pytest.fixture
def start_agent(device, broker, tmp_path):
    agents, numbers = [], itertools.count()

    def start(*options, as_json=True, python_options=()):
        arguments = ["--identity", str(device), "--broker", broker.url, "--stats-every", "0.1"]
        arguments += ["--json", *options] if as_json else options
        folder = tmp_path / f"agent-{next(numbers)}"
        agents.append(AgentProcess(arguments, folder, python_options))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()


@pytest.fixture
def publish_constant():
    """Publishes a policy whose six actions are all `value`."""

    def publish(publisher, value, inputs=17, gates=None):
        tensors = {"w": np.zeros((6, inputs), np.float32), "b": np.full(6, value, np.float32)}
        description = PolicyDescription(inputs, 6, (Linear("w", "b"),))
        files = {"policy.json": description.to_json()}
        if gates:
            files["gates.json"] = gates.to_json()
        return publisher.publish(tensors, files=files)

    return publish
