"""Applies a run of patches, with little more memory than its first and last contents take."""

from typing import Any

import numpy as np

from edge_pulse import codec
from edge_pulse.bundle.large_content import LARGE_BYTES, LargeContent
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.wire import Buffer, Stretch
from edge_pulse.errors import PatchError
from edge_pulse.protocol.messages import Head
from edge_pulse.subscribing.memory import Headroom
from edge_pulse.subscribing.patch_lists import Patches

_LEAST_SPENT_BYTES = 1024
_SPENT = np.empty(0)


class SpentError(PatchError):
    """A patch copies a tensor that was freed, so the run must be applied again without spending."""


def apply_all(
    base: TensorSet, patches: Patches, head: Head, max_bytes: int, spend_from: int | None = None
) -> TensorSet:
    """Return the content that `head` names, or raise PatchError.

    From the patch numbered `spend_from`, a large base is *spent*: it is left empty, and its tensors
    are freed as their successors are made.
    """
    headroom = Headroom()
    for number, patch in enumerate(patches):
        if isinstance(base, LargeContent):
            base = _Base(base, headroom, spend=spend_from is not None and number >= spend_from)
        base = codec.decode(base, _watched(patch, headroom), max_bytes=max_bytes)
        if base.nbytes > LARGE_BYTES:
            base = LargeContent(base)
    if base.digest != head.digest:
        raise PatchError(f"the patches do not give the content of version {head.version}")
    return base


def _watched(patch: Stretch, headroom: Headroom) -> Stretch:
    """New tensors take about as much memory as their part of a patch."""

    def fetch(start: int, size: int) -> Buffer:
        headroom.require(size)
        return patch.read(start, size)

    return Stretch(fetch, len(patch))


class _Base(TensorSet):
    """Follows the decoder, which calls `get` once for each tensor, as it makes the successor."""

    def __init__(self, content: LargeContent, headroom: Headroom, spend: bool) -> None:
        super().__init__({})
        self._arrays, self.hashes = dict(content), content.hashes
        self._headroom, self._spend = headroom, spend
        if spend:
            content.clear()

    def __getitem__(self, name: str) -> Array:
        if (array := self._arrays[name]) is _SPENT:
            raise SpentError(f"the old tensor {name!r} was freed")
        return array

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._arrays:
            return default
        array = self[name]
        self._headroom.require(array.nbytes)
        if self._spend and array.nbytes >= _LEAST_SPENT_BYTES:
            self._arrays[name] = _SPENT
        return array
