import socket

import pytest


@pytest.fixture
def no_broker():
    """The URL of a loopback port that is ours and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"mqtt://127.0.0.1:{bound.getsockname()[1]}"
