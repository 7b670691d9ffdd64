"""Turns a Keras model that is a chain of plain layers into policy steps."""

from collections.abc import Iterable, Iterator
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
_FRAMEWORKS = "keras.", "tensorflow.", "jax.", "torch."
# Generated observations might never reach the values at which other settings show.
_DEFAULTS: dict[str, dict[str, object]] = {
    "ELU": {"alpha": 1},
    "ReLU": {"max_value": None, "negative_slope": 0, "threshold": 0},
    "Normalization": {"invert": False},
}


def actor_of(model: Any) -> Actor:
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


def computes_in_16_bits(model: Any) -> bool:
    return any(layer.compute_dtype.endswith("16") for layer in model._flatten_layers())


def _input_shapes(model: Any) -> list[tuple[int | None, ...]]:
    return [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or ()]


def _chain(model: Any) -> list[Any]:
    """Its operations as they are called. `layers` lacks repeats, and those of `keras.ops`."""
    if type(model).call is keras.Sequential.call:
        return list(model.layers)
    if not isinstance(model, keras.Function) or not type(model).call.__module__.startswith(
        "keras."
    ):
        raise CannotRunError(f"its model {model.name!r} has a `call` of its own")
    operations, tensors = [], model.outputs
    while len(tensors) == 1 and tensors[0] is not model.inputs[0]:
        operation, call, _ = tensors[0]._keras_history
        operations.append(operation)
        tensors = operation._inbound_nodes[call].input_tensors
    if len(tensors) > 1:
        raise CannotRunError("its layers do not form one chain")
    return operations[::-1]


def _steps(layer: Any, names: dict[int, str]) -> Iterator[Step]:
    kind = type(layer).__name__
    is_stock = type(layer) is getattr(keras.layers, kind, None)
    if isinstance(layer, keras.Model):
        for inner in _chain(layer):
            yield from _steps(inner, names)
    elif not is_stock or any(
        getattr(layer, key) != v for key, v in _DEFAULTS.get(kind, {}).items()
    ):
        raise CannotRunError(f"policy.json has no step like its {kind} {layer.name!r}")
    elif kind == "Dense" and len(layer.weights) == 1 + layer.use_bias:
        kernel, *bias = (names[id(v)] for v in (layer.kernel, layer.bias) if v is not None)
        yield Linear(as_linear_weight(kernel), *bias)
        yield from _activation(layer.activation, names)
    elif kind == "Normalization" and layer.weights and len(layer.adapt_mean.shape) == 1:
        mean, variance = names[id(layer.adapt_mean)], names[id(layer.adapt_variance)]
        yield Normalize(mean, variance, keras.config.epsilon() ** 2)
    elif kind == "Activation":
        yield from _activation(layer.activation, names)
    elif kind in _ACTIVATIONS:
        yield from activation_steps(kind)
    elif kind not in _IDLE:
        raise CannotRunError(f"policy.json has no step for its {kind} layer {layer.name!r}")


def _activation(function: Any, names: dict[int, str]) -> Iterable[Step]:
    if isinstance(function, keras.Layer):
        return _steps(function, names)
    name = getattr(function, "__name__", type(function).__name__)
    # Keras's leaky_relu has another slope than torch's.
    if name == "leaky_relu" or not getattr(function, "__module__", "").startswith(_FRAMEWORKS):
        raise CannotRunError(f"policy.json has no step like its activation {name!r}")
    return activation_steps("identity" if name == "linear" else name)
