"""Signed, lossless weight patches over MQTT for robots on bad networks.

These names are the library's public interface; its modules are private.
"""

from edge_pulse.bundle.gates import Gates, check_release
from edge_pulse.bundle.release import Release
from edge_pulse.bundle.torch_modules import load_into
from edge_pulse.codec import apply_patch, encode_patch
from edge_pulse.errors import EdgePulseError
from edge_pulse.mqtt.broker import Broker
from edge_pulse.publishing.publisher import Publisher, Receipt
from edge_pulse.publishing.uploads import Upload, Uploads
from edge_pulse.subscribing.subscriber import Subscriber

__all__ = [
    "Broker",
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
