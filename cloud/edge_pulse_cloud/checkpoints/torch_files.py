"""Reads what `torch.save` writes, in its zip and its older format."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from edge_pulse.codec.dtypes import FLOAT8, Array
from edge_pulse.codec.tensors import MAX_NAME_BYTES
from edge_pulse.containers.pickles import Record, Unpickler
from edge_pulse.containers.torch_zip import STORAGE_DTYPES
from edge_pulse_cloud.checkpoints.archives import ZIP_MAGIC, Archive
from edge_pulse_cloud.checkpoints.contents import (
    NotACheckpointError,
    Tensors,
    UnreadableTensorError,
    cut_short,
    without_wrappers,
)
from edge_pulse_cloud.checkpoints.pickled_arrays import array_of, is_array

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_DEPTH = 64
_MAX_VALUES = 2_000_000
_DTYPES = STORAGE_DTYPES | {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "UntypedStorage": "u1",
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
    **{dtype.name: dtype for dtype in FLOAT8},
}


@dataclass(frozen=True)
class TorchFile:
    root: Any
    storage: Callable[[str], bytes | memoryview]

    def add_to(
        self,
        tensors: Tensors,
        prefix: str = "",
        unwrap: str | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        """Name each tensor by its path of keys, less the first key if that is `unwrap`.

        `roles` names the first keys whose tensors only training needs.
        """
        budget = iter(range(_MAX_VALUES))
        for keys, record, in_optimiser in _leaves(self.root, (), (), False, budget):
            shown = keys[1:] if len(keys) > 1 and keys[0] == unwrap else keys
            name = prefix + (".".join(map(without_wrappers, shown)) or "tensor")
            loader = partial(array_of, record) if is_array(record) else partial(self._load, record)
            role = "optimiser" if in_optimiser else roles.get(keys[0]) if roles else None
            tensors.add(name, loader, prefix + ".".join(keys), role)

    def _load(self, record: Record) -> Array:
        builder, args = record.name.rpartition(".")[2], record.args
        if builder.startswith("_rebuild_parameter"):
            return self._load(args[0])
        if builder.startswith("_rebuild_from_type"):
            return self._load(Record(args[0].text, args[2]))
        if builder not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            raise UnreadableTensorError("is sparse, quantised or without data")
        (_, storage_type, key, *_), offset, shape, strides = args[:4]
        has_dtype = builder.endswith("v3")
        dtype = _dtype_of(args[6] if has_dtype else storage_type)
        if any(args[7 if has_dtype else 6 :]):
            raise UnreadableTensorError("is a conjugated or negated view")
        return _view(self.storage(_key(key)), dtype, offset, shape, strides)


def is_torch_archive(archive: Archive) -> bool:
    return any(name.partition("/")[2] == "data.pkl" for name in archive.names)


def read_torch_archive(archive: Archive) -> TorchFile:
    folder = next(name for name in archive.names if name.endswith("/data.pkl")).partition("/")[0]
    if f"{folder}/constants.pkl" in archive.names:
        raise NotACheckpointError(
            f"{archive.label} is a TorchScript program; ship it as it is with --files"
        )
    if f"{folder}/byteorder" in archive.names and archive.read(f"{folder}/byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine")
    root = Unpickler(archive.read(f"{folder}/data.pkl")).load()
    return TorchFile(root, cache(lambda key: archive.read(f"{folder}/data/{key}")))


def read_torch_bytes(data: bytes, label: object) -> TorchFile:
    if data.startswith(ZIP_MAGIC):
        return read_torch_archive(Archive(io.BytesIO(data), label))
    pickles = Unpickler(data)
    _magic, _protocol, _system, root, keys = (pickles.load() for _ in range(5))
    types = {_key(found[2]): found[1] for found in pickles.persistent_ids if found[0] == "storage"}
    storages, end = {}, pickles.position
    for key in map(_key, keys):
        count, start = int.from_bytes(data[end : end + 8], "little"), end + 8
        end = start + count * _dtype_of(types[key]).itemsize
        if end > len(data):
            raise cut_short(label)
        storages[key] = memoryview(data)[start:end]
    return TorchFile(root, storages.__getitem__)


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise ValueError("a storage has no name")
    return key


def _dtype_of(torch_type: Any) -> np.dtype[Any]:
    name = torch_type.text.rpartition(".")[2]
    if name not in _DTYPES:
        raise UnreadableTensorError(f"has the type {name}, which releases cannot carry")
    dtype: np.dtype[Any] = np.dtype(_DTYPES[name])
    return dtype


def _view(
    data: bytes | memoryview, dtype: np.dtype[Any], offset: int, shape: Any, strides: Any
) -> Array:
    numbers = (offset, *shape, *strides)
    if len(shape) > 64 or not all(isinstance(n, int) and 0 <= n < 2**63 for n in numbers):
        raise ValueError("a tensor has an impossible shape")
    if 0 in shape:
        return np.empty(shape, dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last + 1) * dtype.itemsize > len(data):
        raise ValueError("a tensor reaches past the end of its storage")
    return np.ndarray(
        shape, dtype, data, offset * dtype.itemsize, [step * dtype.itemsize for step in strides]
    )


def _leaves(
    value: Any,
    keys: tuple[str, ...],
    parents: tuple[int, ...],
    in_optimiser: bool,
    budget: Iterator[int],
) -> Iterator[tuple[tuple[str, ...], Record, bool]]:
    if next(budget, None) is None or len(keys) > _MAX_DEPTH:
        raise ValueError("it holds too many values, or nests them too deeply")
    if isinstance(value, Record) and (
        is_array(value) or (value.name.startswith("torch.") and "._rebuild_" in value.name)
    ):
        yield keys, value, in_optimiser
    elif id(value) not in parents:
        children = _children(value)
        in_optimiser |= "state" in children and "param_groups" in children
        for key, child in children.items():
            path = (*keys, _text_of(key))
            yield from _leaves(child, path, (*parents, id(value)), in_optimiser, budget)


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, Record):
        return value if isinstance(value, dict) else {}
    fields = value.fields
    if "_modules" in fields:  # A whole module: its tensors get the names of its state_dict.
        return {**fields["_parameters"], **fields["_buffers"], **fields["_modules"]}
    return value.items or fields


def _text_of(key: Any) -> str:
    if isinstance(key, Record):  # Such as a tuple of names, or a member of an enum.
        parts = key.args[0].args if isinstance(key.args[0], Record) else key.args[0]
        parts = parts[:_MAX_DEPTH] if isinstance(parts, tuple) else ()
        key = ".".join(str(part)[:MAX_NAME_BYTES] for part in parts if isinstance(part, str | int))
    return str(key)[: MAX_NAME_BYTES + 1]
