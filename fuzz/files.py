"""The containers that a publisher splits, and the layout from which a device joins them."""

import io
import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy

from edge_pulse.bundle.release import pack, unpack
from edge_pulse.codec import TensorSet
from edge_pulse.errors import EdgePulseError
from fuzz.samples import Target

_WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
_EXTERNAL = {"data": bytes(range(256))}


class FloatStorage:
    """Stands for torch's class, since torch does not load under the memory cap."""


def containers(_: Path) -> Target:
    """Any bytes must come back as they were, so here even an EdgePulseError is a finding."""

    def run(data: bytes) -> object:
        files = {"model": data, **_EXTERNAL}
        try:
            content = TensorSet(pack({}, files, {}))
            assert unpack(1, content).files == files
        except EdgePulseError as error:
            raise AssertionError(error) from error
        return content

    return Target(run, _seeds())


def layout(_: Path) -> Target:
    parts = pack({}, {str(number): seed for number, seed in enumerate(_seeds())} | _EXTERNAL, {})
    seed = parts.pop("l").tobytes()
    parts_bytes = sum(array.nbytes for array in parts.values())

    def run(data: bytes) -> object:
        files = unpack(1, TensorSet(parts | {"l": np.frombuffer(data, np.uint8)})).files
        assert sum(map(len, files.values())) == parts_bytes
        return files

    return Target(run, [seed])


def _seeds() -> list[bytes]:
    return [
        safetensors.numpy.save({"weight": _WEIGHT, "half": _WEIGHT.astype(np.float16)}),
        _onnx_model(),
        _torch_zip(protocol=2),
        _zipped({"policy.pth": _torch_zip(protocol=4)}),
        _hdf5(),
        _zipped({"model.weights.h5": _hdf5()}),
    ]


def _onnx_model() -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    external = TensorProto(name="e", dims=[8], data_type=TensorProto.FLOAT, data_location=1)
    external.external_data.add(key="location", value="data")
    external.external_data.add(key="offset", value="16")
    packed = helper.make_tensor("c", TensorProto.FLOAT, [2], [1.0, 2.0])
    constant = helper.make_node("Constant", [], ["c"], value=packed)
    branch = helper.make_graph([constant], "branch", [], [])
    node = helper.make_node("If", ["w"], ["y"], then_branch=branch)
    graph = helper.make_graph(
        [node], "g", [], [], [numpy_helper.from_array(_WEIGHT, "w"), external]
    )
    return helper.make_model(graph).SerializeToString()


def _torch_zip(protocol: int) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return ("storage", FloatStorage, "0", "cpu", 12) if value is _WEIGHT else None

    pickled = io.BytesIO()
    Pickler(pickled, protocol).dump({"weight": (_WEIGHT, 0, (3, 4), (4, 1))})
    return _zipped({"a/data.pkl": pickled.getvalue(), "a/data/0": _WEIGHT.tobytes()})


def _hdf5() -> bytes:
    out = io.BytesIO()
    with h5py.File(out, "w") as file:
        file["vars/0"] = _WEIGHT
        file["vars/1"] = _WEIGHT.view("V2")
        file["vars/1"].attrs["dtype"] = "bfloat16"
    return out.getvalue()


def _zipped(entries: dict[str, bytes]) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return out.getvalue()
