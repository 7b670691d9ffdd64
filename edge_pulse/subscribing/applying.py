"""Applies a run of patches, with little more memory than its first and last contents take."""

from edge_pulse import codec
from edge_pulse.bundle.large_content import LARGE_BYTES, LargeContent
from edge_pulse.bundle.memory import Headroom
from edge_pulse.bundle.spending import Base
from edge_pulse.codec import TensorSet
from edge_pulse.errors import PatchError
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.patch_lists import Patches


def apply_all(
    base: TensorSet, patches: Patches, head: Head, max_bytes: int, spend_from: int | None = None
) -> TensorSet:
    """Return the content that `head` names, or raise PatchError.

    From the patch numbered `spend_from`, a large base is *spent*: it is left empty, and lets go of
    its tensors as their successors are made. None is written to, so whoever else has one keeps it.
    """
    headroom = Headroom()
    for number, patch in enumerate(patches):
        base = Base(base, headroom, spend=spend_from is not None and number >= spend_from)
        base = codec.decode(base, patch, max_bytes=max_bytes)
        if base.nbytes > LARGE_BYTES:
            base = LargeContent(base)
    if base.digest != head.digest:
        raise PatchError(f"the patches do not give the content of version {head.version}")
    return base
