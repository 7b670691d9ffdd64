import ml_dtypes
import numpy as np
import pytest

from edge_pulse.codec import EMPTY, TensorSet, apply_patch, encode_patch, to_array
from edge_pulse.errors import EdgePulseError


def test_the_digest_covers_names_dtypes_shapes_and_bytes_but_not_order():
    zeros = np.zeros(4, "f4")
    variants = [
        {},
        {"a": zeros},
        {"b": zeros},
        {"a": zeros.view("i4")},
        {"a": zeros.view(">f4")},
        {"a": zeros.reshape(2, 2)},
        {"a": -zeros},
        {"a": zeros, "b": zeros},
    ]
    digests = {TensorSet(variant).digest for variant in variants}
    assert len(digests) == len(variants)
    assert TensorSet({"b": zeros, "a": zeros}).digest in digests
    assert (len(EMPTY.digest), EMPTY.nbytes) == (32, 0)


def test_a_set_takes_arrays_over_and_is_read_only():
    array = np.arange(6.0)
    tensors = TensorSet({"a": array})
    assert np.shares_memory(tensors["a"], array)
    assert tensors.nbytes == 48
    with pytest.raises(ValueError, match="read-only"):
        tensors["a"][0] = 1


def test_a_copy_keeps_its_values_and_shares_only_identical_tensors():
    live = {"frozen": np.full(3, np.nan), "head": np.zeros(3), "view": np.eye(3).T}
    first = TensorSet.copy_of(live)
    live["head"] *= -1
    live["view"] += 1
    second = TensorSet.copy_of(live, like=first)
    live["frozen"][:] = 0
    assert second["frozen"] is first["frozen"]
    assert np.isnan(first["frozen"]).all()
    assert np.signbit(second["head"]).all()
    assert not np.signbit(first["head"]).any()
    assert (first["view"] == np.eye(3)).all()


@pytest.mark.parametrize(
    "value",
    [
        1.5,
        [1, 2],
        None,
        np.array(["text"]),
        np.array([object()]),
        np.zeros(2, "f4,i4"),
        np.zeros(2, "V2"),
        np.zeros(2, "datetime64[s]"),
        np.zeros(2, ml_dtypes.int4),
        np.ma.masked_array([1, 2], [True, False]),
    ],
)
def test_other_values_are_refused_by_name(value):
    with pytest.raises(EdgePulseError, match="'odd'"):
        encode_patch({}, {"odd": value})


@pytest.mark.parametrize("name", [3, b"w", "\ud800", "é" * 513])
def test_other_names_are_refused(name):
    with pytest.raises(EdgePulseError, match="rename"):
        encode_patch({}, {name: np.zeros(1)})


def test_a_set_must_be_a_mapping_of_bounded_size():
    with pytest.raises(EdgePulseError, match="mapping"):
        encode_patch({}, np.zeros(1))
    with pytest.raises(EdgePulseError, match="too many"):
        encode_patch({}, dict.fromkeys(map(str, range(65_537)), np.zeros(1)))


def test_torch_tensors_are_accepted_or_refused_by_name():
    torch = pytest.importorskip("torch")
    tensors = {
        "weight": torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T),
        "bf16": torch.tensor([1.5, 9, -2], dtype=torch.bfloat16, requires_grad=True)[::2],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "count": torch.tensor(7),
        "float8": torch.tensor([1.5, -448]).to(torch.float8_e4m3fn),
    }
    result = apply_patch({}, encode_patch({}, tensors))
    assert {name: (str(array.dtype), array.tolist()) for name, array in result.items()} == {
        "weight": ("float32", [[1, 3], [2, 4]]),
        "bf16": ("bfloat16", [1.5, -2]),
        "conjugate": ("complex64", [1 - 2j]),
        "negated": ("float32", [-2]),
        "count": ("int64", 7),
        "float8": ("float8_e4m3fn", [1.5, -448]),
    }
    for value in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(EdgePulseError, match="'odd'"):
            to_array("odd", value)
