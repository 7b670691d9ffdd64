"""The compiled codec against its NumPy reference."""

import os
import threading
from contextlib import suppress

import numpy as np
import pytest

from edge_pulse.codec import apply_patch, encode_patch, native
from edge_pulse.codec.dtypes import BLOCK_WORDS
from edge_pulse.codec.moves import block
from edge_pulse.codec.moves.strings import BitWriter
from edge_pulse.codec.wire import Reader
from edge_pulse.errors import PatchError
from support.blocks import LARGE, SMALL, random_block


@pytest.fixture
def coders():
    if not native.builds():
        missing = pytest.fail if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1" else pytest.skip
        missing("the native codec is not built")
    return [block, *native.builds()]


def decoded(coder, body, old, columns, mantissa_bits):
    """Return the new bytes and whether the body was used up, or None if it is refused."""
    new, reader = np.empty_like(old), Reader(body)
    try:
        coder.read_moves(reader, old, new, columns, mantissa_bits)
    except PatchError:
        return None
    return new.tobytes(), reader.at_end


@pytest.mark.parametrize(
    ("shapes", "seeds", "styles"),
    [(SMALL, 400, {block.Style.LISTED, block.Style.MODELLED}), (LARGE, 30, set(block.Style))],
    ids=["small", "large"],
)
def test_every_build_writes_and_reads_the_bytes_of_the_reference(coders, shapes, seeds, styles):
    seen = set()
    for seed in range(seeds):
        old, new, *shape = random_block(seed, shapes)
        body, *others = (coder.write_moves(old, new, *shape) for coder in coders)
        assert all(other == body for other in others), seed
        assert (body == b"") == np.array_equal(old, new)
        if body:
            seen.add(body[0] & 3)
            assert {decoded(c, body, old, *shape) for c in coders} == {(new.tobytes(), True)}, seed
    assert seen == styles


def test_every_build_makes_the_same_of_damaged_moves(coders):
    rng, accepted = np.random.default_rng(0), 0
    for seed in range(300):
        old, new, *shape = random_block(seed)
        body = bytearray(coders[-1].write_moves(old, new, *shape) or rng.bytes(old.nbytes))
        body[rng.integers(min(len(body), 60))] ^= 1 << int(rng.integers(8))
        body += rng.bytes(seed % 2 * old.nbytes)  # as if more blocks followed
        result, *others = (decoded(coder, body, old, *shape) for coder in coders)
        assert all(other == result for other in others), seed
        accepted += result is not None
    assert 0 < accepted < 200  # the patch's digest is left to catch those


@pytest.mark.parametrize("words", [0, 1, 31, 32])
def test_contexts_without_weights_keep_their_words_and_each_lane_needs_its_own(coders, words):
    writer = BitWriter()
    writer.fields([block.Style.MODELLED, 1, 0], [2, 1, 11])  # no idle bits, and the least scale
    for numbers, low_bits in (0, 1), (0, 1), ([0] * 20, 0), (0, 0), (5, 0), (words, 6):
        writer.numbers(numbers, low_bits)  # no levels, no weights, and 32 lanes
    body = writer.padded() + np.ones(32, "<u4").tobytes() + bytes(2 * words)
    old = np.arange(64, dtype="u4")
    expected = (old.tobytes(), True) if words == 32 else None
    assert {decoded(coder, body, old, 1, 0) for coder in coders} == {expected}


@pytest.mark.parametrize(("size", "dtype"), [(0, "u4"), (BLOCK_WORDS + 1, "u1"), (8, "u8")])
def test_words_that_are_no_block_do_not_reach_c(coders, size, dtype):
    with pytest.raises(ValueError, match="one block"):
        coders[-1].write_moves(np.zeros(size, dtype), np.ones(size, dtype), 1, 0)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_tensor_that_changes_while_it_is_encoded_gives_its_values_or_a_refusal(coders, dtype):
    rng, stop = np.random.default_rng(0), threading.Event()
    old = rng.normal(0, 1000, (200, 300)).astype(dtype)
    live, other = old.copy(), old + rng.normal(0, 9, old.shape).astype(dtype)

    def train():
        while not stop.is_set():
            live[:] = other
            live[:] = old

    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(50):
            patch = encode_patch({"w": old}, {"w": live})
            with suppress(PatchError):
                result = apply_patch({"w": old}, patch)["w"].view("u1")
                assert ((result == old.view("u1")) | (result == other.view("u1"))).all()
    finally:
        stop.set()
        trainer.join()


def test_words_that_are_not_aligned_are_coded_alike(coders):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=5000).astype("f4")
    old, new = (
        np.frombuffer(b"0" + w.tobytes(), "u4", offset=1) for w in (weights, weights + 1e-3)
    )
    (body,) = {coder.write_moves(old, new, 50, 23) for coder in coders}
    assert {decoded(coder, body, old, 50, 23) for coder in coders} == {(new.tobytes(), True)}
