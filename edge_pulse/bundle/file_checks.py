"""What no release should hold among its files, whichever program is to read them."""

from collections.abc import Mapping

from edge_pulse.bundle.gates import GATES_FILE, parse_gates, require_no_nan
from edge_pulse.bundle.private_keys import holds_private_key
from edge_pulse.errors import EdgePulseError


def check_files(files: Mapping[str, bytes]) -> None:
    """Refuse a private key, and whatever every agent would reject.

    A program may ship a mask of infinities, or a policy.json of its own for its own runtime.
    """
    files = {name: bytes(data) for name, data in files.items()}
    for name, data in files.items():
        if holds_private_key(data):
            raise EdgePulseError(
                f"{name} holds a private key, which must not go out to the fleet; keep keys "
                "outside what you publish"
            )
    if GATES_FILE in files:
        parse_gates(files[GATES_FILE])
    require_no_nan({}, files)
