import os
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from edge_pulse import Publisher
from edge_pulse.cli.main import main
from edge_pulse.publishing.lease import lease_path, open_lease
from edge_pulse_cloud.dashboard import feed
from edge_pulse_cloud.dashboard.address import Address
from edge_pulse_cloud.dashboard.server import Dashboard
from edge_pulse_cloud.status.view import FleetView
from support.reporting import reports_of


@pytest.fixture
def publish(fleet, no_broker):
    """Stores releases, and leaves nobody serving."""

    def published(*values, channel="default", **options):
        with Publisher(fleet, no_broker, channel, **options) as publisher:
            return [publisher.publish({"w": np.full(1000, v, np.float32)}) for v in values]

    return published


@pytest.fixture
def served(fleet):
    """Makes a channel look as if a process had long been serving it, with a working broker."""

    def serve(channel="default"):
        lease = stack.enter_context(closing(open_lease(fleet, channel)))
        assert lease.acquire("1 mqtt://broker")
        os.utime(lease_path(fleet, channel), (time.time() + 10**6,) * 2)  # it never stalls
        with reports_of(fleet, channel, age_s=10**6) as reports:
            reports.record_link("1 mqtt://broker", is_connected=True)

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def command(fleet, capsys):
    def output_of(*arguments):
        capsys.readouterr()
        assert main([*arguments, f"--fleet={fleet}"]) == 0
        return capsys.readouterr().out

    return output_of


@pytest.fixture
def dashboard(fleet, monkeypatch):
    monkeypatch.setattr(feed, "LEAST_AGE_S", 0.05)
    with Dashboard(FleetView(fleet), Address("127.0.0.1", 0)) as running:
        yield running
