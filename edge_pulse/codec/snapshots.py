"""A snapshot in parts, for a writer that cannot hold all of it."""

from collections.abc import Iterator

from edge_pulse.codec import patch
from edge_pulse.codec.blocks import write_blocks
from edge_pulse.codec.directory import write_directory
from edge_pulse.codec.tensors import EMPTY, TensorSet
from edge_pulse.codec.wire import varint


def snapshot_parts(new: TensorSet) -> Iterator[bytes]:
    """Yield the bytes of `encode(EMPTY, new)`, a block at a time."""
    yield patch.encode(EMPTY, EMPTY)[:6] + new.digest[:16] + write_directory(EMPTY, new)
    duplicates, skipped = patch.Duplicates(EMPTY, new), 0
    for index, (name, array) in enumerate(new.items()):
        if not array.size:
            skipped += 1
            continue
        same = duplicates.find_or_add(name, index)
        for mode, body in [(same.mode, varint(same.number))] if same else write_blocks(None, array):
            yield varint(skipped * 16 + mode)
            yield body
            skipped = 0
