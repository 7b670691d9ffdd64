"""Turns the steps of a `policy.json` into NumPy operations, in float32, and so checks them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_pulse.bundle.floats import all_finite
from edge_pulse.bundle.policy import (
    POLICY_FILE,
    Clip,
    Elu,
    First,
    Gelu,
    LeakyRelu,
    Linear,
    Lstm,
    Mish,
    Normalize,
    PolicyDescription,
    Recurrent,
    Relu,
    Rescale,
    Selu,
    Sigmoid,
    Silu,
    Softplus,
    Standardize,
    Step,
    Tanh,
)
from edge_pulse.errors import EdgePulseError

_Vector = NDArray[np.float32]
_Tensors = Mapping[str, NDArray[Any]]
Operation = Callable[[_Vector], _Vector]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _gelu(x: _Vector) -> _Vector:
    # NumPy has no erf.
    erf = np.fromiter(map(math.erf, (x * math.sqrt(0.5)).tolist()), np.float32, len(x))
    return x * (1 + erf) / 2


def _sigmoid(x: _Vector) -> _Vector:
    return np.asarray(1 / (1 + np.exp(-x)))


_ACTIVATIONS: dict[type[Step], Operation] = {
    Tanh: np.tanh,
    Relu: lambda x: np.maximum(x, 0),
    Elu: lambda x: np.where(x > 0, x, np.expm1(x)),
    Selu: lambda x: np.where(x > 0, _SELU_SCALE * x, _SELU_SCALE * _SELU_ALPHA * np.expm1(x)),
    LeakyRelu: lambda x: np.where(x > 0, x, 0.01 * x),
    Sigmoid: _sigmoid,
    Softplus: lambda x: np.logaddexp(x, 0),
    Silu: lambda x: x / (1 + np.exp(-x)),
    Mish: lambda x: x * np.tanh(np.logaddexp(x, 0)),
    Gelu: _gelu,
}


class Cell:
    """The operation of a recurrent step. `state` has its vectors: h, and for an LSTM also c."""

    def __init__(self, step: Recurrent, tensors: _Tensors, inputs: int) -> None:
        is_lstm = isinstance(step, Lstm)
        gates = 4 if is_lstm else 3
        self._from_input, rows = _linear(Linear(step.weight_ih, step.bias_ih), tensors, inputs)
        self.size = rows // gates
        shape = _float32(tensors, step.weight_hh).shape
        if rows % gates or shape != (rows, self.size):
            raise EdgePulseError(
                f"{step.weight_ih!r} has {rows} rows and {step.weight_hh!r} has shape {shape}; "
                f"for n units, {gates}n and ({gates}n, n) are needed"
            )
        self._from_state, _ = _linear(Linear(step.weight_hh, step.bias_hh), tensors, self.size)
        self.state = {name: np.zeros(self.size, np.float32) for name in ("hc" if is_lstm else "h")}

    def __call__(self, x: _Vector) -> _Vector:
        h = self.state["h"]
        new, old = (y.reshape(-1, self.size) for y in (self._from_input(x), self._from_state(h)))
        if "c" in self.state:
            gates = new + old
            admit, keep, _, show = _sigmoid(gates)
            c = keep * self.state["c"] + admit * np.tanh(gates[2])
            self.state = {"h": show * np.tanh(c), "c": c}
        else:
            recall, keep = _sigmoid(new[:2] + old[:2])
            self.state = {"h": (1 - keep) * np.tanh(new[2] + recall * old[2]) + keep * h}
        return self.state["h"].copy()


def operations_of(description: PolicyDescription, tensors: _Tensors) -> list[Operation]:
    """One for each step. Raises unless they take any observation to an action."""
    operations, size = [], description.observation_size
    for number, step in enumerate(description.steps, start=1):
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                operation, size = _build(step, tensors, size)
        except EdgePulseError as error:
            raise EdgePulseError(
                f"step {number} ({type(step).__name__.lower()}) of {POLICY_FILE}: {error}"
            ) from None
        operations.append(operation)
    if size != description.action_size:
        raise EdgePulseError(
            f"the steps of {POLICY_FILE} give {size} values, "
            f"and its action_size is {description.action_size}"
        )
    return operations


def _build(step: Step, tensors: _Tensors, size: int) -> tuple[Operation, int]:
    """The operation for a step that receives `size` values, and how many it gives."""
    match step:
        case Linear():
            return _linear(step, tensors, size)
        case Recurrent():
            cell = Cell(step, tensors, size)
            return cell, cell.size
        case Normalize():
            return _normalize(step, tensors, size), size
        case Clip():
            return _clip(step, tensors, size), size
        case Standardize():
            return _standardize(step, tensors, size), size
        case Rescale():
            return _rescale(step, tensors, size), size
        case First(count):
            if count > size:
                raise EdgePulseError(f"it keeps {count} values, and there are only {size}")
            return lambda x: x[:count], count
        case _:
            return _ACTIVATIONS[type(step)], size


def _linear(step: Linear, tensors: _Tensors, size: int) -> tuple[Operation, int]:
    weight = _finite(step.weight, _float32(tensors, step.weight))
    if weight.ndim != 2 or weight.shape[1] != size or not weight.size:
        raise EdgePulseError(
            f"{step.weight!r} has shape {weight.shape}, and (outputs, {size}) is needed here"
        )
    outputs = len(weight)
    # Not `weight @ x`: BLAS gives a large product to worker threads, which spin between ticks and
    # can be a whole time slice late. Row by row, it stays on this thread.
    rows = weight[:, np.newaxis]
    if step.bias is None:
        return lambda x: (rows @ x)[:, 0], outputs
    bias = _finite(step.bias, _vector(tensors, step.bias, outputs))
    return lambda x: (rows @ x)[:, 0] + bias, outputs


def _normalize(step: Normalize, tensors: _Tensors, size: int) -> Operation:
    mean = _finite(step.mean, _vector(tensors, step.mean, size))
    variance = _finite(step.var, _vector(tensors, step.var, size) + np.float32(step.epsilon))
    if not (variance > 0).all():
        raise EdgePulseError(f"{step.var!r} plus epsilon must be above zero everywhere")
    deviation = np.sqrt(variance)
    return lambda x: (x - mean) / deviation


def _standardize(step: Standardize, tensors: _Tensors, size: int) -> Operation:
    mean = _finite(step.mean, _vector(tensors, step.mean, size))
    deviation = _finite(step.std, _vector(tensors, step.std, size) + np.float32(step.epsilon))
    if not (deviation > 0).all():
        raise EdgePulseError(f"{step.std!r} plus epsilon must be above zero everywhere")
    return lambda x: (x - mean) / deviation


def _rescale(step: Rescale, tensors: _Tensors, size: int) -> Operation:
    low, high = _limit(tensors, step.low, size), _limit(tensors, step.high, size)
    half_range = (high - low) / 2
    if not np.all(np.isfinite(half_range) & (half_range >= 0)):
        raise EdgePulseError(f"{step.low!r} to {step.high!r} is not a finite range")
    # Rounding must not carry an action at its limit past it.
    return lambda x: np.minimum(np.maximum(low + (x + 1) * half_range, low), high)


def _limit(tensors: _Tensors, limit: float | str, size: int) -> _Vector:
    if isinstance(limit, str):
        return _vector(tensors, limit, size)
    return np.full(size, limit, np.float32)


def _clip(step: Clip, tensors: _Tensors, size: int) -> Operation:
    low, high = _limit(tensors, step.low, size), _limit(tensors, step.high, size)
    # An open limit is infinite. A NaN fails every comparison.
    if not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
        raise EdgePulseError(f"no finite value lies between {step.low!r} and {step.high!r}")
    return lambda x: np.minimum(np.maximum(x, low), high)


def _vector(tensors: _Tensors, name: str, size: int) -> _Vector:
    tensor = _float32(tensors, name)
    # Trainers often keep their statistics with a batch axis.
    if tensor.shape not in ((size,), (1, size)):
        raise EdgePulseError(f"{name!r} has shape {tensor.shape}, and ({size},) is needed here")
    return tensor.reshape(size)


def _float32(tensors: _Tensors, name: str) -> NDArray[np.float32]:
    if name not in tensors:
        raise EdgePulseError(f"the release has no tensor {name!r}")
    tensor = tensors[name]
    if tensor.dtype.kind != "f" and not tensor.dtype.name.startswith(("bfloat", "float8")):
        raise EdgePulseError(f"{name!r} is {tensor.dtype}, and a floating-point type is needed")
    # BLAS takes only aligned, contiguous memory; NumPy would copy or crawl on every call.
    return np.require(tensor, np.float32, ["C", "A"])


def _finite(name: str, tensor: NDArray[np.float32]) -> NDArray[np.float32]:
    if not all_finite(tensor):
        raise EdgePulseError(f"{name!r} holds a value that is not finite in float32")
    return tensor
