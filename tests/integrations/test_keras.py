import os
import subprocess
import sys

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers

from edge_pulse import EdgePulseError, Publisher, Release, apply_patch, encode_patch, load_into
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
    chosen = "fitted_one or that_load or nested_models or left_alone or predict or mixed"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)


def functional(wire):
    inputs = keras.Input((6,))
    return keras.Model(inputs, wire(inputs))


def published(model, fleet, broker, **options):
    with PublishCallback(fleet, broker, **options) as callback:
        callback(model, 1)
    with Publisher(fleet, broker) as publisher:
        return publisher.latest


@pytest.mark.parametrize(
    "wire",
    [
        lambda x: layers.Dense(2)(keras.ops.clip(x, -5, 5)),
        lambda x: layers.Dense(2)(layers.ReLU(max_value=6)(x)),
        lambda x: layers.Dense(2, layers.ReLU(max_value=6))(x),
        lambda x: layers.Dense(2)(layers.Add()([x, x])),
    ],
)
def test_what_only_large_observations_show_is_not_dropped(wire, fleet, no_broker):
    assert "policy.json" not in published(functional(wire), fleet, no_broker).files


def test_nested_models_and_shared_layers_run(fleet, no_broker):
    shared, inner = layers.Dense(6, "tanh"), functional(layers.Dense(6, "gelu"))
    head = keras.Sequential([layers.Dense(4), layers.ELU(), layers.Dense(2)])
    model = functional(lambda x: head(shared(inner(shared(x)))))
    release = published(model, fleet, no_broker)
    assert np.abs(actions_of(release, UNSEEN) - acted(model)).max() < 1e-5


def test_mixed_precision_runs_on_its_float32_weights(fleet, no_broker):
    hidden = [layers.Dense(size, "relu", dtype="mixed_bfloat16") for size in (32, 2)]
    model = keras.Sequential([keras.Input((6,)), *hidden])
    expected = keras.ops.convert_to_numpy(keras.ops.cast(model(UNSEEN), "float32"))
    assert rms(actions_of(published(model, fleet, no_broker), UNSEEN) - expected) < 0.05


def test_keep_exact_under_a_budget(fleet, no_broker):
    model, options = network(), {"action_error": 0.01, "observations": X}
    release = published(model, fleet, no_broker, keep_exact=["dense.*"], **options)
    assert np.array_equal(release.weights["dense.weight"].T, model.layers[1].get_weights()[0])
    assert not np.array_equal(release.weights["dense_1.weight"].T, model.layers[2].get_weights()[0])


def test_a_reused_callback_sends_only_what_was_fitted(fleet, no_broker):
    callback = PublishCallback(fleet, no_broker, every_s=3600)
    trained(callback)
    network().fit(X, Y, epochs=1, initial_epoch=1, verbose=0, callbacks=[callback])
    assert callback.receipt.version == 2
    model = trained(callback, layers.Dense(3))
    with Publisher(fleet, no_broker) as publisher:
        assert np.abs(actions_of(publisher.latest, UNSEEN) - acted(model)).max() < 1e-5


def test_fitting_is_left_alone(fleet, no_broker):
    plain = trained(keras.callbacks.Callback(), layers.Dropout(0.2, seed=1), shuffle=False)
    callback = PublishCallback(fleet, no_broker, every_s=0)
    model = trained(callback, layers.Dropout(0.2, seed=1), shuffle=False)
    assert np.array_equal(acted(model), acted(plain)) and callback.receipt.version >= 16


def test_a_new_normaliser_reaches_predict_in_a_frozen_model_in_a_dict():
    trainers, robots = network(), network()
    trainers.layers[0].adapt(X)
    robots.trainable = False
    robots.predict(UNSEEN, verbose=0)
    load_into({"actor": robots}, release_of({"actor": trainers}))
    assert np.array_equal(acted(robots), acted(trainers))
    assert np.abs(robots.predict(UNSEEN, verbose=0) - acted(trainers)).max() < 1e-5
    with pytest.raises(EdgePulseError, match="build it"):
        release_of({"actor": trainers, "critic": keras.Sequential([layers.Dense(2)])})


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it needs TensorFlow")
def test_a_gradient_tape_loop_on_a_module_that_holds_a_keras_model(fleet, no_broker):
    import tensorflow as tf

    trainers, robots = tf.Module(), tf.Module()
    for module in trainers, robots:
        module.scale, module.actor = tf.Variable(1.0), network()
    model, optimizer = trainers.actor, keras.optimizers.SGD(0.1)
    with PublishCallback(fleet, no_broker) as callback:
        for step in tf.range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(X) - Y) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            callback(model, step)
    with Publisher(fleet, no_broker) as publisher:
        assert np.abs(actions_of(publisher.latest, UNSEEN) - acted(model)).max() < 1e-5
    assert np.array_equal(acted(load_into(robots, release_of(trainers)).actor), acted(model))


def test_freezing_does_not_swap_variables_without_names():
    def layer_of(trainable, *values):
        layer = keras.Layer()
        for value, is_trained in zip(values, (trainable, True), strict=True):
            layer.add_weight(shape=(), trainable=is_trained).assign(value)
        return layer

    frozen = load_into(layer_of(False, 0, 0), release_of(layer_of(True, 1, 2)))
    assert frozen.non_trainable_weights[0].numpy() == 1
