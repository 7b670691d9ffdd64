"""Turns the layers of a torch Sequential, LSTM or GRU into policy steps."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from edge_pulse.bundle import policy
from edge_pulse.bundle.policy import Gru, Linear, Lstm, Step
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError

# Keyed by torch's class names in lower case, and by rsl_rl's names.
_ACTIVATIONS: dict[str, tuple[Step, ...]] = {
    "celu": (policy.Elu(),),  # the same function at the default alpha
    "crelu": (policy.Elu(),),  # as rsl_rl means it from version 2.2 on
    "elu": (policy.Elu(),),
    "gelu": (policy.Gelu(),),
    "hardtanh": (policy.Clip(-1.0, 1.0),),
    "identity": (),
    "leakyrelu": (policy.LeakyRelu(),),
    "lrelu": (policy.LeakyRelu(),),
    "mish": (policy.Mish(),),
    "relu": (policy.Relu(),),
    "relu6": (policy.Clip(0.0, 6.0),),
    "selu": (policy.Selu(),),
    "sigmoid": (policy.Sigmoid(),),
    "silu": (policy.Silu(),),
    "softplus": (policy.Softplus(),),
    "swish": (policy.Silu(),),
    "tanh": (policy.Tanh(),),
}
ACTIVATION_NAMES = ", ".join(_ACTIVATIONS)


class CannotRunError(EdgePulseError):
    """policy.json cannot express an actor. The message is the reason."""


def activation_steps(name: str) -> tuple[Step, ...]:
    steps = _ACTIVATIONS.get(re.sub("[-_]", "", name.strip().lower()))
    if steps is None:
        raise CannotRunError(f"the activation {name!r} is not one of {ACTIVATION_NAMES}")
    return steps


def linear_at(tensors: Mapping[str, Array], layer: str) -> Linear:
    if f"{layer}.weight" not in tensors or tensors[f"{layer}.weight"].ndim != 2:
        raise CannotRunError(f"{layer!r} is not a linear layer")
    return Linear(f"{layer}.weight", f"{layer}.bias" if f"{layer}.bias" in tensors else None)


def as_linear_weight(name: str) -> str:
    return re.sub(r"\.kernel$", ".weight", name)


def with_linear_weights(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Keras and Flax keep a `kernel` as (inputs, outputs). `load_into` turns it back."""
    return {
        as_linear_weight(name): array.T if name.endswith(".kernel") else array
        for name, array in tensors.items()
    }


def linears_in(tensors: Mapping[str, Array], sequential: str) -> list[Linear]:
    """The layers at places 0, 2, 4 and so on. Callers must check that no tensor is left over."""
    layers: list[Linear] = []
    while f"{sequential}.{2 * len(layers)}.weight" in tensors:
        layers.append(linear_at(tensors, f"{sequential}.{2 * len(layers)}"))
    return layers


def cells_in(tensors: Mapping[str, Array], rnn: str) -> list[Lstm | Gru]:
    """The layers of a torch LSTM or GRU, which its number of gates tells apart."""
    cells: list[Lstm | Gru] = []
    while f"{rnn}.weight_ih_l{len(cells)}" in tensors:
        parts = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        ih, hh, *biases = (f"{rnn}.{part}_l{len(cells)}" for part in parts)
        is_whole = hh in tensors and tensors[ih].ndim == tensors[hh].ndim == 2
        rows, units = tensors[hh].shape if is_whole else (0, 0)
        if not rows or rows != len(tensors[ih]) or rows not in (3 * units, 4 * units):
            raise CannotRunError(f"{rnn!r} is not a plain LSTM or GRU")
        kind = Lstm if rows == 4 * units else Gru
        cells.append(kind(ih, hh, *(bias if bias in tensors else None for bias in biases)))
    return cells


def chained(layers: Sequence[Linear], activation: Sequence[Step]) -> list[Step]:
    """The layers, with the activation between them and not after the last."""
    return [*(step for layer in layers[:-1] for step in (layer, *activation)), layers[-1]]


def sizes_of(tensors: Mapping[str, Array], layers: Sequence[Linear | Lstm | Gru]) -> list[int]:
    """The number of inputs, and then each layer's number of outputs."""
    sizes: list[int] = []
    for layer in layers:
        name = layer.weight if isinstance(layer, Linear) else layer.weight_ih
        outputs, inputs = tensors[name].shape
        sizes = sizes or [inputs]
        if inputs != sizes[-1]:
            raise CannotRunError(f"{name!r} takes {inputs} values and follows {sizes[-1]}")
        sizes.append(outputs if isinstance(layer, Linear) else tensors[layer.weight_hh].shape[1])
    return sizes


def tensors_named_by(steps: Sequence[Step]) -> list[str]:
    values = (value for step in steps for value in msgspec.structs.astuple(step))
    return [value for value in values if isinstance(value, str)]
