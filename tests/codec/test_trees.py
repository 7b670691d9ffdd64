from collections import namedtuple

import numpy as np
import pytest

from edge_pulse import EdgePulseError, apply_patch, encode_patch

W = np.ones(3, np.float32)


def test_a_tree_gives_the_patch_of_its_flat_names():
    tree = namedtuple("Pair", "norm layers")({"count": 3, "none": None}, [{"w": W}, (2 * W,)])
    flat = {"norm.count": np.int64(3), "layers.0.w": W, "layers.1.0": 2 * W}
    assert encode_patch({}, tree) == encode_patch({}, flat)
    assert apply_patch(tree, encode_patch(flat, flat)).keys() == flat.keys()


def test_a_torch_module_stands_for_its_state_dict():
    module = pytest.importorskip("torch").nn.Linear(2, 2)
    assert encode_patch({}, module) == encode_patch({}, module.state_dict())
    assert "actor.bias" in apply_patch({}, encode_patch({}, {"actor": module}))


def circle():
    node = {}
    node["self"] = node
    return node


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": {"b": W}, "a.b": W}, "both be named 'a.b'"),
        (circle(), "contains itself"),
        ({"a": {"b": "text"}}, "'a.b' is a str"),
        ({"a": {"b": [1.0, 2.0]}}, "'a.b' is a list"),
        ([W] * 70_000, "over 65536 tensors"),
        (W, "got a ndarray"),
    ],
)
def test_a_wrong_tree_is_refused(weights, message):
    with pytest.raises(EdgePulseError, match=message):
        encode_patch({}, weights)
