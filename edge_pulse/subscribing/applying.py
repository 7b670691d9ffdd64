"""Applies a run of patches, with little more memory than its first and last contents take."""

from collections.abc import Callable

from edge_pulse import codec
from edge_pulse.bundle.large_content import LARGE_BYTES, LargeContent
from edge_pulse.bundle.memory import Headroom
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import PatchError
from edge_pulse.protocol.messages import Head
from edge_pulse.subscribing.patch_lists import Patches

_LEAST_SPENT_BYTES = 1024  # smaller tensors are often equal, and then sent as copies


class SpentError(Exception):
    """A tensor that was freed is needed, so the run must be applied again without spending."""


def apply_all(
    base: TensorSet, patches: Patches, head: Head, max_bytes: int, spend_from: int | None = None
) -> TensorSet:
    """Return the content that `head` names, or raise PatchError.

    From the patch numbered `spend_from`, a large base is *spent*: it is left empty, and lets go of
    its tensors as their successors are made. None is written to, so whoever else has one keeps it.
    """
    headroom = Headroom()
    for number, patch in enumerate(patches):
        base = _Base(base, headroom, spend=spend_from is not None and number >= spend_from)
        base = codec.decode(base, patch, max_bytes=max_bytes)
        if base.nbytes > LARGE_BYTES:
            base = LargeContent(base)
    if base.digest != head.digest:
        raise PatchError(f"the patches do not give the content of version {head.version}")
    return base


class _Base(LargeContent):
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
