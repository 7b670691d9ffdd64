"""What only large tensors meet: several blocks, the checksum of the base, and threads."""

import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

from edge_pulse.codec import TensorSet, apply_patch, decode, encode, encode_patch, scan, tensors
from edge_pulse.codec import patch as patch_module
from edge_pulse.codec.blocks import Mode
from edge_pulse.codec.dtypes import BLOCK_WORDS
from edge_pulse.codec.wire import Stretch
from edge_pulse.errors import PatchError

BF16 = np.dtype(ml_dtypes.bfloat16)
FIRST_RECORD = 23


def sparse_update(dtype=BF16, shape=(2 * BLOCK_WORDS + 3,), seed=0):
    rng = np.random.default_rng(seed)
    old = rng.normal(0, 0.03, shape) * 10.0 ** rng.integers(-4, 1, shape)
    new = old + (rng.random(shape) < 0.01) * rng.normal(0, 1e-4, shape)
    new.flat[[0, -1]] = -0.0, np.nan
    return old.astype(dtype), new.astype(dtype)


def checked_patch(old, new, **options):
    patch = encode_patch({"w": old}, {"w": new}, **options)
    assert apply_patch({"w": old}, patch)["w"].tobytes() == new.tobytes()
    return patch


@pytest.fixture
def idle_cores(monkeypatch):
    monkeypatch.setattr(patch_module, "usable_threads", lambda: 3)


@pytest.fixture
def hashed(monkeypatch):
    """The size and the thread of each hashing of a large tensor."""
    calls, blake3 = [], tensors.blake3

    def noting(data):
        if len(data) > BLOCK_WORDS:
            calls.append((len(data), threading.current_thread()))
        return blake3(data)

    monkeypatch.setattr(tensors, "blake3", noting)
    return calls


@pytest.mark.parametrize("dtype", [BF16, "f2", "f4", ">f4", "f8", "c8"], ids=str)
@pytest.mark.parametrize("shape", [(BLOCK_WORDS + 1,), (601, 999)])
@pytest.mark.parametrize("newest_format", [2, 3])
def test_sparse_blocks_are_exact(dtype, shape, newest_format):
    old, new = sparse_update(dtype, shape)
    assert len(checked_patch(old, new, newest_format=newest_format)) < new.nbytes // 40


def test_a_large_grid_keeps_its_coding():
    rng = np.random.default_rng(0)
    old = rng.integers(-300, 300, 2 * BLOCK_WORDS)
    new = old + (rng.random(old.size) < 0.01)
    patch = checked_patch(*(steps.astype("f4") * np.float32(0.0123) for steps in (old, new)))
    assert patch[FIRST_RECORD] == Mode.GRID_MOVES


@pytest.mark.parametrize("blocks", [2, 17])  # a larger base is checked only after a failure
@pytest.mark.parametrize("position", [0, 77_777, -1])
def test_one_wrong_bit_in_a_large_base_is_named(position, blocks):
    old, new = (np.resize(x, blocks * BLOCK_WORDS) for x in sparse_update(shape=(100_003,)))
    new[:] = np.where(np.arange(new.size) < 1000, new, old)
    patch = checked_patch(old, new)
    old.view("u2")[position] ^= 1
    with pytest.raises(PatchError, match="another base"):
        apply_patch({"w": old}, patch)


def test_a_base_that_fools_the_checksum_is_still_refused():
    old, new = sparse_update()
    patch = checked_patch(old, new)
    old[[8, 12]] = old[[12, 8]]
    with pytest.raises(PatchError, match="damaged"):
        apply_patch({"w": old}, patch)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("size", [1, 13, 300_001])
def test_the_scan_matches_a_plain_comparison(dtype, size):
    rng = np.random.default_rng(0)
    old = rng.integers(0, np.iinfo(dtype).max, size + 1, dtype)[1:]  # not aligned to 8 bytes
    limit = np.iinfo(dtype).max // 20
    positions, words = scan.small_floats(old, limit)
    assert np.array_equal(positions, (old << 1 >> 1 < limit).nonzero()[0])
    assert np.array_equal(words, old[positions])


def test_tensors_that_only_look_alike_are_not_taken_for_twins():
    old, _ = sparse_update()
    near = old.copy()
    near[1] = 5
    base, new = {"a": old}, {"a": near, "b": old, "c": near, "d": -near}
    patch = encode_patch(base, new)
    assert TensorSet(apply_patch(base, patch)) == TensorSet(new)
    assert len(patch) < len(encode_patch({}, {"d": -near})) + 1000


def test_threads_change_no_byte_and_end_with_the_call(idle_cores):
    pairs = {f"w{seed}": sparse_update(seed=seed) for seed in range(4)}
    old, new = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    before = set(threading.enumerate())
    patch = encode_patch(old, new)
    assert patch == encode(TensorSet(old), TensorSet(new))
    assert TensorSet(apply_patch(old, patch)) == TensorSet(new)
    with pytest.raises(PatchError, match="damaged"):
        apply_patch(old, patch[:-9])
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("coder", ["native", "numpy"])
def test_moves_are_read_through_a_window(coder, monkeypatch):
    rng = np.random.default_rng(0)
    sizes = {**{f"small{n}": 3000 + n for n in range(20)}, "with a length": 2**17}
    old = TensorSet({name: rng.normal(size=size).astype("f4") for name, size in sizes.items()})
    new = TensorSet({name: w + 1e-4 * w[::-1] for name, w in old.items()})
    patch, fetched = encode(old, new), []

    def fetch(start, size):
        fetched.append(size)
        return patch[start : start + size]

    monkeypatch.setenv("EDGE_PULSE_CODEC", coder)
    monkeypatch.setattr(Stretch, "BLOCK_BYTES", 100)
    assert decode(old, Stretch(fetch, len(patch))) == new
    assert len(fetched) > 2 and sum(fetched) <= 2 * len(patch)
    with pytest.raises(PatchError, match="damaged"):
        decode(old, Stretch(fetch, len(patch) - 1))


def test_an_unchanged_tensor_is_hashed_once(hashed):
    frozen, _ = sparse_update()
    encode_patch({"frozen": frozen}, {"frozen": frozen.copy()})
    assert len(hashed) == 1


def test_a_device_hashes_only_what_changed_and_on_its_own_thread(idle_cores, hashed):
    (old, new), (frozen, _) = sparse_update(), sparse_update(shape=(BLOCK_WORDS,))
    base = TensorSet({"w": old, "frozen": frozen})
    patch = encode(base, TensorSet({"w": new, "frozen": frozen}))
    hashed.clear()
    decode(base, patch)
    assert hashed == [(new.nbytes, threading.current_thread())]


def test_encoding_works_after_a_fork_and_at_exit():
    script = """
import atexit, os, numpy as np
from edge_pulse.codec import EMPTY, TensorSet, encode
def patch():
    return encode(EMPTY, TensorSet({"w": np.arange(1 << 18)}), threads=3)
first = patch()
if os.fork() == 0:
    os._exit(patch() != first)
atexit.register(lambda: print(os.wait()[1], patch() == first))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"0", b"True"], done.stderr
