import gc
import os
import socket

import pytest

from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse_sims.brokers import LocalBroker, find_mosquitto


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that was imported, and stop every thread


@pytest.fixture(scope="session")
def mosquitto_binary():
    if path := find_mosquitto():
        return path
    if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1":
        pytest.fail("Mosquitto is required here, and is not on PATH")
    pytest.skip("Mosquitto is not installed")


@pytest.fixture
def mosquitto(mosquitto_binary):
    with LocalBroker("mosquitto") as running:
        yield running


@pytest.fixture
def broker():
    with LocalBroker() as running:
        yield running


@pytest.fixture
def fleet(tmp_path):
    init_fleet(tmp_path / "fleet")
    return tmp_path / "fleet"


@pytest.fixture
def enroll(fleet, tmp_path):
    def enrolled(name):
        enroll_device(fleet, name, tmp_path / name)
        return tmp_path / name

    return enrolled


@pytest.fixture
def no_broker():
    """The URL of a loopback port that is ours and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"mqtt://127.0.0.1:{bound.getsockname()[1]}"
