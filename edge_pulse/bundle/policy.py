"""The declarative description of a policy, shipped in a release as `policy.json`."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Annotated

import msgspec

from edge_pulse.bundle.versioned_json import parse_versioned
from edge_pulse.errors import EdgePulseError

POLICY_FILE = "policy.json"
POLICY_FORMAT = 1
ONNX_FORMAT = 2
RECURRENT_FORMAT = 3
MAX_STEPS = 1024

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Step(msgspec.Struct, frozen=True, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    """One operation on the vector. String fields name tensors of the release."""


class Normalize(_Step, frozen=True):
    """`(x - mean) / sqrt(var + epsilon)`."""

    mean: str
    var: str
    epsilon: float = 1e-8


class Standardize(_Step, frozen=True):
    """`(x - mean) / (std + epsilon)`."""

    mean: str
    std: str
    epsilon: float = 0.0


class Linear(_Step, frozen=True):
    """`weight @ x + bias`, with the weight laid out as in torch: (outputs, inputs)."""

    weight: str
    bias: str | None = None


class Recurrent(_Step, frozen=True):
    """One layer that keeps state from step to step, with its tensors laid out as in torch."""

    weight_ih: str
    weight_hh: str
    bias_ih: str | None = None
    bias_hh: str | None = None


class Lstm(Recurrent, frozen=True):
    """As `torch.nn.LSTMCell`."""


class Gru(Recurrent, frozen=True):
    """As `torch.nn.GRUCell`."""


class Clip(_Step, frozen=True):
    """Limits each element. A limit is one number, or the name of a tensor with one per element."""

    low: float | str
    high: float | str


class Rescale(_Step, frozen=True):
    """Maps -1 to `low` and 1 to `high`, and stays between them. Limits are as for `Clip`."""

    low: float | str
    high: float | str


class First(_Step, frozen=True):
    """Keeps the first `count` elements."""

    count: _Size


class Tanh(_Step, frozen=True):
    """`tanh(x)`."""


class Relu(_Step, frozen=True):
    """`max(x, 0)`."""


class Elu(_Step, frozen=True):
    """`x` where positive, else `exp(x) - 1`."""


class Selu(_Step, frozen=True):
    """The scaled ELU, with torch's constants."""


class LeakyRelu(_Step, frozen=True, tag="leaky_relu"):
    """`x` where positive, else `0.01 * x`."""


class Sigmoid(_Step, frozen=True):
    """`1 / (1 + exp(-x))`."""


class Softplus(_Step, frozen=True):
    """`log(1 + exp(x))`."""


class Silu(_Step, frozen=True):
    """`x * sigmoid(x)`, also called swish."""


class Mish(_Step, frozen=True):
    """`x * tanh(softplus(x))`."""


class Gelu(_Step, frozen=True):
    """`x * (1 + erf(x / sqrt(2))) / 2`, not the tanh approximation."""


Activation = Tanh | Relu | Elu | Selu | LeakyRelu | Sigmoid | Softplus | Silu | Mish | Gelu
Step = Normalize | Standardize | Linear | Lstm | Gru | Clip | Rescale | First | Activation


class PolicyDescription(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Steps that turn one observation into one action."""

    observation_size: _Size
    action_size: _Size
    steps: Annotated[tuple[Step, ...], msgspec.Meta(max_length=MAX_STEPS)]
    format: int = POLICY_FORMAT

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(step, Recurrent) for step in self.steps)

    def to_json(self) -> bytes:
        """In the oldest format that holds its steps, so that the most agents can run it."""
        needed = RECURRENT_FORMAT if self.is_recurrent else self.format
        return msgspec.json.encode(msgspec.structs.replace(self, format=needed))


class OnnxDescription(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which output of the release's ONNX model is the action.

    It is a format of policy.json so that an agent which would ignore it rejects the release.
    """

    action_output: str
    format: int = ONNX_FORMAT

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


_WITH_STEPS = {POLICY_FORMAT: PolicyDescription, RECURRENT_FORMAT: PolicyDescription}


def parse_description(text: bytes) -> PolicyDescription | OnnxDescription:
    """Read a `policy.json`. Unknown fields are refused, since ignoring one could change actions."""
    kinds: dict[int, type[PolicyDescription | OnnxDescription]]
    kinds = {**_WITH_STEPS, ONNX_FORMAT: OnnxDescription}
    description = parse_versioned(kinds, text, POLICY_FILE)
    return description if isinstance(description, OnnxDescription) else _checked(description)


def parse_policy(text: bytes) -> PolicyDescription:
    """Read a `policy.json` that must have steps."""
    return _checked(parse_versioned(_WITH_STEPS, text, POLICY_FILE))


def _checked(description: PolicyDescription) -> PolicyDescription:
    if description.is_recurrent and description.format != RECURRENT_FORMAT:
        raise EdgePulseError(
            f'{POLICY_FILE} has an lstm or gru step; give it "format": {RECURRENT_FORMAT}'
        )
    return description


def onnx_files(files: Iterable[str]) -> list[str]:
    return sorted(name for name in files if name.lower().endswith(".onnx"))


def onnx_file(files: Iterable[str]) -> str:
    """The model that an agent runs."""
    return _one_of(onnx_files(files), "ONNX", "policy.onnx")


def torchscript_files(files: Mapping[str, bytes]) -> list[str]:
    """Found by content, since checkpoints have the same suffixes."""
    return sorted(name for name, data in files.items() if _is_torchscript(data))


def torchscript_file(files: Mapping[str, bytes]) -> str:
    """The program that an agent runs."""
    return _one_of(torchscript_files(files), "TorchScript", "policy.pt")


def _is_torchscript(data: bytes) -> bool:
    try:
        entries = zipfile.ZipFile(io.BytesIO(data)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False
    return any(entry.partition("/")[2] == "constants.pkl" for entry in entries)


def _one_of(names: list[str], kind: str, usual_name: str) -> str:
    usual = [name for name in names if PurePosixPath(name).name.lower() == usual_name]
    if len(usual or names) != 1:
        raise EdgePulseError(
            f"the release has {len(names)} {kind} files ({', '.join(names) or 'none'}); "
            f"publish one, or name only the one to run {usual_name}"
        )
    return (usual or names)[0]
