"""Finds a tensor whose bytes the decoder already has under another name."""

from collections import defaultdict
from typing import NamedTuple

from edge_pulse.codec.blocks import Mode
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import TensorSet, bytes_of

_SKETCH_BYTES = 64


class Duplicate(NamedTuple):
    mode: Mode
    number: int


_Sketch = tuple[int, bytes]
_Candidate = tuple[TensorSet, str, Duplicate]


class Duplicates:
    """Hashes decide, but a few sampled bytes rule most tensors out without hashing them."""

    def __init__(self, old: TensorSet, new: TensorSet) -> None:
        self._new = new
        self._hashed: set[_Sketch] = set()
        self._by_hash: dict[bytes, Duplicate] = {}
        self._unhashed: defaultdict[_Sketch, list[_Candidate]] = defaultdict(list)
        for number, name in enumerate(old):
            self._unhashed[_sketch(old[name])].append(
                (old, name, Duplicate(Mode.SAME_AS_BASE, number))
            )

    def find_or_add(self, name: str, index: int) -> Duplicate | None:
        """Return a changed tensor's duplicate. Without one, a later tensor may duplicate it."""
        sketch = _sketch(self._new[name])
        candidates = self._unhashed[sketch]
        # Its old self usually looks the same, and is known to differ.
        if sketch in self._hashed or any(other != name for _, other, _ in candidates):
            self._hashed.add(sketch)
            self._by_hash.update(
                (owner.hash_of(other), duplicate) for owner, other, duplicate in candidates
            )
            candidates.clear()
            if duplicate := self._by_hash.get(self._new.hash_of(name)):
                return duplicate
        candidates.append((self._new, name, Duplicate(Mode.SAME_AS_EARLIER, index)))
        return None


def _sketch(array: Array) -> _Sketch:
    return array.nbytes, bytes_of(array)[:: array.nbytes // _SKETCH_BYTES | 1].tobytes()
