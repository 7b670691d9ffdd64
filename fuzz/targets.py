"""Every fuzz target, by name. Each is built from a scratch folder, and none needs atheris."""

from contextlib import suppress

from edge_pulse.errors import EdgePulseError
from fuzz import files, messages, patches, stores
from fuzz.samples import Target

TARGETS = {
    "patch": patches.patch,
    "wire": messages.wire,
    "receiver": messages.receiver,
    "sender": messages.sender,
    "gatherer": messages.gatherer,
    "intake": messages.intake,
    "submitter": messages.submitter,
    "segment": patches.segment,
    "observations": patches.observations,
    "records": stores.records,
    "keys": stores.keys,
    "catalogue": stores.catalogue,
    "release": stores.release,
    "policy": stores.policy,
    "containers": files.containers,
    "layout": files.layout,
}


def run_one(target: Target, data: bytes) -> None:
    """Any other exception is a finding."""
    with suppress(EdgePulseError):
        target.run(data)
