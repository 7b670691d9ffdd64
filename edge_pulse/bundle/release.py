"""A release, and its packing into one set of tensors so that one patch and one digest cover it."""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_pulse.bundle.large_content import LargeContent, named
from edge_pulse.codec import TensorSet
from edge_pulse.codec.tensors import MAX_TENSORS
from edge_pulse.containers.file_names import check_file_names
from edge_pulse.containers.layout import Parts, join_files
from edge_pulse.containers.split import split_files
from edge_pulse.errors import EdgePulseError

MAX_METADATA_BYTES = 64 * 1024
ACTION_ERROR = "action_error"  # the key in the metadata of a release made under a budget
POSITION = "watch"  # and the key under which `watch` says how far it has come
_WEIGHT, _FILE, _PIECE, _LAYOUT, _METADATA = "w/", "f/", "p/", "l", "m"


@dataclass(frozen=True, eq=False)
class Release:
    """One whole, verified bundle. Its arrays are read-only.

    `prepared` is what the Subscriber's `prepare` returned for it.
    """

    version: int
    digest: str
    weights: Mapping[str, NDArray[Any]] = field(repr=False)
    files: Mapping[str, bytes] = field(repr=False)
    metadata: Mapping[str, Any]
    prepared: Any = field(default=None, repr=False)


def pack(
    weights: Mapping[str, NDArray[Any]], files: Mapping[str, bytes], metadata: Mapping[str, Any]
) -> dict[str, NDArray[Any]]:
    packed = {_WEIGHT + name: array for name, array in weights.items()}
    packed |= _packed_files(files, max_parts=MAX_TENSORS - len(packed) - 1)
    if not packed:
        raise EdgePulseError("there is nothing to publish; pass at least one tensor or file")
    return packed | _packed_metadata(metadata)


def unpack(version: int, content: TensorSet) -> Release:
    for name in content:
        if name not in (_LAYOUT, _METADATA) and not name.startswith((_WEIGHT, _FILE, _PIECE)):
            raise EdgePulseError(f"the release has an unknown part {name!r}; upgrade edge-pulse")
    metadata = metadata_of(content)
    return Release(
        version,
        content.digest.hex(),
        MappingProxyType(named(content, _WEIGHT)),
        MappingProxyType(_files_of(content)),
        metadata,
    )


def metadata_of(content: TensorSet) -> dict[str, Any]:
    return _parsed_metadata(content[_METADATA].tobytes()) if _METADATA in content else {}


def with_metadata(content: TensorSet, metadata: Mapping[str, Any]) -> TensorSet:
    """Nothing else is copied, or hashed again."""
    rest = {name: array for name, array in content.items() if name != _METADATA}
    hashes = {name: content.hashes[name] for name in rest}
    return TensorSet.with_hashes(rest | _packed_metadata(metadata), hashes)


def _files_of(content: TensorSet) -> dict[str, bytes]:
    if isinstance(content, LargeContent):
        return content.joined_files(_FILE, _PIECE, content.get(_LAYOUT))
    wholes, pieces = (named(content, prefix) for prefix in (_FILE, _PIECE))
    return join_files(Parts(wholes, pieces, content.get(_LAYOUT)))


def recorded_error(error: float) -> float:
    """Three digits, since every changed byte travels with the patch."""
    return float(f"{error:.3g}")


def action_error_of(content: TensorSet) -> float | None:
    """None unless it is a plain error, since a program may use the key for something else."""
    with suppress(KeyError, EdgePulseError):
        error = metadata_of(content)[ACTION_ERROR]
        if type(error) in (int, float) and 0 <= error <= sys.float_info.max:
            return float(error)
    return None


def _packed_files(files: Mapping[str, bytes], max_parts: int) -> dict[str, NDArray[Any]]:
    if not isinstance(files, Mapping):
        raise EdgePulseError("files must map each file's name to its bytes")
    for name, data in files.items():
        if not isinstance(data, bytes | bytearray | memoryview):
            raise EdgePulseError(f"file {name!r} is a {type(data).__name__}; pass its bytes")
    check_file_names(files)
    wholes, pieces, layout = split_files(
        {name: bytes(data) for name, data in files.items()}, max_tensors=max_parts - len(files) - 1
    )
    packed = {_FILE + name: data for name, data in wholes.items()}
    packed |= {_PIECE + name: piece for name, piece in pieces.items()}
    return packed if layout is None else packed | {_LAYOUT: layout}


def _packed_metadata(metadata: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    return {_METADATA: np.frombuffer(_metadata_json(metadata), np.uint8)} if metadata else {}


def _metadata_json(metadata: Mapping[str, Any]) -> bytes:
    try:
        text = json.dumps(
            dict(metadata), sort_keys=True, separators=(",", ":"), allow_nan=False, default=_plain
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise EdgePulseError(f"metadata must be plain JSON data: {error}") from error
    if len(text) > MAX_METADATA_BYTES:
        raise EdgePulseError(
            f"metadata takes {len(text)} bytes and the limit is {MAX_METADATA_BYTES}; "
            "ship it in files= instead"
        )
    return text.encode()


def _plain(value: Any) -> Any:
    """NumPy and torch values are common in metadata."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _parsed_metadata(data: bytes) -> dict[str, Any]:
    try:
        metadata = json.loads(data) if len(data) <= MAX_METADATA_BYTES else None
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise EdgePulseError("the release's metadata is not a JSON object of the allowed size")
    return metadata
