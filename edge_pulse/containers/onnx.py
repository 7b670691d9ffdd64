"""Finds the tensors of an ONNX model. The field numbers are those of onnx.proto."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from edge_pulse.containers.protobuf import OverrunError, fields, parts, read_varint
from edge_pulse.containers.spans import (
    BYTE,
    CutShortError,
    MalformedError,
    Span,
    is_shape,
    span_of,
)

_IR_VERSION_TAG, _MODEL_VERSION_TAG, _GRAPH_TAG = 0x08, 0x28, 0x3A
_TEXT_TAGS = 0x12, 0x1A, 0x22, 0x32  # producer, its version, domain, doc string
_MODEL_GRAPH, _MODEL_OPSET, _MODEL_FUNCTION = 7, 8, 25
_FUNCTION_NODE = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_OUTPUT = 1, 5, 12
_OUTPUT_NAME = 1
_NODE_INPUT, _NODE_ATTRIBUTE = 1, 5
_ATTRIBUTE_TENSORS, _ATTRIBUTE_GRAPHS = (5, 10), (6, 11)
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 13, 14
_DATA_FIELDS = 4, 9, 10  # packed float_data, raw_data, packed double_data
_KEY, _VALUE = 1, 2
_FIRST_IR_WITH_OPSETS = 3
_MAX_DEPTH = 32
_MAX_DIMS_BYTES = 640

_TYPES: dict[int, Any] = {
    1: "<f4",
    2: "u1",
    3: "i1",
    4: "<u2",
    5: "<i2",
    6: "<i4",
    7: "<i8",
    9: "u1",
    10: "<f2",
    11: "<f8",
    12: "<u4",
    13: "<u8",
    14: "<c8",
    15: "<c16",
    16: ml_dtypes.bfloat16,
}
_DTYPES = {code: np.dtype(name) for code, name in _TYPES.items()}


def resembles(data: bytes) -> bool:
    """ONNX has no magic number, but a model starts with its IR version, some text and a graph."""
    if len(data) < 2 or data[0] != _IR_VERSION_TAG or not 0 < data[1] < 64:
        return False
    at = 2
    try:
        for _ in range(len(_TEXT_TAGS) + 2):
            tag, at = read_varint(data, at, len(data))
            value, at = read_varint(data, at, len(data))
            if tag in _TEXT_TAGS:
                at += value
            elif tag != _MODEL_VERSION_TAG:
                return tag == _GRAPH_TAG and data[at : at + 1] in (b"\x0a", b"\x12")
    except MalformedError:
        pass
    return False


def find_spans(data: bytes) -> list[Span]:
    """Return the tensors in order of first use, which outlasts an exporter's renaming of them."""
    try:
        model = list(parts(data, slice(0, len(data)), _MODEL_GRAPH, _MODEL_OPSET, _MODEL_FUNCTION))
    except OverrunError:
        raise CutShortError from None
    if data[1] >= _FIRST_IR_WITH_OPSETS and all(number != _MODEL_OPSET for number, _ in model):
        raise CutShortError
    walk = _Walk(data)
    for number, part in model:
        if number == _MODEL_GRAPH:
            walk.graph(part, depth=0)
        elif number == _MODEL_FUNCTION:
            for _, node in parts(data, part, _FUNCTION_NODE):
                walk.node(node, depth=0)
    spans = (_span(data, tensor) for tensor in walk.tensors())
    return [span for span in spans if span]


def output_names(data: bytes) -> list[str]:
    return [
        data[name].decode(errors="replace")
        for _, graph in parts(data, slice(0, len(data)), _MODEL_GRAPH)
        for _, output in parts(data, graph, _GRAPH_OUTPUT)
        for _, name in parts(data, output, _OUTPUT_NAME)
    ]


class _Walk:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._used: list[slice] = []
        self._unused: dict[bytes, list[slice]] = {}

    def tensors(self) -> Iterator[slice]:
        yield from self._used
        for namesakes in self._unused.values():
            yield from namesakes

    def graph(self, graph: slice, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise MalformedError
        for _, tensor in parts(self._data, graph, _GRAPH_INITIALIZER):
            name = dict(parts(self._data, tensor, _NAME)).get(_NAME, slice(0))
            self._unused.setdefault(self._data[name], []).append(tensor)
        for _, node in parts(self._data, graph, _GRAPH_NODE):
            self.node(node, depth)

    def node(self, node: slice, depth: int) -> None:
        for number, part in parts(self._data, node, _NODE_INPUT, _NODE_ATTRIBUTE):
            if number == _NODE_INPUT:
                self._used += self._unused.pop(self._data[part], [])
                continue
            for kind, value in parts(self._data, part, *_ATTRIBUTE_TENSORS, *_ATTRIBUTE_GRAPHS):
                if kind in _ATTRIBUTE_TENSORS:
                    self._used.append(value)
                else:
                    self.graph(value, depth + 1)


def _span(data: bytes, tensor: slice) -> Span | None:
    shape: list[int] = []
    numbers: dict[int, int] = {}
    external: dict[bytes, bytes] = {}
    inline, name = None, ""
    for number, value in fields(data, tensor):
        if number == _DIMS:
            shape += [value] if isinstance(value, int) else _packed_dims(data, value)
        elif isinstance(value, int):
            numbers[number] = value
        elif number in _DATA_FIELDS:
            inline = value
        elif number == _NAME:
            name = data[value].decode(errors="replace")
        elif number == _EXTERNAL_DATA:
            entry = dict(parts(data, value, _KEY, _VALUE))
            external[data[entry.get(_KEY, slice(0))]] = data[entry.get(_VALUE, slice(0))]
    dtype = _DTYPES.get(numbers.get(_DATA_TYPE, 0))
    if numbers.get(_DATA_LOCATION):
        return _external_span(external, dtype, shape)._replace(name=name)
    if inline is None:
        return None
    size_bytes = inline.stop - inline.start
    span = span_of(inline.start, size_bytes, BYTE if dtype is None else dtype, shape)
    return span._replace(name=name)


def _external_span(
    entries: dict[bytes, bytes], dtype: np.dtype[Any] | None, shape: list[int]
) -> Span:
    # The length is optional. Where it cannot be told, an empty span still names the file.
    implied_bytes = (
        math.prod(shape) * dtype.itemsize if dtype is not None and is_shape(shape) else 0
    )
    try:
        location = entries[b"location"].decode()
        offset, size = int(entries.get(b"offset", 0)), int(entries.get(b"length", implied_bytes))
    except (KeyError, ValueError):
        raise MalformedError from None
    if not is_shape((offset, size)):
        raise MalformedError
    span = span_of(offset, size, BYTE if dtype is None else dtype, shape)
    return span._replace(location=location)


def _packed_dims(data: bytes, place: slice) -> Iterator[int]:
    if place.stop - place.start > _MAX_DIMS_BYTES:
        raise MalformedError
    at = place.start
    while at < place.stop:
        size, at = read_varint(data, at, place.stop)
        yield size
