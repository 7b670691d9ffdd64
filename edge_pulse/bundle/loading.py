"""Loads a release into what a framework holds: a model, its variables, or a tree of arrays."""

import sys
from collections.abc import Mapping
from itertools import product
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from edge_pulse.bundle import torch_modules
from edge_pulse.bundle.release import Release
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import is_instance, to_array
from edge_pulse.codec.trees import is_tree, keras_layers, name_of, named_tensors
from edge_pulse.errors import EdgePulseError

_MOST_NAMES_SHOWN = 5
_Target = TypeVar("_Target")


def load_into(module: _Target, release: Release, *, strict: bool = True) -> _Target:
    """Copy the release's weights into `module` and return it, or raise and leave it as it was.

    It is a torch or Keras model, or TensorFlow variables. JAX arrays cannot change, so for a tree
    of those the result is a new tree. Each tensor keeps its dtype and device. Unless `strict`,
    either side may have further tensors. Call it from the thread that runs the module, or on a
    spare copy inside `prepare`.
    """
    if is_instance(module, "torch.nn", "Module") and not is_instance(module, "keras", "Layer"):
        targets, given = torch_modules.matched(module, release.weights)
        torch_modules.copy_into(targets, _fitting(targets, given, release, strict), release.version)
        return module
    targets = _targets_in(module)
    given = dict(_as_held(name, array, targets) for name, array in release.weights.items())
    arrays = {
        name: _converted(array, targets[name], f"{name} of version {release.version}")
        for name, array in _fitting(targets, given, release, strict).items()
    }
    if all(map(_is_variable, targets.values())):
        for name, array in arrays.items():
            targets[name].assign(array)
        for model in keras_layers(module):
            _refresh(model)
        return module
    trees = sys.modules["jax"].tree_util
    if hidden := arrays.keys() - {name_of(path) for path, _ in trees.tree_leaves_with_path(module)}:
        raise EdgePulseError(
            f"JAX cannot rebuild what holds {min(hidden)}; use dicts, lists or registered pytrees"
        )
    loaded: _Target = trees.tree_map_with_path(
        lambda path, leaf: _like(leaf, arrays[name]) if (name := name_of(path)) in arrays else leaf,
        module,
    )
    return loaded


def _refresh(model: Any) -> None:
    """Normalization computes with copies of its weights, which compiled functions copy again."""
    layers, is_stale = model._flatten_layers(), False
    for layer in layers:
        if is_instance(layer, "keras.layers", "Normalization") and layer.weights:
            before = _statistics(layer)
            layer.finalize_state()
            is_stale |= _statistics(layer) != before
    for layer, use in product(layers, ("predict", "test", "train")):
        if is_stale and getattr(layer, f"{use}_function", None):
            getattr(layer, f"make_{use}_function")(force=True)


def _statistics(layer: Any) -> list[bytes]:
    return [to_array(layer.name, copy).tobytes() for copy in (layer.mean, layer.variance)]


def _targets_in(module: object) -> Mapping[str, Any]:
    targets = named_tensors(module) if is_tree(module) else {}
    kinds = set(map(_is_variable, targets.values()))
    is_jax = any(is_instance(leaf, "jax", "Array") for leaf in targets.values())
    if kinds != {not is_jax}:
        raise EdgePulseError(
            "expected a torch module, a Keras model, TensorFlow variables or a tree of JAX "
            f"arrays, not {type(module).__name__}"
        )
    return targets


def _as_held(name: str, array: Array, targets: Mapping[str, Any]) -> tuple[str, Array]:
    """A policy.json has torch's layout, and Keras and Flax call its transpose a kernel."""
    kernel = name.removesuffix(".weight") + ".kernel"
    is_turned = array.ndim == 2 and name not in targets and kernel in targets
    return (kernel, array.T) if is_turned else (name, array)


def _is_variable(leaf: object) -> bool:
    return is_instance(leaf, "keras", "Variable") or is_instance(leaf, "tensorflow", "Variable")


def _fitting(
    targets: Mapping[str, Any], given: Mapping[str, Array], release: Release, strict: bool
) -> dict[str, Array]:
    shapes = {name: tuple(getattr(targets[name], "shape", ())) for name in targets if name in given}
    problems = [
        f"{name} is {given[name].shape} in the release and {shape} here"
        for name, shape in shapes.items()
        if given[name].shape != shape
    ]
    if strict or not shapes:
        problems += [f"the release lacks {name}" for name in targets if name not in given]
        problems += [f"the module lacks {name}" for name in given if name not in targets]
    if problems:
        more = ", and more" if len(problems) > _MOST_NAMES_SHOWN else ""
        raise EdgePulseError(
            f"version {release.version} does not fit the module: "
            f"{', '.join(problems[:_MOST_NAMES_SHOWN])}{more}; build the trainer's architecture, "
            "or pass strict=False if only some tensors are meant to match"
        )
    return {name: given[name] for name in shapes}


def _converted(array: Array, target: Any, what: str) -> Array:
    """Always a copy, since a framework may take the memory over and write to it."""
    held = target.dtype if hasattr(target, "dtype") else np.asarray(target).dtype
    dtype = str(getattr(held, "name", held))  # Keras has only the name
    if not hasattr(ml_dtypes, dtype) and dtype not in np.sctypeDict:
        raise EdgePulseError(f"{what} cannot go into a {dtype}; leave that out of the tree")
    with np.errstate(all="ignore"):
        converted = array.astype(getattr(ml_dtypes, dtype, dtype))
        if converted.dtype != array.dtype and (np.isfinite(array) > np.isfinite(converted)).any():
            raise EdgePulseError(
                f"{what} has values too large for {dtype}; keep that tensor in a wider dtype"
            )
        if converted.dtype.kind in "biu" and (converted != array).any():
            raise EdgePulseError(
                f"{what} has values that {dtype} cannot hold; use the trainer's dtype"
            )
    return converted


def _like(leaf: object, array: Array) -> object:
    if is_instance(leaf, "jax", "Array"):
        return sys.modules["jax"].device_put(array, getattr(leaf, "sharding", None))
    return array if isinstance(leaf, np.ndarray | np.generic) else array.item()
