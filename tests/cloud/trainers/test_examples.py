import re
import runpy
from concurrent.futures import Future
from threading import Thread

import pytest
import torch

from edge_pulse import Publisher
from support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_both(fleet, enroll, broker, one_torch_thread):
    def run(file, trainer, robot):
        example, device, result = runpy.run_path(str(EXAMPLES / file)), enroll("arm"), Future()

        def drive():
            try:
                result.set_result(example[robot](str(device), broker.url))
            except BaseException as error:
                result.set_exception(error)

        with Publisher(fleet, broker.url):  # as `serve` would, in case the robot connects late
            Thread(target=drive, daemon=True).start()
            trained = example[trainer](str(fleet), broker.url)
            running = result.result(timeout=90)
        torch.testing.assert_close(running.state_dict(), trained.state_dict(), rtol=0, atol=0)
        return trained

    return run


def test_the_torch_loop_ends_with_the_trainers_weights_on_the_robot(run_both, capsys):
    run_both("torch_loop.py", "trainer", "robot")
    assert "running version 20" in capsys.readouterr().out


def test_a_frozen_encoder_travels_once(run_both, capsys):
    policy = run_both("frozen_encoder.py", "learner", "actor")
    output = capsys.readouterr().out
    encoder_bytes, head_bytes = (
        sum(tensor.nbytes for tensor in part.state_dict().values())
        for part in (policy.encoder, policy.head)
    )
    first, *later = map(int, re.findall(r"version \d+: (\d+) bytes(?! so far)", output))
    assert len(later) == 9 and max(later) < head_bytes < encoder_bytes / 50
    assert first > encoder_bytes / 2
