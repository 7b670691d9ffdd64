"""Writes a safetensors file a tensor at a time. Older versions of its library copy all of them."""

import json
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import bytes_of
from edge_pulse.containers.safetensors import DTYPES, MAX_HEADER_BYTES
from edge_pulse.errors import EdgePulseError

_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {
    np.dtype(np.bool_): "BOOL",
    np.dtype(np.uint8): "U8",
    np.dtype(ml_dtypes.float8_e4m3fn): "F8_E4M3",
    np.dtype(ml_dtypes.float8_e5m2): "F8_E5M2",
    np.dtype(ml_dtypes.float8_e4m3fnuz): "F8_E4M3FNUZ",
    np.dtype(ml_dtypes.float8_e5m2fnuz): "F8_E5M2FNUZ",
    np.dtype(ml_dtypes.float8_e8m0fnu): "F8_E8M0",
}


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    # The widest first, so that each is aligned for a runtime that maps the file.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header = _header(names, tensors)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            array = tensors[name]
            file.write(bytes_of(np.asarray(array, _little_endian(array), order="C")).data)


def _header(names: list[str], tensors: Mapping[str, Array]) -> bytes:
    entries, end = [], 0
    for name in names:
        array = tensors[name]
        if (dtype := _NAMES.get(_little_endian(array))) is None:
            raise EdgePulseError(
                f"the tensors cannot be written as safetensors: {name!r} is {array.dtype}; "
                "publish another dtype"
            )
        entry = {"dtype": dtype, "shape": array.shape, "data_offsets": (end, end + array.nbytes)}
        entries.append(json.dumps({name: entry}, separators=(",", ":"))[1:-1])
        end += array.nbytes
    header = f"{{{','.join(entries)}}}".encode()
    if len(header) > MAX_HEADER_BYTES:
        raise EdgePulseError("the tensors' names are too long for safetensors; shorten them")
    return header + b" " * (-len(header) % 8)


def _little_endian(array: Array) -> np.dtype[np.generic]:
    return array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
