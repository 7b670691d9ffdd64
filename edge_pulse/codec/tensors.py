"""Users' tensors as NumPy arrays, and immutable sets of them that remember their hashes."""

import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from blake3 import blake3

from edge_pulse.codec.dtypes import BY_DTYPE, NOT_IN_NUMPY, Array
from edge_pulse.codec.threads import Background
from edge_pulse.errors import EdgePulseError

MAX_TENSORS = 65_536
MAX_NAME_BYTES = 1024
_COMPARE_BYTES = 1 << 17
_SUMMED_BYTES = 1 << 14
_ARRAY_KINDS = ("jax", "Array"), ("tensorflow", "Tensor"), ("tensorflow", "Variable")


class Given(np.ndarray[Any, Any]):
    """Marks an array that nobody will write to again, which `TensorSet.copy_of` need not copy."""


def is_instance(value: object, module: str, kind: str) -> bool:
    """Of a framework's class, without importing it: whoever has such a value has done so."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def to_array(name: str, value: Any) -> Array:
    """Return any framework's tensor or variable as an array that may share its memory."""
    if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
        array = np.asarray(value)
    elif is_instance(value, "keras", "Variable"):
        return to_array(name, value.value)
    elif is_instance(value, "torch", "Tensor"):
        array = _from_torch(name, value, sys.modules["torch"])
    elif any(is_instance(value, *kind) for kind in _ARRAY_KINDS):
        array = _from_array_kind(name, value)
    else:
        raise EdgePulseError(
            f"tensor {name!r} is a {type(value).__name__}; pass a plain NumPy array or scalar, "
            "or a tensor of torch, JAX, TensorFlow or Keras"
        )
    if array.dtype not in BY_DTYPE:
        raise EdgePulseError(
            f"tensor {name!r} has dtype {array.dtype}; "
            "convert it to a NumPy numeric or bool dtype, bfloat16 or float8"
        )
    return array


def _from_array_kind(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise EdgePulseError(
            f"tensor {name!r} cannot be read as an array ({error!s:.200}); pass one that holds "
            "numbers on this host, from outside jit and tf.function"
        ) from error


def _from_torch(name: str, tensor: Any, torch: Any) -> Array:
    try:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if dtype := NOT_IN_NUMPY.get(str(tensor.dtype).removeprefix("torch.")):
            words = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
            array: Array = words.numpy().view(dtype)
            return array
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError, ValueError) as error:
        raise EdgePulseError(
            f"tensor {name!r} cannot be read as an array ({error}); "
            "pass a dense tensor that holds data of a NumPy dtype, bfloat16 or float8"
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


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _same_bytes(a: Array, b: Array) -> bool:
    if a.nbytes != b.nbytes:
        return False
    left, right = bytes_of(a), bytes_of(b)
    return all(
        (left[start : start + _COMPARE_BYTES] == right[start : start + _COMPARE_BYTES]).all()
        for start in range(0, left.size, _COMPARE_BYTES)
    )


def _same_tensor(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and (a is b or _same_bytes(a, b))


@dataclass
class Hashes:
    """What is known of some bytes. Every tensor that has those bytes may share one of these."""

    full: bytes | None = None
    quick: bytes | None = None


def _quick_hash(array: Array) -> bytes:
    data = bytes_of(array)
    whole = data.size - data.size % _SUMMED_BYTES
    sums = data[:whole].view("<u8").reshape(-1, _SUMMED_BYTES // 8).sum(axis=1)
    return blake3(sums.tobytes() + data[whole:].tobytes()).digest()


class TensorSet(Mapping[str, Array]):
    """Read-only C-contiguous arrays in order of name, each hashed at most once.

    The constructor takes the arrays over: it copies only those that are not contiguous, and the
    caller must not write to them afterwards. `copy_of` has no such condition.
    """

    def __init__(self, tensors: Mapping[str, object]) -> None:
        self._arrays: dict[str, Array] = {}
        self.hashes: dict[str, Hashes] = {}
        for name in _checked_names(tensors):
            array = np.asarray(to_array(name, tensors[name]), order="C")
            if array.flags.writeable:
                array = array.view()
                array.flags.writeable = False
            self._arrays[name] = array
            self.hashes[name] = tensors.hashes[name] if isinstance(tensors, TensorSet) else Hashes()

    @classmethod
    def with_hashes(cls, arrays: Mapping[str, Array], hashes: Mapping[str, Hashes]) -> "TensorSet":
        """Take the arrays over, with the hashes that some of them have already."""
        result = cls(arrays)
        result.hashes.update(hashes)
        return result

    @classmethod
    def copy_of(cls, tensors: Mapping[str, object], like: "TensorSet | None" = None) -> "TensorSet":
        """Copy the tensors, except those that `like` holds bit for bit under the same name."""
        like = like or EMPTY
        arrays, hashes = {}, {}
        for name in _checked_names(tensors):
            value = tensors[name]
            source, is_given = to_array(name, value), isinstance(value, Given)
            array = np.asarray(source, order="C")
            if name in like and _same_tensor(array, like[name]):
                arrays[name], hashes[name] = like[name], like.hashes[name]
            else:
                arrays[name] = array.copy() if array is source and not is_given else array
        return cls.with_hashes(arrays, hashes)

    def start_hashing(self, background: Background) -> None:
        # The largest first, or one thread would still be at it when the others are done.
        for name, array in sorted(self._arrays.items(), key=lambda item: -item[1].nbytes):
            if self.hashes[name].full is None:
                background.start(partial(self.hash_of, name), array.nbytes)

    def start_summing(self, background: Background) -> None:
        for name, array in self._arrays.items():
            if self.hashes[name].quick is None:
                background.start(partial(self._quick_hash_of, name), array.nbytes)

    def hash_of(self, name: str) -> bytes:
        """Return the BLAKE3 hash of one tensor's bytes."""
        known = self.hashes[name]
        known.full = known.full or blake3(bytes_of(self[name]).data).digest()
        return known.full

    def keeps(self, name: str, old: "TensorSet") -> bool:
        """Return whether a tensor has the bytes of its namesake. If so, one hash serves both."""
        if name not in old:
            return False
        ours, theirs = self.hashes[name], old.hashes[name]
        if ours.full and theirs.full:
            return ours.full == theirs.full
        if ours is not theirs and not _same_bytes(self[name], old[name]):
            return False
        self.hashes[name] = old.hashes[name] = ours if ours.full else theirs
        return True

    def base_for(self, name: str, new_bytes: int) -> Array | None:
        """Like `get`. The decoder calls it once for each new tensor, just before it fills that."""
        return self.get(name)

    @cached_property
    def digest(self) -> bytes:
        """32 bytes that cover every name, dtype, shape and value."""
        return self._combined(self.hash_of)

    @cached_property
    def checksum(self) -> bytes:
        """Like the digest and several times faster, but proof only against accidents."""
        return self._combined(self._quick_hash_of)

    def _quick_hash_of(self, name: str) -> bytes:
        hashes = self.hashes[name]
        hashes.quick = hashes.quick or _quick_hash(self[name])
        return hashes.quick

    def _combined(self, hash_of: Callable[[str], bytes]) -> bytes:
        hasher = blake3(b"edge-pulse tensors 1")
        for name, array in self._arrays.items():
            text, code = name.encode(), BY_DTYPE[array.dtype].code
            fields = struct.pack(f"<HBB{array.ndim}Q", len(text), code, array.ndim, *array.shape)
            hasher.update(fields + text + hash_of(name))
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
