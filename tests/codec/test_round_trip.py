import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_pulse.codec import EMPTY, TensorSet, apply_patch, decode, encode, encode_patch
from edge_pulse.codec.dtypes import BLOCK_WORDS, FLOAT8, NOT_IN_NUMPY

BF16 = np.dtype(ml_dtypes.bfloat16)
NATIVE = sorted({np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"}, key=str)
DTYPES = [
    *NATIVE,
    *(dtype.newbyteorder() for dtype in NATIVE if dtype.itemsize > 1),
    *NOT_IN_NUMPY.values(),
]
FLOATS = [BF16, np.dtype(ml_dtypes.float8_e5m2), *map(np.dtype, ["f2", "f4", "f8", ">f4", "c8"])]


def contents(tensors):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in tensors.items()}


def round_trip(old, new):
    """Check that each format is exact and leaves its base alone, and return the newest's size."""
    before = contents(old)
    has_float8 = any(tensor.dtype in FLOAT8 for tensor in new.values())
    for newest_format in [3] if has_float8 else [2, 3]:
        patch = encode_patch(old, new, newest_format=newest_format)
        assert patch[1] <= newest_format
        assert contents(apply_patch(old, patch)) == contents(new)
    assert contents(old) == before
    return len(patch)


def noise(rng, dtype, shape):
    size = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def trained(rng, dtype, shape, step):
    master = rng.normal(0, 0.05, shape)
    moved = master + step * rng.normal(size=shape)
    return {"w": master.astype(dtype)}, {"w": moved.astype(dtype)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7,), (33, 40)])
def test_any_bits_of_any_dtype_survive(dtype, shape):
    rng = np.random.default_rng(0)
    old, other = noise(rng, dtype, shape), noise(rng, dtype, shape)
    near = old.copy()
    near.reshape(-1).view(np.uint8)[::23] ^= 1
    round_trip({}, {"x": old})
    round_trip({"x": old}, {"x": other})
    round_trip({"x": old}, {"x": near})


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(FLOATS),
    shape=st.sampled_from([(5,), (300,), (40, 50), (3, 20, 30), (1, 700), (700, 1)]),
    size=st.sampled_from([-320, -42, -7, -1, 0, 4, 37, 307]),
    step=st.integers(-9, 2),
    share=st.sampled_from([0.02, 0.5, 1]),
    wild_share=st.sampled_from([0, 0.01, 0.5]),
)
def test_floats_of_any_size_move_any_distance(seed, dtype, shape, size, step, share, wild_share):
    rng = np.random.default_rng(seed)
    rates = np.exp(rng.normal(size=shape[-1])) * (rng.random(shape) < share)
    with np.errstate(all="ignore"):
        master = rng.normal(size=shape) * 10.0**size
        moved = master + rng.normal(size=shape) * rates * 10.0**size * 10.0**step
        pair = master.astype(dtype), moved.astype(dtype)
    for array in pair:
        wild = rng.random(shape) < wild_share
        array[wild] = noise(rng, dtype, shape)[wild]
        special = rng.random(shape) < wild_share
        array[special] = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan], special.sum())
    round_trip({"w": pair[0]}, {"w": pair[1]})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from([dtype for dtype in DTYPES if dtype.kind in "iu"]),
    reach=st.integers(0, 60),
    share=st.sampled_from([0.01, 0.2, 0.9]),
)
def test_integers_move_any_distance(seed, dtype, reach, share):
    rng = np.random.default_rng(seed)
    old = noise(rng, dtype, (50, 60))
    moves = rng.integers(-(2**reach), 2**reach, old.shape) >> rng.integers(0, 6, (50, 1))
    moves *= rng.random(old.shape) < share * rng.random(60)
    round_trip({"x": old}, {"x": (old + moves.astype(dtype)).astype(dtype)})


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from([np.float32, np.float64]),
    size=st.sampled_from([1, 6, 256, 5000]),
    spread=st.sampled_from([0.2, 5, 3000, 1e7]),
    step=st.floats(1e-35, 1e25),
    stray=st.sampled_from([None, 0.1234, np.nan, np.inf]),
)
def test_grids_survive_negative_zeros_and_strays(seed, dtype, size, spread, step, stray):
    rng = np.random.default_rng(seed)
    master = rng.normal(0, spread, size)
    moved = master + rng.normal(0, 0.2, size)
    old, new = (np.rint(values).astype(dtype) * dtype(step) for values in (master, moved))
    if stray:
        old[rng.integers(size)] = new[rng.integers(size)] = stray
    round_trip({"w": old}, {"w": new})
    round_trip({}, {"w": new})


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_signed_zeros_and_nan_patterns_are_carried(dtype):
    old = np.array([0.0, np.nan, -0.0, 1.0], dtype)
    new = np.array([-0.0, np.nan, 0.0, 1.0], dtype)
    new.view(f"u{dtype.itemsize}")[1] += 1
    round_trip({"w": old}, {"w": new})


def test_transposed_strided_and_mixed_tensors_survive():
    grid = np.arange(60.0).reshape(6, 10)
    new = {
        "transposed": grid.T,
        "strided": grid[::-2, 1::3],
        "broadcast": np.broadcast_to(np.float32(3), (4, 5)),
        "unaligned": np.frombuffer(bytes(range(41)), np.float32, offset=1),
        "mask": grid > 7,
        "empty": grid[:0],
        "count": np.int64(9),
        "größe/😀": grid.astype(BF16),
        "": grid[0],
    }
    round_trip({}, new)
    round_trip({name: np.ones_like(value) for name, value in new.items()}, new)


