"""What a learner asks of robots that explore, shipped in a release as `exploration.json`."""

import math
from typing import Annotated

import msgspec

from edge_pulse.bundle.versioned_json import parse_versioned

EXPLORATION_FILE = "exploration.json"
EXPLORATION_FORMAT = 1
MAX_SEGMENT_STEPS = 2**16
LEAST_STD, MOST_STD = 1e-6, 1e6

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Lockstep(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """With the robot's name, these seed the one segment that it gives for this release."""

    seed: _Count
    update: _Count


class Exploration(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Gaussian noise of deviation `std` is added to each action, before the policy's last clip."""

    std: tuple[Annotated[float, msgspec.Meta(ge=LEAST_STD, le=MOST_STD)], ...]
    segment_steps: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEGMENT_STEPS)]
    lockstep: Lockstep | None = None
    format: int = EXPLORATION_FORMAT

    @property
    def peak_log_prob(self) -> float:
        """The log-density of an action with no noise."""
        return -sum(math.log(std * math.sqrt(2 * math.pi)) for std in self.std)

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


def parse_exploration(text: bytes) -> Exploration:
    return parse_versioned({EXPLORATION_FORMAT: Exploration}, text, EXPLORATION_FILE)
