"""Reads an ONNX file into nodes and constants, and runs the nodes in torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from torch import Tensor

from edge_pulse.containers.spans import MalformedError
from edge_pulse.containers.split import find_spans
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.rounding.onnx_operators import OPERATORS

REMEDY = (
    "publish it without --action-error, or round the torch module with ActionBudget and export that"
)


@dataclass(eq=False)
class Constant:
    name: str
    values: Tensor
    places: list[tuple[str, int]] = field(default_factory=list)  # each a file and an offset


@dataclass
class Node:
    operator: str
    inputs: list[str]  # an optional one that is left out is ""
    outputs: list[str]
    attributes: dict[str, Any]


class Graph:
    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        self.constants: dict[str, Constant] = {}
        # A tensor in a node has no name to find it by. Equal ones are one, so stay equal.
        self._known: dict[tuple[str, bytes], Constant] = {}
        self._places: dict[tuple[str, bytes], list[tuple[str, int]]] = defaultdict(list)
        self._external: dict[tuple[str | None, int], bytes] = {}
        try:
            for holder, span in find_spans(name, files[name]):
                if span.end > len(files.get(holder, b"")):
                    raise EdgePulseError(
                        f"its external data {span.location!r} is missing or cut short; "
                        "publish the folder that holds both"
                    )
                content = files.get(holder, b"")[span.offset : span.end]
                self._places[span.name, content].append((holder, span.offset))
                if content:
                    self._external[span.location, span.offset] = content
            self.model = onnx.load_model_from_string(files[name])  # it gains the external data
        except (MalformedError, DecodeError) as error:
            raise EdgePulseError("it is not a whole ONNX model; export it again") from error
        if self.model.functions:
            self.model = onnx.inliner.inline_local_functions(self.model)
        self.nodes = self._read(self.model.graph)
        del self._known, self._places, self._external

    def _read(self, graph: onnx.GraphProto) -> list[Node]:
        self.constants.update({t.name: self._constant(t) for t in graph.initializer})
        nodes = []
        for node in graph.node:
            attributes = {
                a.name: self._plain(onnx.helper.get_attribute_value(a)) for a in node.attribute
            }
            if node.op_type == "Constant":
                (value,) = attributes.values()
                is_tensor = isinstance(value, Constant)
                self.constants[node.output[0]] = (
                    value if is_tensor else Constant("", torch.tensor(value))
                )
                continue
            attributes = {
                k: v.values if isinstance(v, Constant) else v for k, v in attributes.items()
            }
            if node.op_type == "Split":
                attributes["num_outputs"] = len(node.output)
            operator = f"{node.domain}.{node.op_type}".removeprefix("ai.onnx.").lstrip(".")
            nodes.append(Node(operator, list(node.input), list(node.output), attributes))
        return nodes

    def _plain(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return self._constant(value)
        if isinstance(value, onnx.GraphProto):
            return self._read(value), [output.name for output in value.output]
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _constant(self, tensor: onnx.TensorProto) -> Constant:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            tensor.raw_data = self._external.get(
                (entries["location"], int(entries.get("offset", 0))), b""
            )
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        try:
            array = np.array(onnx.numpy_helper.to_array(tensor))
            values = torch.from_numpy(array)
        except (TypeError, ValueError) as error:
            raise EdgePulseError(
                f"its tensor {tensor.name!r} is not one for torch ({error}); {REMEDY}"
            ) from error
        key = tensor.name, array.tobytes()
        known = self._known.setdefault(key, Constant(tensor.name, values, self._places[key]))
        if (known.values.shape, known.values.dtype) == (values.shape, values.dtype):
            return known
        known.places = []  # to write one would change the other
        return Constant(tensor.name, values)


def branches(node: Node) -> list[tuple[list[Node], list[str]]]:
    """The nodes and the outputs of each graph inside a node."""
    return [value for value in node.attributes.values() if isinstance(value, tuple)]


def needed_for(outputs: Iterable[str], nodes: list[Node]) -> list[Node]:
    """The nodes that the outputs depend on. Refuses any that cannot be run."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.outputs)):
            needed.append(node)
            wanted.update(_reads(node))
    operators = {inner.operator for inner in flattened(needed)}
    if unknown := sorted(operators - {*OPERATORS, "If"}):
        if noisy := [
            name for name in unknown if name.startswith(("Random", "Multinomial", "Bernoulli"))
        ]:
            raise EdgePulseError(
                f"its actions are drawn at random ({noisy[0]}); export the deterministic policy"
            )
        raise EdgePulseError(f"the action budget has no operator {', '.join(unknown)}; {REMEDY}")
    return needed[::-1]


def flattened(nodes: list[Node]) -> list[Node]:
    """With the nodes inside each node before it."""
    return [
        found
        for node in nodes
        for found in (*(n for inner, _ in branches(node) for n in flattened(inner)), node)
    ]


def _reads(node: Node) -> set[str]:
    inner = flattened([node])
    return {name for n in inner for name in n.inputs}.union(
        *(outputs for n in inner for _, outputs in branches(n))
    )


def run(nodes: list[Node], outputs: list[str], values: dict[str, Tensor]) -> list[Tensor]:
    """`values` holds the inputs and the constants, and gains what the nodes compute."""
    for node in nodes:
        try:
            inputs = [values[name] if name else None for name in node.inputs]
            if node.operator == "If":  # exporters put one round a squeeze; it depends on shapes
                inner, names = node.attributes["then_branch" if inputs[0] else "else_branch"]
                results: Any = run(inner, names, values)
            else:
                results = OPERATORS[node.operator](*inputs, **node.attributes)
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise EdgePulseError(
                f"the action budget cannot run the {node.operator} that gives "
                f"{node.outputs[0]!r} ({error}); {REMEDY}"
            ) from error
        values.update(
            zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False)
        )
    return [values[name] for name in outputs]
