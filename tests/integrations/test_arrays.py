from collections import UserDict

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx, struct

from edge_pulse import EdgePulseError, Release, apply_patch, encode_patch, load_into


@struct.dataclass
class Statistics:
    mean: jax.Array
    count: int


def release_of(weights):
    return Release(1, "", apply_patch({}, encode_patch({}, weights)), {}, {})


def tree(value):
    kernel = jnp.full((2, 3), value, jnp.bfloat16)
    return Statistics(jnp.full(2, value), int(value)), {"params": {"a": [kernel, None, kernel]}}


def test_a_jax_tree_is_patched_and_loaded_as_a_new_tree():
    old, new = tree(1.0), tree(2.0)
    weights = apply_patch(old, encode_patch(old, new))
    assert list(weights) == ["0.count", "0.mean", "1.params.a.0", "1.params.a.2"]
    assert weights["1.params.a.0"].dtype == ml_dtypes.bfloat16
    loaded = load_into(old, Release(1, "", weights, {}, {}))
    assert jax.tree.structure(loaded) == jax.tree.structure(new)
    for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(new), strict=True):
        assert (
            type(got) is type(wanted) and np.asarray(got).tobytes() == np.asarray(wanted).tobytes()
        )


def test_the_state_of_an_nnx_model():
    first, second = (nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    nnx.update(second, load_into(nnx.state(second), release_of(nnx.state(first))))
    assert np.array_equal(first(jnp.ones(3)), second(jnp.ones(3)))


def test_what_has_no_values_here_is_refused_by_name():
    with pytest.raises(EdgePulseError, match="'key' cannot be read"):
        encode_patch({}, {"key": jax.random.key(0)})
    with pytest.raises(EdgePulseError, match="outside jit"):
        jax.jit(lambda x: encode_patch({}, {"w": x}))(jnp.ones(2))


class Module(tf.Module):
    def __init__(self, value):
        self.w = tf.Variable(tf.fill((2, 2), tf.constant(value, tf.bfloat16)))
        self.b = tf.Variable([value])


def test_tensorflow_variables_are_loaded_in_place_and_share_no_memory():
    release, module = release_of(Module(3.0)), Module(0.0)
    assert load_into(module, release) is module
    module.b.assign_add([1.0])
    assert module.b.numpy() == [4] and (module.w.numpy() == 3).all()
    assert release.weights["0"] == [3]
    variables = {"b": tf.Variable([0.0], dtype=tf.float16)}
    with pytest.raises(EdgePulseError, match="too large for float16"):
        load_into(variables, release_of({"b": tf.constant([1e6])}))


def test_odd_leaves_are_loaded_or_refused():
    target = {"w": jnp.zeros(2), "n": 0, "v": np.zeros(1), "key": jax.random.key(0)}
    release = release_of({"w": jnp.ones(2), "n": np.int32(3), "v": np.ones(1)})
    loaded = load_into(target, release, strict=False)
    assert (loaded["n"], loaded["v"], loaded["key"]) == (3, [1], target["key"])
    with pytest.raises(EdgePulseError, match="cannot go into a key"):
        load_into(target, release_of({"key": np.int32(1)}), strict=False)
    with pytest.raises(EdgePulseError, match="int32 cannot hold"):
        load_into({"n": jnp.int32(0)}, release_of({"n": np.int64(2**40)}))


def test_a_container_that_jax_does_not_know_is_not_returned_stale():
    with pytest.raises(EdgePulseError, match="cannot rebuild"):
        load_into(UserDict(w=jnp.zeros(2)), release_of({"w": jnp.ones(2)}))
