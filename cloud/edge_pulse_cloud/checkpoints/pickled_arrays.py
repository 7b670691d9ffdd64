"""Rebuilds the NumPy arrays and scalars that a pickle's records stand for."""

import math
import re
from typing import Any

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.containers.pickles import Record
from edge_pulse_cloud.checkpoints.contents import UnreadableTensorError

_NUMPY_BUILDERS = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")


def is_array(value: object) -> bool:
    return isinstance(value, Record) and bool(_NUMPY_BUILDERS.fullmatch(value.name))


def array_of(value: Any) -> Array:
    """The NumPy array that a record stands for."""
    if not is_array(value):
        raise ValueError("an array is missing")
    if value.name.endswith("_frombuffer"):
        data, dtype, shape, order = value.args[:4]
        if order == "K":  # a transposed array, such as SB3's images
            return _numbers(data, dtype).reshape(shape).transpose(value.args[4])
    else:
        shape, dtype, is_fortran, data = value.state[-4:]
        order = "F" if is_fortran else "C"
    return _numbers(data, dtype).reshape(shape, order=order)


def number_of(value: Any) -> float:
    """A Python number, or the NumPy scalar that a record stands for."""
    if isinstance(value, Record) and value.name.endswith("multiarray.scalar"):
        value = _numbers(value.args[1], value.args[0]).item()
    if not isinstance(value, int | float) or math.isnan(value):
        raise ValueError("a number is missing")
    return value


def _numbers(data: Any, dtype: Any) -> Array:
    code, byte_order = dtype.args[0], dtype.state[1]
    if not isinstance(code, str) or not re.fullmatch(r"[biufc]\d\d?", code):
        raise UnreadableTensorError("is an array of objects or text, which is never unpickled")
    if isinstance(data, Record):  # Protocol 2 spells bytes as text to be encoded.
        data = data.args[0] if data.args else b""
    data = data.encode("latin-1") if isinstance(data, str) else data
    return np.frombuffer(data, (">" if byte_order == ">" else "<") + code)
