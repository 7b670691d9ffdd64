"""Golden patches, and what happens to bytes that break the format."""

import base64
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import zstandard

from edge_pulse.codec import DEFAULT_MAX_BYTES, EMPTY, apply_patch, decode, encode_patch, format_of
from edge_pulse.codec.blocks import Mode
from edge_pulse.codec.directory import read_directory
from edge_pulse.codec.wire import Reader, varint
from edge_pulse.errors import PatchError
from support.paths import GOLDEN_FILES

GOLDEN = {
    name: case
    for path in sorted((GOLDEN_FILES).glob("patch_v*.json"))
    for name, case in json.loads(path.read_text()).items()
}
HEADER = encode_patch({}, {})[:22]
UINT8, FLOAT32 = 1, 10


def golden(name):
    base, patch = (base64.b64decode(GOLDEN[name][key]) for key in ("base", "patch"))
    return decode(EMPTY, base), patch, bytes.fromhex(GOLDEN[name]["digest"])


def offsets(patch):
    """Every offset where the headers lie, and a spread of the rest."""
    return [at for at in range(len(patch)) if at < 100 or at % 11 == 0 or at > len(patch) - 9]


def snapshot(shape, code=FLOAT32, name=b"w", record=b""):
    entry = varint(len(name)) + name + b"".join(map(varint, (code, len(shape), *shape)))
    return HEADER + b"\x01\x00" + entry + record


def refusal(patch, match):
    """Check that a patch from nothing is refused with next to no memory."""
    tracemalloc.start()
    try:
        with pytest.raises(PatchError, match=match):
            apply_patch({}, patch)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("coder", ["native", "numpy"])
@pytest.mark.parametrize("name", GOLDEN)
def test_golden_patches_decode(name, coder, monkeypatch):
    monkeypatch.setenv("EDGE_PULSE_CODEC", coder)
    old, patch, digest = golden(name)
    assert decode(old, patch).digest == digest


@pytest.mark.parametrize("count", [0, 4, 5])
def test_a_wrong_count_of_joined_blocks_is_refused(count):
    old, patch, _ = golden("joined")
    with pytest.raises(PatchError, match="damaged"):
        decode(old, patch[: len(HEADER) + 2] + bytes([count]) + patch[len(HEADER) + 3 :])


def test_a_patch_has_the_oldest_format_that_can_carry_it():
    rng = np.random.default_rng(0)
    old = {"w": rng.normal(size=5000).astype("f4")}
    new, tiny = {"w": old["w"] + 1e-4}, {"w": old["w"].astype(ml_dtypes.float8_e4m3fn)}
    assert format_of(encode_patch({}, new)) == format_of(encode_patch(old, old)) == 2
    assert format_of(encode_patch(old, new)) == format_of(encode_patch({}, tiny)) == 3
    assert format_of(encode_patch(old, new, newest_format=2)) == 2
    with pytest.raises(PatchError, match="'w' is float8_e4m3fn, which patch format 2 cannot"):
        encode_patch({}, tiny, newest_format=2)
    with pytest.raises(PatchError, match="choose from 2 to 3"):
        encode_patch(old, new, newest_format=1)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("directory", Mode.RAW),
        ("planes", Mode.PLANES),
        ("bytes", Mode.BYTES),
        ("sparse", Mode.CHANGES),
        ("unchanged block", Mode.UNCHANGED),
        ("grid", Mode.GRID),
        ("joined", Mode.JOINED),
        ("full bfloat16 as moves", Mode.MOVES),
        ("grid as moves", Mode.GRID_MOVES),
    ],
)
def test_golden_patches_use_the_mode_that_they_stand_for(name, mode):
    old, patch, _ = golden(name)
    reader = Reader(patch[len(HEADER) :])
    read_directory(reader, old)
    assert reader.byte() % 16 == mode


@pytest.mark.parametrize("name", GOLDEN)
def test_an_altered_byte_is_refused_or_harmless(name):
    old, patch, digest = golden(name)
    rng = np.random.default_rng(0)
    refused = 0
    for offset in [*offsets(patch), *rng.integers(22, min(len(patch), 80), 100)]:
        altered = bytearray(patch)
        altered[offset] ^= int(rng.integers(1, 256))
        try:
            assert decode(old, altered, max_bytes=1 << 24).digest == digest
        except PatchError:
            refused += 1
    assert refused > len(offsets(patch))


@pytest.mark.parametrize("name", GOLDEN)
def test_a_cut_or_lengthened_patch_is_refused(name):
    old, patch, _ = golden(name)
    for bad in [*(patch[:size] for size in offsets(patch)), patch + b"\x03", patch * 2]:
        with pytest.raises(PatchError, match="damaged"):
            decode(old, bad)


def test_each_cause_has_its_own_message():
    old, new = {"w": np.zeros(10)}, {"w": np.ones(10)}
    patch = encode_patch(old, new)
    with pytest.raises(PatchError, match="another base"):
        apply_patch(new, patch)
    with pytest.raises(PatchError, match="newer format 4"):
        apply_patch(old, patch[:1] + b"\x04" + patch[2:])
    with pytest.raises(PatchError, match="damaged"):
        apply_patch(old, b"PK" + patch[2:])
    with pytest.raises(PatchError, match=r"too large.* 80 bytes.* 79"):
        apply_patch(old, patch, max_bytes=79)
    with pytest.raises(PatchError, match="got a str"):
        apply_patch(old, "patch.bin")
    assert (apply_patch(old, memoryview(patch), max_bytes=80)["w"] == 1).all()


def test_sizes_are_refused_before_they_are_allocated():
    refusal(snapshot([DEFAULT_MAX_BYTES // 4 + 1], record=bytes([Mode.RAW])), "too large")
    refusal(snapshot([2**40, 2**20]), "too large")
    refusal(snapshot([0, 2**62, 2**62]), "damaged")
    refusal(snapshot([1] * 65), "damaged")
    refusal(snapshot([1] * 33, record=bytes([Mode.RAW, 0, 0, 0, 0])), "damaged")  # NumPy 1's limit
    refusal(snapshot([1], name=b"w" * 1025), "damaged")
    refusal(snapshot([1], name=b"\xff"), "UTF-8")
    refusal(snapshot([1], code=31), "dtype code 31")
    refusal(HEADER + varint(65_537), "damaged")


@pytest.mark.parametrize("declares_size", [False, True])
def test_a_zstd_frame_cannot_outgrow_its_block(declares_size):
    parameters = zstandard.ZstdCompressionParameters(
        format=zstandard.FORMAT_ZSTD1_MAGICLESS, write_content_size=declares_size
    )
    frame = zstandard.ZstdCompressor(compression_params=parameters).compress(bytes(20 << 20))
    record = bytes([Mode.PLANES]) + varint(len(frame)) + frame
    refusal(snapshot([4096], UINT8, record=record), "wrong length")


def test_repeated_tensors_count_towards_the_limit():
    patch = encode_patch({}, dict.fromkeys("abcd", np.zeros(100, "u1")))
    with pytest.raises(PatchError, match="too large"):
        apply_patch({}, patch, max_bytes=399)
