"""The declarative description of a policy, shipped in a release as `policy.json`."""

from typing import Annotated

import msgspec

from edge_pulse.errors import EdgePulseError

POLICY_FILE = "policy.json"
POLICY_FORMAT = 1
MAX_STEPS = 1024

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Step(msgspec.Struct, frozen=True, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    """One operation on the vector. String fields name tensors of the release."""


class Normalize(_Step, frozen=True):
    """`(x - mean) / sqrt(var + epsilon)`."""

    mean: str
    var: str
    epsilon: float = 1e-8


class Linear(_Step, frozen=True):
    """`weight @ x + bias`, with the weight laid out as in torch: (outputs, inputs)."""

    weight: str
    bias: str | None = None


class Clip(_Step, frozen=True):
    """Limits each element. A limit is one number, or the name of a tensor with one per element."""

    low: float | str
    high: float | str


class Tanh(_Step, frozen=True):
    """`tanh(x)`."""


class Relu(_Step, frozen=True):
    """`max(x, 0)`."""


class Elu(_Step, frozen=True):
    """`x` where positive, else `exp(x) - 1`."""


Step = Normalize | Linear | Clip | Tanh | Relu | Elu


class PolicyDescription(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Steps that turn one observation into one action."""

    observation_size: _Size
    action_size: _Size
    steps: Annotated[tuple[Step, ...], msgspec.Meta(max_length=MAX_STEPS)]
    format: int = POLICY_FORMAT

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


class _FormatOnly(msgspec.Struct):
    format: int = POLICY_FORMAT


def parse_policy(text: bytes) -> PolicyDescription:
    """Read a `policy.json`. Unknown fields are refused, since ignoring one could change actions."""
    try:
        json = text.decode("utf-8-sig")
        found = msgspec.json.decode(json, type=_FormatOnly).format
        if found != POLICY_FORMAT:
            raise EdgePulseError(
                f"{POLICY_FILE} has format {found} and this edge-pulse reads {POLICY_FORMAT}; "
                "upgrade edge-pulse on the device"
            )
        return msgspec.json.decode(json, type=PolicyDescription)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EdgePulseError(f"{POLICY_FILE} is invalid: {error}; see docs/agent.md") from error
