import json
import subprocess
import sys

import pytest

from support.waiting import wait_until


class Command:
    """An `edge-pulse` process."""

    def __init__(self, arguments, folder):
        self._stdout, self._stderr = (folder / f"{arguments[0]}.{end}" for end in ("out", "err"))
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            command = [sys.executable, "-m", "edge_pulse", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=stdout, stderr=stderr)

    @property
    def stderr(self):
        return self._stderr.read_text()

    def events(self, name, **fields):
        events = map(json.loads, self._stdout.read_text().split("\n")[:-1])
        return [e for e in events if e["event"] == name and fields.items() <= e.items()]

    def wait(self, condition):
        def met():
            has_ended = self.process.poll() is not None
            if condition():
                return True
            assert not has_ended, self.stderr
            return False

        wait_until(met, timeout_s=90)


@pytest.fixture
def start(tmp_path):
    commands = []

    def started(*arguments):
        commands.append(Command(arguments, tmp_path))
        return commands[-1]

    yield started
    for command in commands:
        command.process.kill()
        command.process.wait()


@pytest.fixture
def one_torch_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
