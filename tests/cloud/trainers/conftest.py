import pytest

from support.commands import Command


@pytest.fixture
def start(tmp_path):
    commands = []

    def started(*arguments):
        commands.append(Command(arguments, tmp_path))
        return commands[-1]

    yield started
    for command in commands:
        command.kill()


@pytest.fixture
def one_torch_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
