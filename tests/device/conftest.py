import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edge_pulse import Publisher
from edge_pulse.bundle.policy import Linear, PolicyDescription
from support.waiting import wait_until

ROBOTS = Path(__file__).parent / "robots"


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def whole_lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


class AgentProcess:
    """`edge-pulse agent`, started in the folder of the test robots."""

    def __init__(self, arguments, folder, python_options):
        folder.mkdir()
        self.folder = folder
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                # -P leaves it to the agent to make its working directory importable.
                [sys.executable, "-P", *python_options, "-m", "edge_pulse", "agent", *arguments],
                cwd=ROBOTS,
                env=os.environ | {"TRACE_FOLDER": str(folder)},
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def events(self, name=None, **fields):
        lines = whole_lines(self.folder / "stdout")
        events = [json.loads(line, parse_constant=refuse_constant) for line in lines]
        return [
            event
            for event in events
            if name in (event["event"], None) and fields.items() <= event.items()
        ]

    def calls(self, name=None):
        calls = [json.loads(line) for line in whole_lines(self.folder / "calls.jsonl")]
        return [call for call in calls if name in (call["call"], None)]

    def wait(self, condition):
        def met():
            ended = self.process.poll() is not None
            if condition():
                return True
            assert not ended, f"the agent ended:\n{self.stdout[-2000:]}\n{self.stderr[-2000:]}"
            return False

        wait_until(met, timeout_s=60)

    def wait_for(self, name, **fields):
        self.wait(lambda: self.events(name, **fields))
        return self.events(name, **fields)[0]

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

    def exit_code(self):
        return self.process.wait(60)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.exit_code()


@pytest.fixture
def device(enroll):
    return enroll("robot-1")


@pytest.fixture
def publisher(fleet, broker):
    with Publisher(fleet, broker=broker.url) as publisher:
        yield publisher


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
        agent.process.kill()
        agent.process.wait()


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
