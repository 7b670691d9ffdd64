import numpy as np
import pytest

from edge_pulse import Publisher
from edge_pulse.cli.main import main
from edge_pulse_cloud.dashboard import server
from edge_pulse_cloud.dashboard.address import Address
from edge_pulse_cloud.dashboard.server import Dashboard
from edge_pulse_cloud.status.view import FleetView


@pytest.fixture
def publish(fleet, no_broker):
    """Stores releases, and leaves nobody serving."""

    def published(*values, channel="default", **options):
        with Publisher(fleet, no_broker, channel, **options) as publisher:
            return [publisher.publish({"w": np.full(1000, v, np.float32)}) for v in values]

    return published


@pytest.fixture
def command(fleet, capsys):
    def output_of(*arguments):
        capsys.readouterr()
        assert main([*arguments, f"--fleet={fleet}"]) == 0
        return capsys.readouterr().out

    return output_of


@pytest.fixture
def dashboard(fleet, monkeypatch):
    monkeypatch.setattr(server, "LEAST_AGE_S", 0.05)
    with Dashboard(FleetView(fleet), Address("127.0.0.1", 0)) as running:
        yield running
