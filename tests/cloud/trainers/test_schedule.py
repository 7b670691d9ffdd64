import subprocess
import sys

import pytest

from edge_pulse import Publisher, Subscriber

# Large enough for the codec to want threads, which Python refuses to start at exit.
TRAINER = """
import sys
sys.modules["torch"] = None
import numpy as np
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.training.adapter import Adapter

callback = Adapter(*sys.argv[1:3], every_s=3600)
for step in 1, 2:
    actor = Actor({name: np.full(2**21, step, np.float32) for name in "ab"}, None, "a test")
    callback._schedule.offer(lambda: callback._release(actor, None, step), step)
input()
"""


@pytest.mark.parametrize(("ending", "last"), [("", 2), ("raise KeyboardInterrupt", 1)])
def test_exit_publishes_the_last_policy_unless_it_may_be_half_updated(
    ending, last, fleet, broker, enroll
):
    command = [sys.executable, "-c", TRAINER + ending, str(fleet), broker.url]
    with (
        Subscriber(enroll("robot"), broker.url) as robot,
        subprocess.Popen(command, stdin=subprocess.PIPE) as trainer,
    ):
        assert robot.wait(0, timeout=60)
        trainer.communicate(b"\n", timeout=60)
        assert robot.wait(last - 1, timeout=60).weights["a"][0] == last
    with Publisher(fleet, broker.url) as publisher:
        assert publisher.latest.version == last
