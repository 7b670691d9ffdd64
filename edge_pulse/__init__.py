"""Signed, lossless weight patches over MQTT for robots on bad networks.

These names are the library's public interface; its modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.bundle.loading import load_into
from edge_pulse.bundle.release import Release
from edge_pulse.codec import apply_patch, encode_patch
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import Broker
from edge_pulse.subscribing.subscriber import Subscriber

# Loaded on first use, so that a device loads neither publishing code nor SQLite.
_PUBLISHING = {
    "Delivery": "publisher",
    "Publisher": "publisher",
    "Receipt": "publisher",
    "Upload": "uploads",
    "Uploads": "uploads",
}

if TYPE_CHECKING:
    from edge_pulse.protocol.publisher.roll_call import Delivery
    from edge_pulse.publishing.publisher import Publisher, Receipt
    from edge_pulse.publishing.uploads import Upload, Uploads
else:

    def __getattr__(name: str) -> object:
        if name not in _PUBLISHING:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"edge_pulse.publishing.{_PUBLISHING[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_PUBLISHING})


__all__ = [
    "Broker",
    "Delivery",
    "EdgePulseError",
    "Gates",
    "Publisher",
    "Receipt",
    "Release",
    "Subscriber",
    "Upload",
    "Uploads",
    "apply_patch",
    "check_release",
    "encode_patch",
    "load_into",
]
