"""Reads safetensors files and npz archives."""

import io
import math
from functools import partial
from typing import Any

import numpy as np
import safetensors

from edge_pulse.codec.dtypes import BY_DTYPE, Array
from edge_pulse.containers.safetensors import DTYPES, MAX_HEADER_BYTES, read_header
from edge_pulse_cloud.checkpoints.archives import Archive
from edge_pulse_cloud.checkpoints.contents import Tensors
from edge_pulse_cloud.checkpoints.errors import UnreadableTensorError

_DTYPES = DTYPES | {"BOOL": np.dtype(bool), "U8": np.dtype(np.uint8)}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def add_safetensors(tensors: Tensors, data: bytes) -> None:
    header = read_header(data)
    try:
        entries = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    for name in header:
        tensors.add(name, partial(_from_entry, entries[name]))


def _from_entry(entry: dict[str, Any]) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise UnreadableTensorError(f"has the type {entry['dtype']}, which releases cannot carry")
    array: Array = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return array


def is_npz(archive: Archive) -> bool:
    return all(name.endswith(".npy") for name in archive.names)


def add_npz(tensors: Tensors, archive: Archive) -> None:
    for name in archive.names:
        tensors.add(name.removesuffix(".npy"), partial(_from_npy, archive, name))


def _from_npy(archive: Archive, name: str) -> Array:
    # Not np.load, which allocates whatever the header claims.
    data = archive.read(name)
    stream, npy = io.BytesIO(data), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_layout = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_layout(stream)
    if dtype.hasobject:
        raise UnreadableTensorError("is an object array, which is never unpickled")
    if dtype not in BY_DTYPE:
        raise UnreadableTensorError(f"has the type {dtype}, which releases cannot carry")
    flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C")
