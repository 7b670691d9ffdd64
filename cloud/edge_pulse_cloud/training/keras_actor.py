"""Turns a Keras model that is a chain of plain layers into policy steps."""

from collections.abc import Iterator
from typing import Any

import keras

from edge_pulse.bundle.policy import Linear, Normalize, PolicyDescription, Step
from edge_pulse.codec import to_array
from edge_pulse.codec.trees import named_tensors
from edge_pulse_cloud.checkpoints.contents import Actor
from edge_pulse_cloud.checkpoints.layers import (
    CannotRunError,
    activation_steps,
    as_linear_weight,
    sizes_of,
    with_linear_weights,
)

_IDLE = "InputLayer", "Dropout", "GaussianNoise", "GaussianDropout", "Identity"
_ACTIVATIONS = "ELU", "ReLU"


def actor_of(model: Any) -> Actor:
    """The caller must check it against the model, whose layers may be wired in any way."""
    variables = named_tensors(model)
    weights = {name: to_array(name, variable) for name, variable in variables.items()}
    names = {id(variable): name for name, variable in variables.items()}
    try:
        if len(shapes := _input_shapes(model)) != 1 or len(shapes[0]) != 2:
            raise CannotRunError("it is not a Sequential or functional model of one vector")
        steps = tuple(_steps(model, names))
        layers = [step for step in steps if isinstance(step, Linear)]
        if not layers:
            raise CannotRunError("it has no Dense layer")
        turned = with_linear_weights(weights)
        sizes = sizes_of(turned, layers)
        if sizes[0] != shapes[0][1] or len(model.outputs) != 1:
            raise CannotRunError("its layers do not form one chain")
    except CannotRunError as reason:
        return Actor(weights, None, str(reason))
    return Actor(turned, PolicyDescription(sizes[0], sizes[-1], steps))


def _input_shapes(model: Any) -> list[tuple[int | None, ...]]:
    return [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or ()]


def _steps(layer: Any, names: dict[int, str]) -> Iterator[Step]:
    kind = type(layer).__name__
    if isinstance(layer, keras.Model):
        for inner in layer.layers:
            yield from _steps(inner, names)
    elif kind == "Dense" and len(layer.weights) == 1 + layer.use_bias:
        kernel, *bias = (names[id(variable)] for variable in layer.weights)
        yield Linear(as_linear_weight(kernel), *bias)
        yield from _activation(layer.activation)
    elif kind == "Normalization" and layer.weights:
        mean, variance = names[id(layer.adapt_mean)], names[id(layer.adapt_variance)]
        yield Normalize(mean, variance, keras.config.epsilon() ** 2)
    elif kind == "Activation":
        yield from _activation(layer.activation)
    elif kind in _ACTIVATIONS:
        yield from activation_steps(kind)
    elif kind not in _IDLE:
        raise CannotRunError(f"policy.json has no step for its {kind} layer {layer.name!r}")


def _activation(function: Any) -> tuple[Step, ...]:
    name = getattr(function, "__name__", type(function).__name__)
    return activation_steps("identity" if name == "linear" else name)
