"""Users' tensors as NumPy arrays, and immutable sets of them that remember their hashes."""

import struct
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from blake3 import blake3

from edge_pulse.codec.dtypes import BY_DTYPE, Array, words_of
from edge_pulse.errors import EdgePulseError

MAX_TENSORS = 65_536
MAX_NAME_BYTES = 1024
_COMPARE_WORDS = 1 << 18


def to_array(name: str, value: object) -> Array:
    """Return a NumPy array or scalar, or a torch tensor, as an array that may share its memory."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        array = np.asarray(value)
    elif isinstance(value, getattr(torch, "Tensor", ())):
        array = _from_torch(name, value, torch)
    else:
        raise EdgePulseError(
            f"tensor {name!r} is a {type(value).__name__}; "
            "pass a plain NumPy array, a NumPy scalar or a torch tensor"
        )
    if array.dtype not in BY_DTYPE:
        raise EdgePulseError(
            f"tensor {name!r} has dtype {array.dtype}; "
            "convert it to a NumPy numeric or bool dtype, or to bfloat16"
        )
    return array


def _from_torch(name: str, tensor: Any, torch: Any) -> Array:
    try:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            array: Array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            return array
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError, ValueError) as error:
        raise EdgePulseError(
            f"tensor {name!r} cannot be read as an array ({error}); "
            "pass a dense tensor that holds data of a NumPy dtype or bfloat16"
        ) from error


def _checked_names(tensors: Mapping[str, object]) -> list[str]:
    if not isinstance(tensors, Mapping):
        raise EdgePulseError(
            f"got a {type(tensors).__name__} for a set of tensors; "
            "pass a mapping of names to tensors, such as model.state_dict()"
        )
    if len(tensors) > MAX_TENSORS:
        raise EdgePulseError(f"{len(tensors)} tensors are too many; the most is {MAX_TENSORS}")
    for name in tensors:
        try:
            fits = isinstance(name, str) and len(name.encode()) <= MAX_NAME_BYTES
        except UnicodeEncodeError:
            fits = False
        if not fits:
            raise EdgePulseError(
                f"tensor name {name!r:.80} is not text of at most {MAX_NAME_BYTES} UTF-8 bytes; "
                "rename it"
            )
    return sorted(tensors)


def _same_tensor(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    left, right = words_of(a), words_of(b)
    return all(
        (left[start : start + _COMPARE_WORDS] == right[start : start + _COMPARE_WORDS]).all()
        for start in range(0, left.size, _COMPARE_WORDS)
    )


class TensorSet(Mapping[str, Array]):
    """Read-only C-contiguous arrays in order of name, each hashed at most once.

    The constructor takes the arrays over: it copies only those that are not contiguous, and the
    caller must not write to them afterwards. `copy_of` has no such condition.
    """

    def __init__(self, tensors: Mapping[str, object]) -> None:
        self._arrays: dict[str, Array] = {}
        self._hashes: dict[str, bytes] = {}
        for name in _checked_names(tensors):
            array = np.asarray(to_array(name, tensors[name]), order="C").view()
            array.flags.writeable = False
            self._arrays[name] = array
            if isinstance(tensors, TensorSet):
                self.share(name, tensors, name)

    @classmethod
    def copy_of(cls, tensors: Mapping[str, object], like: "TensorSet | None" = None) -> "TensorSet":
        """Copy the tensors, except those that `like` holds bit for bit under the same name."""
        like = like or EMPTY
        arrays, shared = {}, []
        for name in _checked_names(tensors):
            source = to_array(name, tensors[name])
            array = np.asarray(source, order="C")
            if name in like and _same_tensor(array, like[name]):
                shared.append(name)
                arrays[name] = like[name]
            else:
                arrays[name] = array.copy() if array is source else array
        result = cls(arrays)
        for name in shared:
            result.share(name, like, name)
        return result

    def share(self, name: str, source: "TensorSet", source_name: str) -> None:
        """While building a set: reuse the array and hash of an identical tensor of `source`."""
        self._arrays[name] = source[source_name]
        if source_name in source._hashes:
            self._hashes[name] = source._hashes[source_name]

    def hash_of(self, name: str) -> bytes:
        """Return the BLAKE3 hash of one tensor's bytes."""
        if name not in self._hashes:
            self._hashes[name] = blake3(self[name].reshape(-1).view(np.uint8).data).digest()
        return self._hashes[name]

    @cached_property
    def digest(self) -> bytes:
        """32 bytes that cover every name, dtype, shape and value."""
        hasher = blake3(b"edge-pulse tensors 1")
        for name, array in self._arrays.items():
            text, code = name.encode(), BY_DTYPE[array.dtype].code
            fields = struct.pack(f"<HBB{array.ndim}Q", len(text), code, array.ndim, *array.shape)
            hasher.update(fields + text + self.hash_of(name))
        return hasher.digest()

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSet) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"TensorSet({len(self)} tensors, {self.nbytes} bytes)"


EMPTY = TensorSet({})
