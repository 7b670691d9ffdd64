"""The compiled codec against its NumPy reference."""

import os
from contextlib import suppress

import numpy as np
import pytest

from edge_pulse.codec import native
from edge_pulse.codec.moves import block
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
    new, reader = np.empty_like(old), Reader(body)
    coder.read_moves(reader, old, new, columns, mantissa_bits)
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


def test_damaged_moves_raise_nothing_but_a_patch_error(coders):
    rng, tried, accepted = np.random.default_rng(0), 0, 0
    for seed in range(300):
        old, new, *shape = random_block(seed)
        body = bytearray(coders[-1].write_moves(old, new, *shape) or rng.bytes(old.nbytes))
        body[rng.integers(min(len(body), 60))] ^= 1 << int(rng.integers(8))
        for coder in coders:
            tried += 1
            with suppress(PatchError):
                accepted += decoded(coder, body, old, *shape)[1]
    assert 0 < accepted < tried / 2  # the patch's digest is left to catch those


def test_words_that_are_not_aligned_are_coded_alike(coders):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=5000).astype("f4")
    old, new = (
        np.frombuffer(b"0" + w.tobytes(), "u4", offset=1) for w in (weights, weights + 1e-3)
    )
    (body,) = {coder.write_moves(old, new, 50, 23) for coder in coders}
    assert {decoded(coder, body, old, 50, 23) for coder in coders} == {(new.tobytes(), True)}
