"""Tells a graph's trained weights from its other constants by their use, and names them."""

import re
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from edge_pulse_cloud.rounding.onnx_graph import Constant, Graph, Node, flattened

# For each kind of layer, the names of its trained inputs by position.
_AFFINE = {1: "weight", 2: "bias"}
_FACTORS = {0: "weight", 1: "weight"}
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "biases"}
_LAYERS = {
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose", "PRelu", "RMSNormalization"), _AFFINE),
    **{f"{kind}Normalization": _AFFINE for kind in ("Batch", "Group", "Instance", "Layer")},
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _RECURRENT),
    **dict.fromkeys(("MatMul", "Einsum"), _FACTORS),
    "Gather": {0: "weight"},  # an embedding
}
# These pass a constant on to the node that shows what it is for.
_MOVES = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# After their first input come limits, fillings, exponents and sizes.
_SETTINGS = {"Clip", "Pad", "Pow", "Resize"}
_LIMITS = {"Max", "Min", "Where", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# A path in a torch module. The names that exporters make up hold a serial number.
_OWN_NAME = re.compile(r"(\w+\.)*[A-Za-z_]+(_l\d+(_reverse)?)?", re.ASCII)


@dataclass
class Weight:
    """A constant as the module holds it: a layer's has a row for each output, as in torch."""

    constant: Constant
    names: list[str]  # best first; the last is from its place in the graph
    is_trained: bool = False  # if not, it may still drift, as a normaliser does
    is_transposed: bool = False
    shape: tuple[int, ...] | None = None

    def from_graph(self, values: Tensor) -> Tensor:
        return values.T if self.is_transposed else values.reshape(self.shape or values.shape)

    def to_graph(self, values: Tensor) -> Tensor:
        return values.T if self.is_transposed else values.reshape(self.constant.values.shape)


def find_weights(graph: Graph) -> list[Weight]:
    """In order of use. Shapes, scalars, limits and masks of infinities are not among them."""
    sources = {name: [constant] for name, constant in graph.constants.items()}
    nodes = flattened(graph.nodes)
    weights: dict[Constant, Weight] = {}
    settings: set[Constant] = set()
    counts: Counter[str] = Counter()

    def numbered(kind: str) -> str:
        counts[kind] += 1
        return f"{kind.lower()}_{counts[kind] - 1}"

    for node in nodes:
        moved = node.inputs if node.operator == "Concat" else node.inputs[:1]
        is_lookup = node.operator == "Gather" and node.inputs[1] not in sources
        if node.operator in _MOVES and not is_lookup and all(name in sources for name in moved):
            sources.update(
                {out: [c for name in moved for c in sources[name]] for out in node.outputs}
            )
        roles = {
            name: role
            for position, role in _LAYERS.get(node.operator, {}).items()
            for name in node.inputs[position : position + 1]
            if name in sources and (node.operator != "Gather" or is_lookup)
        }
        if roles and node.operator in ("MatMul", "Einsum", "Conv") and "bias" not in roles.values():
            roles.update(dict.fromkeys(_added_to(node, nodes, sources), "bias"))
        if roles:
            place = numbered(node.operator)
            own = [c.name for name in roles for c in sources[name] if c not in weights]
            layers = [
                m[1] for name in own if (m := re.fullmatch(r"([\w.]+)[._](weight|bias)", name))
            ]
            for name, role in roles.items():
                for constant in sources[name]:
                    names = [f"{layer}.{role}" for layer in layers[:1]] or _own_name(constant)
                    weight = Weight(constant, [*names, f"{place}.{role}"], _looks_trained(constant))
                    if name in graph.constants:
                        _arrange(weight, node, name, role)
                    weights.setdefault(constant, weight)
        for position, name in enumerate(node.inputs):
            if node.operator in _LIMITS or (position and node.operator in _SETTINGS):
                settings.update(sources.get(name, ()))
            elif name not in roles and node.outputs[0] not in sources:
                for constant in sources.get(name, ()):
                    if (
                        constant not in weights
                        and constant.values.numel() > 1
                        and _is_roundable(constant)
                    ):
                        place = f"{numbered(node.operator)}_constant"
                        weights[constant] = Weight(constant, [*_own_name(constant), place])
    return [w for c, w in weights.items() if c not in settings and _is_roundable(c)]


def _own_name(constant: Constant) -> list[str]:
    return [constant.name] if _OWN_NAME.fullmatch(constant.name) else []


def _is_roundable(constant: Constant) -> bool:
    values = constant.values
    return bool(
        constant.places
        and values.numel()
        and values.is_floating_point()
        and values.isfinite().all()
    )


def _looks_trained(constant: Constant) -> bool:
    """A matrix of whole numbers reorders or selects joints."""
    return not constant.values.equal(constant.values.round())


def _added_to(node: Node, nodes: list[Node], sources: dict[str, list[Constant]]) -> list[str]:
    """The vector that is added to a node's result, if there is one."""
    return [
        name
        for user in nodes
        if user.operator == "Add" and node.outputs[0] in user.inputs
        for name in user.inputs
        if name in sources and all(c.values.squeeze().ndim == 1 for c in sources[name])
    ][:1]


def _arrange(weight: Weight, node: Node, name: str, role: str) -> None:
    shape = weight.constant.values.shape
    if role in ("bias", "biases"):
        weight.shape = (-1,)
    elif role != "weight":
        weight.shape = (-1, shape[-1])
    elif node.operator in ("MatMul", "Gemm") and len(shape) == 2 and name == node.inputs[1]:
        weight.is_transposed = not node.attributes.get("transB")
