"""HDF5 files as h5py writes them, with h5py as the judge of what they hold."""

import io
import json
import random
import struct
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.bundle.release import pack, unpack
from edge_pulse.cli.main import main
from edge_pulse.codec import TensorSet, decode, encode
from edge_pulse.containers import hdf5
from edge_pulse.containers.spans import MalformedError
from edge_pulse_cloud.checkpoints import IncompleteError, ReadOptions, read_checkpoint
from edge_pulse_cloud.watch.folder import JobFolder
from support.released import Released
from support.watching import job_in

FILES = ReadOptions(files=True)
KERNEL = "layers/dense/vars/0"


def weights(step=0, dtype=np.float32):
    start, change = np.random.default_rng(0).normal(size=(2, 4, 64, 64))
    layers = (start + 1e-3 * step * change).astype(dtype)
    return {f"layers/dense_{number}/vars/0": layer for number, layer in enumerate(layers)}


def h5(tensors, libver=None, **options):
    out = io.BytesIO()
    with h5py.File(out, "w", libver=libver) as file:
        for name, array in tensors.items():
            file.create_dataset(name, data=array, **options).attrs["dtype"] = array.dtype.name
    return out.getvalue()


def keras_zip(tensors, compression=zipfile.ZIP_STORED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(zipfile.ZipInfo("config.json"), "{}")
        archive.writestr(zipfile.ZipInfo("model.weights.h5"), h5(tensors), compression)
    return out.getvalue()


both_formats = pytest.mark.parametrize("save", [h5, keras_zip])


def content_of(data):
    content = TensorSet.copy_of(pack({}, {"model": data}, {}))
    assert unpack(1, content).files == {"model": data}
    return content


def found_in(data):
    return {s.name: s.view_of(data) for s in hdf5.find_spans(data)}


@both_formats
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_patch_costs_little_more_than_its_tensors(save, dtype):
    steps = weights(0, dtype), weights(1, dtype)
    old, new = (content_of(save(tensors)) for tensors in steps)
    patch = encode(old, new)
    assert unpack(2, decode(old, patch)).files == {"model": save(steps[1])}
    assert len(patch) <= len(encode(*map(TensorSet.copy_of, steps))) + 100


def test_tensors_keep_their_pairs_when_they_are_written_in_another_order():
    old, new = h5(weights()), h5(dict(reversed(weights().items())))
    assert len(encode(content_of(old), content_of(new))) < 1000


def test_every_dataset_is_found_with_its_type_and_shape_in_a_large_and_deep_file():
    dtypes = ["f2", "f4", "f8", "i1", "u1", "i2", "u4", "i8", ml_dtypes.bfloat16]
    shapes = [(), (3,), (2, 5), (2, 1, 3, 2)]
    generator = np.random.default_rng(0)
    tensors = {
        f"{'deep/' * (n % 3)}{n}": generator.uniform(0, 99, shapes[n % 4]).astype(dtypes[n % 9])
        for n in range(1200)  # so that each group's tree has two levels
    }
    found = found_in(h5(tensors))
    assert list(found) == sorted(tensors)
    for name, array in tensors.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes()


def test_odd_members_do_not_hide_the_datasets_beside_them():
    out, values = io.BytesIO(), np.arange(300, dtype=np.float32)
    with h5py.File(out, "w") as file:
        file["plain"], file["swapped"], file["flags"] = values, values.astype(">f4"), values > 9
        file["empty"], file["type"] = np.zeros(0), np.dtype("f4")
        file["loop"], file["soft"] = file, h5py.SoftLink("/nowhere")
        file["other/link"] = h5py.ExternalLink("absent.h5", "/")
        file.create_group("ordered", track_order=True)["x"] = values
        file.create_dataset("unwritten", (5,), "f4")
        file.create_dataset("typed", data=values, dtype=file["type"])
        file.create_dataset("packed", data=values, compression="gzip")
    found = found_in(data := out.getvalue())
    assert {name: array.dtype for name, array in found.items()} == {
        "flags": np.uint8,
        "plain": np.float32,
        "swapped": np.uint8,
    }
    content_of(data)


@pytest.mark.parametrize(
    "save",
    [
        lambda tensors: h5(tensors, chunks=(8, 8)),
        lambda tensors: h5(tensors, compression="gzip"),
        lambda tensors: h5(tensors, libver="latest"),
        lambda tensors: keras_zip(tensors, zipfile.ZIP_DEFLATED),
    ],
)
def test_what_is_chunked_compressed_or_of_a_later_version_ships_as_bytes(save):
    assert list(content_of(save(weights()))) == ["f/model"]


@both_formats
def test_a_damaged_file_arrives_as_it_is(save):
    data = save({f"vars/{number}": np.ones(4, np.float32) for number in range(3)})
    places = [place for place in range(len(data)) if any(data[max(place - 3, 0) : place + 1])]
    generator, counts = random.Random(0), set()
    for _ in range(500):
        damaged = bytearray(data)
        for place in generator.sample(places, 3):
            damaged[place] = generator.choice([0, 255, generator.randrange(256)])
        counts.add(len(content_of(bytes(damaged))))
    assert counts >= {1, 4, 5}  # whole, with a tensor lost, and with all three


def test_a_tree_that_holds_itself_is_damage():
    data = bytearray(h5({"x": np.ones(4)}))
    struct.pack_into("<Q", data, (tree := data.index(b"TREE")) + 32, tree)
    with pytest.raises(MalformedError, match="too many records"):
        hdf5.find_spans(bytes(data))


@pytest.mark.parametrize("save", [h5, keras_zip, lambda tensors: h5(tensors, "latest")])
def test_a_file_that_is_cut_short_is_incomplete(tmp_path, save):
    data = save(weights())
    for kept in (len(data) - 1, len(data) // 2, 96, 30, 12, 8, 3, 0):
        (tmp_path / "model.h5").write_bytes(data[:kept])
        with pytest.raises(IncompleteError, match="incomplete"):
            read_checkpoint(tmp_path / "model.h5", FILES)
        content_of(data[:kept])


@pytest.mark.parametrize("libver", [None, "latest"])
def test_watch_waits_until_the_writer_has_closed_the_file(
    tmp_path, fleet, no_broker, caplog, libver
):
    caplog.set_level("INFO")
    (folder := tmp_path / "job").mkdir()
    with Publisher(fleet, no_broker) as publisher, job_in(folder, fleet, publisher, caplog) as job:
        job.watch(FILES, JobFolder(folder, "*.h5", as_files=True))
        with h5py.File(folder / "model.weights.h5", "w", libver=libver) as file:
            for name, array in weights().items():
                file[name] = array
                assert job.run() == []
                file.flush()  # which leaves a sound file that lacks layers
                assert job.run() == []
        assert job.run() == ["model.weights.h5"]
        assert job.complaints() == []


@both_formats
@pytest.mark.parametrize("name", [KERNEL, "model_weights/dense/kernel", "dense/dense/kernel:0"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_nan_among_the_weights_is_refused(tmp_path, save, name, dtype):
    (path := tmp_path / "model").write_bytes(save({name: np.array([1, np.nan], dtype)}))
    with pytest.raises(EdgePulseError, match=f"{name}.*NaN"):
        read_checkpoint(path, FILES)


@both_formats
@pytest.mark.parametrize("name", ["optimizer/vars/2", "optimizer_weights/m:0", "map/heights"])
def test_a_nan_in_an_optimiser_or_in_other_data_ships(tmp_path, save, name):
    (path := tmp_path / "model").write_bytes(save(weights() | {name: np.array([1, np.nan])}))
    assert read_checkpoint(path, FILES).files == {"model": path.read_bytes()}


def test_an_infinity_ships_only_when_it_is_allowed(tmp_path):
    (path := tmp_path / "model.keras").write_bytes(keras_zip({KERNEL: np.array([1, np.inf])}))
    with pytest.raises(EdgePulseError, match=KERNEL):
        read_checkpoint(path, ReadOptions(files=True, allow_infinite=()))
    assert read_checkpoint(path, ReadOptions(files=True, allow_infinite=(KERNEL,))).files


@both_formats
def test_without_files_the_command_says_to_pass_it(tmp_path, capsys, save):
    (path := tmp_path / "model").write_bytes(save(weights()))
    assert main(["publish", str(path), "--dry-run"]) != 0
    error = capsys.readouterr().err
    assert "Keras" in error and "pass --files" in error
    assert main(["publish", str(path), "--dry-run", "--files"]) == 0


def test_shards_ship_only_together(tmp_path):
    shards = [f"model_{number:05}.weights.h5" for number in range(2)]
    for shard in shards:
        (tmp_path / shard).write_bytes(h5(weights()))
    assert read_checkpoint(tmp_path / shards[1], FILES).files  # so far, they may be two epochs
    index = {"weight_map": {"/layers/a/vars": shards[0], "/layers/b/vars": shards}}
    (tmp_path / "model.weights.json").write_text(json.dumps(index))
    for part in tmp_path.iterdir():
        with pytest.raises(EdgePulseError, match="only a part of sharded Keras weights"):
            read_checkpoint(part, FILES)
    assert len(read_checkpoint(tmp_path, FILES).files) == 3
    (tmp_path / shards[1]).unlink()
    with pytest.raises(IncompleteError, match=f"{shards[1]}', which is missing"):
        read_checkpoint(tmp_path, FILES)


@pytest.mark.parametrize(("suffix", "save"), [(".weights.h5", h5), (".keras", keras_zip)])
def test_watch_follows_numbered_files_and_ships_them_under_one_name(
    tmp_path, fleet, broker, enroll, caplog, suffix, save
):
    caplog.set_level("INFO")
    identity, folder = enroll("arm"), tmp_path / "job"
    with Publisher(fleet, broker.url) as publisher, job_in(folder, fleet, publisher, caplog) as job:
        job.watch(FILES)
        for step, stem in enumerate(["model", "model_9", "model_10"]):
            job.write(stem + suffix, data := save(weights(step)))
            assert job.run() == [stem + suffix]
        with Subscriber(identity, broker.url) as robot:
            assert robot.wait(2, 60).files == {"model" + suffix: data}


_OLD_ROBOT = """
import json, sys
sys.modules["h5py"] = None
import edge_pulse
with edge_pulse.Subscriber(*sys.argv[1:]) as robot:
    version = 0
    while release := robot.wait(version, 120):
        version, files = release.version, {n: data.hex() for n, data in release.files.items()}
        state = {"files": files, "snapshots": robot.stats.snapshots, "code": edge_pulse.__file__}
        print(json.dumps({"event": "holds", "version": version, **state}), flush=True)
"""


def test_a_robot_of_the_first_release_rebuilds_the_files(tmp_path, fleet, enroll, broker):
    released, folder, snapshots = Released(tmp_path / "released"), enroll("arm"), []
    with (
        Publisher(fleet, broker.url) as publisher,
        released._start(_OLD_ROBOT, folder, broker.url) as robot,
    ):
        for step in range(3):
            files = {
                "model.keras": keras_zip(weights(step)),
                "model.weights.h5": h5(weights(step, ml_dtypes.bfloat16)),
            }
            held = robot.wait_for("holds", version=publisher.publish({}, files=files).version)
            assert held["files"] == {name: data.hex() for name, data in files.items()}
            snapshots.append(held["snapshots"])
    assert held["code"].startswith(str(tmp_path))
    assert snapshots[1] == snapshots[2]
