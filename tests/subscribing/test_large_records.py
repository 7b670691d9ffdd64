import msgspec
import pytest

from edge_pulse.codec import EMPTY
from edge_pulse.codec.wire import Stretch
from edge_pulse.disk import FolderDisk
from edge_pulse.protocol.messages import Head, SignedHead
from edge_pulse.subscribing.records import header_for
from edge_pulse.subscribing.release_store import ReleaseStore, Stored


@pytest.mark.parametrize("sizes", [[2**21 + 1], [255, 256, 2**16 - 1, 2**16, 2**20] * 4])
def test_a_record_written_in_parts_has_the_bytes_of_one_written_whole(tmp_path, sizes):
    patches = [memoryview(bytes([index]) * size) for index, size in enumerate(sizes)]
    signed = SignedHead(Head(1, 1, bytes(32)), b"a signed head")
    store = ReleaseStore(FolderDisk(tmp_path), open_head=None, max_bytes=2**30)
    store.save(Stored(signed, EMPTY), [*map(Stretch.of, patches)], from_held=False, keep=())
    (path,) = tmp_path.glob("*.snapshot")
    payload = msgspec.msgpack.encode([signed.message, patches])
    assert path.read_bytes() == header_for(payload) + payload