def test_tensors_are_added_removed_reshaped_and_retyped():
    rng = np.random.default_rng(0)
    names = ["kept", "removed", "reshaped", "retyped", "viewed", "grown", "emptied"]
    old = {name: rng.normal(size=(4, 6)).astype("f4") for name in names}
    new = {
        "added": np.arange(3),
        "kept": old["kept"],
        "reshaped": old["reshaped"].reshape(2, 12) + 1,
        "retyped": old["retyped"].astype("f2"),
        "viewed": old["viewed"].view("u1"),
        "grown": np.ones((5, 6), "f4"),
        "emptied": np.ones((0, 6), "f4"),
    }
    round_trip(old, new)
    round_trip(new, old)
    round_trip(old, {})


@pytest.mark.parametrize("shape", [(BLOCK_WORDS + 5,), (1100, 500), (2, BLOCK_WORDS + 1)])
@pytest.mark.parametrize("step", [3e-7, 1e-3])
def test_tensors_span_blocks(shape, step):
    old, new = trained(np.random.default_rng(0), BF16, shape, step)
    assert round_trip(old, new) < new["w"].nbytes * (0.01 if step < 1e-6 else 0.4)


def test_unchanged_renamed_and_repeated_tensors_cost_no_values():
    weights = noise(np.random.default_rng(0), np.dtype("f4"), (100, 100))
    frozen = {f"frozen.{index}": np.roll(weights, index) for index in range(50)}
    assert round_trip(frozen, frozen) == round_trip({}, {}) == 23
    assert round_trip({"w": weights}, {"module.w": weights}) < 50
    assert round_trip({}, {"a": weights, "b": weights.copy()}) < weights.nbytes + 50


@pytest.mark.parametrize("size", [3000, 3_500_000])
def test_an_edited_file_costs_about_its_edit(size):
    rng = np.random.default_rng(0)
    old, inserted = rng.bytes(size), rng.bytes(size // 3)
    new = old[:1000] + inserted + old[1000:-500] + b"end"
    sets = [{"file": np.frombuffer(data, np.uint8)} for data in (old, new)]
    assert round_trip(*sets) < len(inserted) * 1.02 + 100
    assert round_trip(*reversed(sets)) < 600 + size // 100


def test_a_grid_patch_is_near_the_entropy_of_its_moves():
    rng = np.random.default_rng(0)
    indices = np.rint(rng.normal(0, 9, (256, 256)))
    moves = (rng.random(indices.shape) < 0.02) * rng.choice([-1, 1], indices.shape)
    old, new = (
        {"w": k.astype(int).astype("f4") * np.float32(0.00731)} for k in (indices, indices + moves)
    )
    share = np.mean(moves != 0)
    entropy_bits = share * (1 - np.log2(share)) - (1 - share) * np.log2(1 - share)
    assert round_trip(old, new) < 1.02 * entropy_bits * moves.size / 8 + 32
    assert round_trip({}, new) < 0.18 * new["w"].nbytes


def test_uneven_rows_and_columns_are_cheaper_than_the_same_moves_shuffled():
    rng = np.random.default_rng(0)
    old = rng.normal(0, 0.05, (128, 128))
    moves = rng.normal(0, 1e-3, old.shape) * rng.lognormal(size=128) * rng.lognormal(size=(128, 1))
    shuffled = rng.permutation(moves.ravel()).reshape(old.shape)
    uneven, even = (
        round_trip({"w": old.astype(BF16)}, {"w": (old + step).astype(BF16)})
        for step in (moves, shuffled)
    )
    assert uneven < 0.92 * even


def test_bf16_values_cost_no_more_in_float32():
    pair = trained(np.random.default_rng(0), BF16, (100, 100), 1e-3)
    widened = [{"w": tensors["w"].astype("f4")} for tensors in pair]
    assert round_trip(*widened) < 1.02 * round_trip(*pair)


def test_a_tensor_goes_whole_when_its_base_is_no_help():
    old, _ = trained(np.random.default_rng(0), "f4", (200, 200), 0)
    assert round_trip(old, {"w": np.zeros_like(old["w"])}) < 120


def test_the_same_sets_give_the_same_patch_in_any_order():
    old, new = trained(np.random.default_rng(0), "f4", (64, 64), 1e-3)
    new["b"] = np.arange(5)
    assert encode_patch(old, new) == encode_patch(old, dict(reversed(new.items())))


def test_applied_tensors_are_writable_and_share_nothing():
    old = {"same": np.arange(9.0), "moved": np.arange(4)}
    twin = np.arange(4) + 7
    new = {"same": old["same"], "renamed": old["same"], "moved": twin, "twin": twin}
    result = list(apply_patch(old, encode_patch(old, new)).values())
    for index, array in enumerate(result):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, x) for x in [*old.values(), *result[:index]])
    assert all(array.flags.writeable for array in old.values())


def test_decode_shares_unchanged_tensors_with_its_base():
    old = TensorSet({"frozen": np.arange(9.0), "head": np.zeros(3)})
    new = TensorSet({"frozen": np.arange(9.0), "head": np.ones(3)})
    result = decode(old, encode(old, new))
    assert result == new == decode(EMPTY, encode(EMPTY, new))
    assert result["frozen"] is old["frozen"]
    assert not result["head"].flags.writeable
