"""The publisher's own copy of a release, made with as little memory as its size calls for."""

from collections.abc import Mapping

from edge_pulse.catalogue.cache import MAX_BYTES
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import Given
from edge_pulse.codec.threads import Background, usable_threads


class ChangedMeanwhile(Exception):
    """Another thread wrote to borrowed tensors, so their patch may not fit their digest."""


def is_large(tensors: Mapping[str, Array]) -> bool:
    return sum(array.nbytes for array in tensors.values()) > MAX_BYTES


def hashed_copy(tensors: Mapping[str, Array], previous: TensorSet) -> TensorSet:
    return _hashed(TensorSet.copy_of(tensors, like=previous))


class Loan:
    """The caller's tensors, encoded where they lie and copied afterwards."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self._borrowed: set[str] = set()

    def borrow(self, previous: TensorSet) -> TensorSet:
        """Without a previous release there is nothing to let go of, so it copies at once."""
        if not previous:
            return hashed_copy(self._tensors, previous)
        content = hashed_copy({n: a.view(Given) for n, a in self._tensors.items()}, previous)
        self._borrowed = {
            name
            for name, array in self._tensors.items()
            if not isinstance(array, Given)
            and array.flags.c_contiguous  # any other has just been copied
            and content.hashes[name] is not previous.hashes.get(name)
        }
        return content

    def copy(self, content: TensorSet) -> TensorSet:
        arrays = {n: a.copy() if n in self._borrowed else a for n, a in content.items()}
        hashes = {n: known for n, known in content.hashes.items() if n not in self._borrowed}
        copy = _hashed(TensorSet.with_hashes(arrays, hashes))
        if copy.digest != content.digest:
            raise ChangedMeanwhile
        return copy


def _hashed(content: TensorSet) -> TensorSet:
    with Background(usable_threads()) as background:
        content.start_hashing(background)
        background.finish()
    return content
