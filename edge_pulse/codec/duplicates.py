"""Finds a tensor whose bytes the decoder already has under another name."""

from collections import defaultdict
from typing import NamedTuple

from edge_pulse.codec.blocks import Mode
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import TensorSet, bytes_of

_SKETCH_BYTES = 64


class Twin(NamedTuple):
    mode: Mode
    number: int


_Sketch = tuple[int, bytes]
_Candidate = tuple[TensorSet, str, Twin]


class Twins:
    """Hashes decide, but a few sampled bytes rule most tensors out without hashing them."""

    def __init__(self, old: TensorSet, new: TensorSet) -> None:
        self._new = new
        self._hashed: set[_Sketch] = set()
        self._by_hash: dict[bytes, Twin] = {}
        self._unhashed: defaultdict[_Sketch, list[_Candidate]] = defaultdict(list)
        for number, name in enumerate(old):
            self._unhashed[_sketch(old[name])].append((old, name, Twin(Mode.SAME_AS_BASE, number)))

    def find_or_add(self, name: str, index: int) -> Twin | None:
        """Return a changed tensor's twin. Without one, it may be the twin of a later tensor."""
        sketch = _sketch(self._new[name])
        candidates = self._unhashed[sketch]
        # Its old self usually looks the same, and is known to differ.
        if sketch in self._hashed or any(other != name for _, other, _ in candidates):
            self._hashed.add(sketch)
            self._by_hash.update((owner.hash_of(other), twin) for owner, other, twin in candidates)
            candidates.clear()
            if twin := self._by_hash.get(self._new.hash_of(name)):
                return twin
        candidates.append((self._new, name, Twin(Mode.SAME_AS_EARLIER, index)))
        return None


def _sketch(array: Array) -> _Sketch:
    return array.nbytes, bytes_of(array)[:: array.nbytes // _SKETCH_BYTES | 1].tobytes()
