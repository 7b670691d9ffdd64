import subprocess
import sys

import pytest

NOT_ON_A_DEVICE = (
    *("sqlite3", "torch", "edge_pulse_cloud", "edge_pulse.catalogue", "edge_pulse.publishing"),
    *("edge_pulse.rollouts", "edge_pulse.protocol.publisher", "edge_pulse.keys.rotation"),
)


def loaded_by(code):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True).split()
    return {name for name in NOT_ON_A_DEVICE if name in modules}


@pytest.mark.parametrize(
    "code",
    [
        "from edge_pulse import Subscriber, check_release, load_into",
        "import edge_pulse.cli.main, edge_pulse.cli.keygen, edge_pulse_device.command",
    ],
)
def test_a_device_loads_no_publishing_code(code):
    assert loaded_by(code) == set()


def test_the_publishers_names_are_still_in_the_package():
    code = "from edge_pulse import *; import edge_pulse; assert 'Publisher' in dir(edge_pulse)"
    assert "sqlite3" in loaded_by(code)
