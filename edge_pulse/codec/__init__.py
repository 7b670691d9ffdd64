"""Lossless patches between sets of tensors. docs/reference/patch-format.md specifies the bytes."""

from edge_pulse.codec.patch import DEFAULT_MAX_BYTES, apply_patch, decode, encode, encode_patch
from edge_pulse.codec.tensors import EMPTY, TensorSet, to_array

__all__ = [
    "DEFAULT_MAX_BYTES",
    "EMPTY",
    "TensorSet",
    "apply_patch",
    "decode",
    "encode",
    "encode_patch",
    "to_array",
]
