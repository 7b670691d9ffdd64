import os
import subprocess
import sys

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers

from edge_pulse import EdgePulseError, Release, apply_patch, encode_patch, load_into
from edge_pulse_cloud.keras import PublishCallback
from support.events import events_in
from support.following import actions_of, following, rms

X, UNSEEN = np.random.default_rng(0).normal(3, 2, (2, 512, 6)).astype(np.float32)
Y = np.sin(X[:, :2])


def network(*more):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(64, "swish"), *more, layers.Dense(64, use_bias=False), layers.ReLU()]
    model = keras.Sequential(
        [keras.Input((6,)), layers.Normalization(), *hidden, layers.Dense(2, "tanh")]
    )
    model.compile("adam", "mse")
    return model


def trained(callback, *more, **options):
    model = network(*more)
    model.layers[0].adapt(X)
    model.fit(X, Y, batch_size=64, epochs=2, verbose=0, callbacks=[callback], **options)
    return model


def acted(model):
    return keras.ops.convert_to_numpy(model(UNSEEN))


def release_of(weights):
    return Release(1, "", apply_patch({}, encode_patch({}, weights)), {}, {})


@pytest.fixture
def held(fleet, broker, enroll):
    with following(fleet, broker, enroll("robot")) as last:
        yield last


def test_a_device_and_another_model_act_as_the_fitted_one(fleet, broker, held):
    callback = PublishCallback(fleet, broker.url, every_s=3600)
    model = trained(callback, layers.Dropout(0.2))
    release = held(callback)
    assert (release.version, release.metadata["step"]) == (2, 16)
    assert np.abs(actions_of(release, UNSEEN) - acted(model)).max() < 1e-5
    assert np.array_equal(acted(load_into(network(layers.Dropout(0.2)), release)), acted(model))


def test_a_budget(fleet, broker, held):
    callback = PublishCallback(fleet, broker.url, every_s=0, action_error=0.01, observations=X)
    model = trained(callback)
    release = held(callback)
    assert 1e-4 < rms(actions_of(release, UNSEEN) - acted(model)) < 0.013
    assert callback.receipt.patch_bytes < sum(w.nbytes for w in release.weights.values()) / 20
    with pytest.raises(EdgePulseError, match="observations="):
        PublishCallback(fleet, broker.url, action_error=0.01)


def test_a_loop_of_ones_own_in_bf16(fleet, broker, held):
    model = network()
    with PublishCallback(fleet, broker.url, precision="bf16") as callback:
        for step in range(3):
            model.train_on_batch(X, Y)
            callback(model, step)
    release = held(callback)
    assert release.metadata["step"] == 2
    assert release.weights["dense.weight"].dtype == ml_dtypes.bfloat16
    assert 0 < rms(actions_of(release, UNSEEN) - acted(model)) < 0.05


def test_other_layers_ship_as_tensors_that_load(fleet, broker, held, caplog):
    callback = PublishCallback(fleet, broker.url)
    model = trained(callback, layers.BatchNormalization())
    release = held(callback)
    (warning,) = events_in(caplog, "plain_tensors")
    assert "BatchNormalization" in warning.message and "policy.json" not in release.files
    other = load_into(network(layers.BatchNormalization()), release)
    assert np.array_equal(acted(other), acted(model))


def test_a_layer_that_does_more_than_it_shows_is_not_offered_as_runnable(fleet, broker, held):
    inputs = keras.Input((6,))
    model = keras.Model(inputs, 2 * layers.Dense(2)(inputs))
    with PublishCallback(fleet, broker.url) as callback:
        callback(model, 1)
    assert "policy.json" not in held(callback).files


def test_names_survive_saving_and_do_not_depend_on_earlier_models(tmp_path):
    model = network(layers.LayerNormalization())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    names = list(release_of(model).weights)
    assert names == list(release_of(loaded).weights) and "dense_2.bias" in names


def test_a_release_that_does_not_fit_changes_nothing():
    model, other = network(), network(layers.Dense(8))
    before = acted(model)
    with pytest.raises(EdgePulseError, match=r"dense_1.kernel is \(64, 8\)"):
        load_into(model, release_of(other))
    assert np.array_equal(acted(model), before)
    with pytest.raises(EdgePulseError, match="build it"):
        load_into(keras.Sequential([layers.Dense(2)]), release_of(other))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it starts the others")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_other_backends(backend):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "fitted_one or that_load"]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
