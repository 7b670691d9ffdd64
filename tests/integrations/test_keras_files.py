"""Files that Keras saved while it trained. With `-s`, it prints the sizes of their patches."""

import keras
import numpy as np
import pytest
from keras import layers

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.bundle.release import pack
from edge_pulse.codec import TensorSet, encode
from edge_pulse.containers import hdf5
from edge_pulse_cloud.checkpoints import ReadOptions, read_checkpoint

X = np.random.default_rng(0).normal(size=(640, 17)).astype(np.float32)
Y = np.sin(X[:, :6])
FILES = ReadOptions(files=True)


def network(dtype="float32", is_frozen=False, seed=0):
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(256, "tanh", dtype=dtype, trainable=not is_frozen) for _ in range(2)]
    model = keras.Sequential([keras.Input((17,)), *hidden, layers.Dense(6, dtype=dtype)])
    model.compile(keras.optimizers.Adam(3e-4), "mse")
    return model


def save(model, path):
    if path.suffix == ".json":
        model.save_weights(path, max_shard_size=270_000 / 2**30)
    elif path.name.endswith(".weights.h5"):
        model.save_weights(path)
    else:
        model.save(path)


def two_saves(model, folder, name):
    """Ten steps apart."""
    for epoch in range(2):
        model.fit(X, Y, batch_size=64, verbose=0, shuffle=False)
        (folder / str(epoch)).mkdir()
        save(model, folder / str(epoch) / name)
        yield read_checkpoint(folder / str(epoch), FILES).files


def acted(model):
    return keras.ops.convert_to_numpy(keras.ops.cast(model(X), "float32"))


def as_bytes(files):
    return {f"f/{name}": np.frombuffer(data, np.uint8) for name, data in files.items()}


@pytest.mark.parametrize(
    ("name", "dtype", "is_frozen"),
    [
        ("model.weights.h5", "float32", False),
        ("model.weights.h5", "bfloat16", False),
        ("model.weights.h5", "float16", True),
        ("model.keras", "float32", False),
        ("model.keras", "float32", True),
        ("model.h5", "float32", False),
        ("model.weights.json", "float32", False),
    ],
)
def test_a_robot_gets_a_tensor_patch_and_loads_the_file(
    tmp_path, fleet, broker, enroll, name, dtype, is_frozen
):
    model = network(dtype, is_frozen)
    if dtype == "float16":
        model.compile("sgd", "mse")  # Adam's epsilon is too small for it
    saves, identity = list(two_saves(model, tmp_path, name)), enroll("robot")
    with Publisher(fleet, broker.url) as publisher, Subscriber(identity, broker.url) as robot:
        for files in saves:
            receipt = publisher.publish({}, files=files)
            release = robot.wait(receipt.version - 1, 60)
            assert release.files == files

    for file, data in release.files.items():
        (tmp_path / file).write_bytes(data)
    if "weights" in name:
        (loaded := network(dtype, is_frozen, seed=1)).load_weights(tmp_path / name)
    else:
        loaded = keras.saving.load_model(tmp_path / name, compile=False)
    np.testing.assert_array_equal(acted(loaded), acted(model))

    pieces = [(array.dtype.name, array.shape) for array in pack({}, files, {}).values()]
    assert all((dtype, tuple(weight.shape)) in pieces for weight in model.weights)
    file_bytes = sum(map(len, files.values()))
    byte_delta = len(encode(*(TensorSet.copy_of(as_bytes(files)) for files in saves)))
    print(f"\n{name} {dtype} {is_frozen=}: {file_bytes=} {byte_delta=} {receipt.patch_bytes=}")
    assert receipt.patch_bytes < byte_delta
    assert not is_frozen or receipt.patch_bytes < file_bytes / 10


def test_a_model_that_was_never_compiled_saves_no_optimiser(tmp_path):
    model = network()
    model.fit(X, Y, batch_size=640, verbose=0)
    keras.Model(model.inputs, model.outputs).save_weights(path := tmp_path / "model.weights.h5")
    assert len(hdf5.find_spans(path.read_bytes())) == len(model.weights)
    (loaded := network(seed=1)).load_weights(path)
    np.testing.assert_array_equal(acted(loaded), acted(model))


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras", "model.h5"])
def test_a_diverged_model_is_refused_and_so_is_one_without_files(tmp_path, name):
    model = network()
    model.weights[-1].assign(np.full(6, np.nan, np.float32))
    save(model, tmp_path / name)
    with pytest.raises(EdgePulseError, match="NaN"):
        read_checkpoint(tmp_path / name, FILES)
    with pytest.raises(EdgePulseError, match=r"Keras.*; pass --files"):
        read_checkpoint(tmp_path / name)
