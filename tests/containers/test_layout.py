import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from edge_pulse.bundle.release import pack, unpack
from edge_pulse.codec import EMPTY, TensorSet, decode
from edge_pulse.errors import EdgePulseError
from support.paths import GOLDEN_FILES

GOLDEN = json.loads((GOLDEN_FILES / "files-v1.json").read_text())


def unpacked(parts):
    arrays = {name: np.frombuffer(bytes(data), np.uint8) for name, data in parts.items()}
    return unpack(1, TensorSet(arrays))


PARTS = {"f/b": b"", "p/rest": b"ace", "p/x": b"D", "p/y": b"B"}
START = [1, 1, 1, ord("a"), 0]  # version 1, one file, its name and its rest


def test_the_golden_release_opens_and_is_still_what_its_files_pack_to():
    files = {name: bytes.fromhex(data) for name, data in GOLDEN["files"].items()}
    content = decode(EMPTY, bytes.fromhex(GOLDEN["snapshot"]))
    assert content["l"].tobytes().hex() == GOLDEN["layout"]
    assert unpack(1, content).files == files
    assert TensorSet(pack({}, files, {})) == content


def test_a_layout_written_from_the_docs_joins_its_files():
    assert unpacked(PARTS | {"l": [*START, 2, 1, 2, 1, 1]}).files == {"a": b"aBcDe", "b": b""}


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        (None, "missing"),
        ([], "ends early"),
        ([2, 0], "upgrade edge-pulse"),
        ([*START, 2, 1, 2, 1], "ends early"),
        ([*START, 2, 1, 2, 1, 1, 0], "left over"),
        ([*START, 1, 1, 2], "left over"),
        ([*START, 2, 1, 2, 1, 2], "twice"),
        ([*START, 2, 1, 2, 1, 0], "twice"),
        ([1, 2, *START[2:], 0, 1, ord("c"), 0, 0], "twice"),
        ([*START, 2, 2, 2, 2, 1], "out of range"),
        ([*START, 2, 1, 3, 1, 1], "out of range"),
        ([*START, 0xFF, 0x7F, *[0, 1] * 16383], "out of range"),
        ([1, 1, 1, 0xFF, 0, 2, 1, 2, 1, 1], "not UTF-8"),
        ([1, 1, 4, *b"../a", 0, 2, 1, 2, 1, 1], "cannot name"),
        ([1, 1, 3, *b"b/a", 0, 2, 1, 2, 1, 1], "inside another"),
        ([1, 1, 1, *b"b", 0, 2, 1, 2, 1, 1], "one file"),
    ],
)
def test_a_bad_layout_is_refused(layout, reason):
    with pytest.raises(EdgePulseError, match=reason):
        unpacked(PARTS if layout is None else PARTS | {"l": layout})


def test_a_file_without_tensors_is_one_part_and_needs_no_layout():
    packed = pack({}, {"policy.json": b'{"steps": []}'}, {})
    assert {name: part.tobytes() for name, part in packed.items()} == {
        "f/policy.json": b'{"steps": []}'
    }


def test_joining_allocates_each_file_once():
    data = safetensors.numpy.save({name: np.ones(1 << 20, np.float32) for name in "ab"})
    content = TensorSet(pack({}, {"m": data}, {}))
    tracemalloc.start()
    try:
        files = unpack(1, content).files
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert files["m"] == data
    assert peak_bytes < 1.25 * len(data)


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["a", "a.txt", "a b", "a/b/c"], "inside another"),
        (["Model", "model/x"], "inside another"),
        (["README", "readme"], "letter case"),
        (["caf\u00e9", "cafe\u0301"], "accents"),
        (["\u00e9" * 128], "too long"),
        (["a/" * 500 + "a"], "too long"),
        (["../a"], "cannot name"),
        (["/a"], "cannot name"),
        (["a\0"], "cannot name"),
        (list(map(str, range(10_001))), "too many"),
    ],
)
def test_both_ends_refuse_names_that_a_disk_could_not_hold(names, reason):
    with pytest.raises(EdgePulseError, match=reason):
        pack({}, dict.fromkeys(names, b""), {})
    with pytest.raises(EdgePulseError, match=reason):
        unpacked({f"f/{name}": b"" for name in names})


def test_names_that_only_look_alike_are_accepted():
    files = dict.fromkeys(["a", "ab/c", "a.b/c", "é é/x", "n" * 255, "l", "p/11::0"], b"1")
    assert unpack(1, TensorSet(pack({}, files, {}))).files == files
