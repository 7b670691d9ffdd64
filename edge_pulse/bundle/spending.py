"""A patch's base that lets go of its tensors as their successors are made."""

from collections.abc import Callable

from edge_pulse.bundle.large_content import LargeContent
from edge_pulse.bundle.memory import Headroom
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array

_LEAST_SPENT_BYTES = 1024  # smaller tensors are often equal, and then sent as copies


class SpentError(Exception):
    """A tensor that was freed is needed, so the run must be applied again without spending."""


class Base(LargeContent):
    """Follows the decoder from tensor to tensor."""

    def __init__(self, content: TensorSet, headroom: Headroom, spend: bool) -> None:
        super().__init__(content)
        self._headroom, self._spends = headroom, False
        self._spent: set[str] = set()
        if spend and isinstance(content, LargeContent):
            self._spends = True
            content.clear()

    def base_for(self, name: str, new_bytes: int) -> Array | None:
        self._headroom.require(new_bytes)
        array = self.get(name)
        if self._spends and array is not None and array.nbytes >= _LEAST_SPENT_BYTES:
            del self._arrays[name]
            self._spent.add(name)
        return array

    def __getitem__(self, name: str) -> Array:
        if name in self._spent:
            raise SpentError
        return self._arrays[name]

    def _combined(self, hash_of: Callable[[str], bytes]) -> bytes:
        if self._spent:
            raise SpentError
        return super()._combined(hash_of)
