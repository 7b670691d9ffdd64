"""Lossless patches between sets of tensors. docs/reference/patch-format.md specifies the bytes."""

from edge_pulse.codec.formats import NEWEST_FORMAT, OLDEST_FORMAT
from edge_pulse.codec.patch import (
    DEFAULT_MAX_BYTES,
    apply_patch,
    decode,
    encode,
    encode_into,
    encode_patch,
    format_of,
    snapshot_parts,
)
from edge_pulse.codec.tensors import EMPTY, TensorSet, to_array

__all__ = [
    "DEFAULT_MAX_BYTES",
    "EMPTY",
    "NEWEST_FORMAT",
    "OLDEST_FORMAT",
    "TensorSet",
    "apply_patch",
    "decode",
    "encode",
    "encode_into",
    "encode_patch",
    "format_of",
    "snapshot_parts",
    "to_array",
]
