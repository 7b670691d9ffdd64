"""Names the tensors in whatever a trainer holds: a mapping, a model, or a nested tree.

No framework is imported here. Whoever has one of its objects has imported it.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from edge_pulse.codec.tensors import MAX_TENSORS, TensorSet, is_instance
from edge_pulse.errors import EdgePulseError

_MOST_DEPTH = 64
_UNNAMED = re.compile(r"variable(_\d+)?")


def named_tensors(weights: object) -> Mapping[str, Any]:
    """Return each leaf under its path, joined by dots. A flat mapping is returned as it is."""
    if isinstance(weights, TensorSet):
        return weights
    if isinstance(weights, Mapping) and not any(map(is_tree, weights.values())):
        return weights
    if not is_tree(weights):
        raise EdgePulseError(
            f"got a {type(weights).__name__} for a set of tensors; pass a mapping of names to "
            "tensors, a nested tree of them, or a torch or Keras model"
        )
    named: dict[str, Any] = {}
    for path, leaf in _leaves(weights, ()):
        if (name := ".".join(path)) in named:
            raise EdgePulseError(f"two tensors would both be named {name!r}; rename one")
        if len(named) == MAX_TENSORS:
            raise EdgePulseError(f"there are over {MAX_TENSORS} tensors; join some")
        named[name] = np.asarray(leaf) if isinstance(leaf, Number) else leaf
    return named


def is_tree(node: object) -> bool:
    return _children(node) is not None


def keras_layers(node: Any) -> Iterator[Any]:
    """The outermost ones in a tree that `named_tensors` accepts."""
    if is_instance(node, "keras", "Layer"):
        yield node
    elif is_instance(node, "tensorflow", "Module"):
        yield from node._flatten(predicate=lambda value: is_instance(value, "keras", "Layer"))
    else:
        for _, child in _children(node) or ():
            yield from keras_layers(child)


def name_of(jax_path: Iterable[Any]) -> str:
    """Each kind of JAX's keys has one of these attributes."""
    kinds = "key", "name", "idx"
    return ".".join(
        str(next((getattr(key, kind) for kind in kinds if hasattr(key, kind)), key))
        for key in jax_path
    )


def _leaves(node: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if len(path) > _MOST_DEPTH:
        raise EdgePulseError(f"{path[0]!r} is over {_MOST_DEPTH} levels deep, or contains itself")
    if (children := _children(node)) is None:
        yield path, node
    for key, child in children or ():
        if child is not None:  # an empty branch, as in JAX
            yield from _leaves(child, (*path, str(key)))


def _children(node: Any) -> Iterable[tuple[object, object]] | None:
    """None for a leaf."""
    if isinstance(node, np.ndarray | np.generic):
        return None
    if is_instance(node, "keras", "Layer"):  # before torch, since it may be a torch module too
        if not (node.built or node.weights):
            raise EdgePulseError(
                f"the Keras model {node.name!r} has no weights yet; build it, or call it once"
            )
        return _keras_weights(node.weights)
    if is_instance(node, "torch.nn", "Module"):
        node = node.state_dict()
    if isinstance(node, Mapping):
        return node.items()
    if is_instance(node, "tensorflow", "Module"):
        # Its `variables` lack those of Keras 3.
        layers = [(f"keras_{place}", layer) for place, layer in enumerate(keras_layers(node))]
        return [*enumerate(node.variables), *((name, x) for name, x in layers if x.weights)]
    if isinstance(node, tuple) and (fields := getattr(node, "_fields", None)):
        return zip(fields, node, strict=True)
    if isinstance(node, list | tuple):
        # A list of numbers was meant as one tensor, and is refused as that.
        return None if node and all(isinstance(x, Number) for x in node) else enumerate(node)
    if node is None or (trees := sys.modules.get("jax.tree_util")) is None:
        return None
    found, _ = trees.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    is_leaf = len(found) == 1 and found[0][1] is node
    return None if is_leaf else [(name_of(path), child) for path, child in found]


def _keras_weights(variables: Sequence[Any]) -> Iterator[tuple[str, object]]:
    """Keras numbers its layers across a process, so they are numbered afresh within the model."""
    counts: Counter[str] = Counter()
    layers: list[tuple[str, dict[str, object]]] = []
    for variable in variables:
        owner, _, name = variable.path.rpartition("/")
        if not layers or owner != layers[-1][0] or name in layers[-1][1]:
            layers.append((owner, {}))
        layers[-1][1][name] = variable
    for owner, owned in layers:
        stem = re.sub(r"_\d+$", "", owner.rpartition("/")[2]) or "layer"
        layer = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        # Variables without names go in order of creation, since Keras lists frozen ones last.
        unnamed = sorted(filter(_UNNAMED.fullmatch, owned), key=lambda name: (len(name), name))
        renamed = {name: f"variable_{place}" for place, name in enumerate(unnamed)}
        for name, variable in owned.items():
            yield f"{layer}.{renamed.get(name, name)}", variable
