import io
import pickle
import random
import re
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from edge_pulse import Publisher, Subscriber
from edge_pulse.bundle import release
from edge_pulse.bundle.release import pack, unpack
from edge_pulse.codec import EMPTY, TensorSet, decode, encode
from edge_pulse_cloud.rounding.onnx_files import OnnxModel
from support.exports import EXPORTERS, consecutive_policies, exported


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Two exports of each kind, under the same file name with no extension."""
    folder, result = tmp_path_factory.mktemp("exports"), {}
    for step, policy in enumerate(consecutive_policies()):
        result.setdefault("tensors", []).append(TensorSet.copy_of(policy.state_dict()))
        for kind in EXPORTERS:
            files = exported(kind, policy, folder / f"{kind}{step}" / "policy")
            result.setdefault(kind, []).append(files)
    return result


def content_of(files):
    return TensorSet.copy_of(pack({}, files, {}))


def patch_bytes(old_files, new_files):
    old = content_of(old_files)
    patch = encode(old, content_of(new_files))
    assert unpack(2, decode(old, patch)).files == new_files
    return len(patch)


def pieces_of(files):
    content = content_of(files)
    assert unpack(1, decode(EMPTY, encode(EMPTY, content))).files == files
    return [array for name, array in content.items() if re.match(r"p/\d", name)]


def kinds_of(files):
    return sorted((array.dtype.name, array.shape) for array in pieces_of(files))


def saved(value):
    out = io.BytesIO()
    torch.save(value, out)
    return out.getvalue()


@pytest.mark.parametrize("kind", EXPORTERS)
def test_a_new_export_costs_at_most_5_percent_more_than_its_tensors(exports, kind):
    assert patch_bytes(*exports[kind]) <= 1.05 * len(encode(*exports["tensors"]))


def test_renaming_a_file_does_not_send_its_graph_again(exports):
    old, new = exports["onnx_external"]
    old, renamed = ({f"{n}/{name}": f[name] for name in f} for n, f in ((950, old), (1000, new)))
    assert patch_bytes(old, renamed) <= 1.05 * len(encode(*exports["tensors"]))


def test_a_budget_finds_the_policys_weights_in_the_second_exporters_files(exports):
    files = dict(exports["onnx_external"][0])
    files["policy.onnx"] = files.pop("policy")
    expected = dict(next(consecutive_policies()).named_parameters())
    torch.testing.assert_close(dict(OnnxModel(files).named_parameters()), expected)


def test_renamed_and_reordered_initializers_in_a_renamed_file_keep_their_pieces():
    generator = np.random.default_rng(0)
    layers = generator.normal(size=(4, 32, 32)).astype(np.float32)

    def model(first_number, order):
        names = [f"onnx::MatMul_{first_number + layer}" for layer in range(4)]
        nodes = [helper.make_node("MatMul", ["x", name], ["x"]) for name in names]
        weights = [numpy_helper.from_array(layers[layer], names[layer]) for layer in order]
        return helper.make_model(helper.make_graph(nodes, "g", [], [], weights)).SerializeToString()

    old = {"policy_950.onnx": model(98, [0, 1, 2, 3])}
    layers[:, 0, 0] += 1
    assert patch_bytes(old, {"policy_1000.onnx": model(7, [2, 0, 3, 1])}) < layers[0].nbytes / 8


def test_an_archive_whose_folder_is_renamed_keeps_its_pieces(tmp_path):
    weights = {str(layer): torch.randn(64, 64) for layer in range(12)}
    torch.save(weights, tmp_path / "model_950.pt")
    for tensor in weights.values():
        tensor[0, 0] += 1
    torch.save(weights, tmp_path / "model_1000.pt")
    old, new = ({f"model_{n}.pt": (tmp_path / f"model_{n}.pt").read_bytes()} for n in (950, 1000))
    assert patch_bytes(old, new) < weights["0"].nbytes / 8


def test_onnx_tensors_are_found_in_constants_subgraphs_functions_and_packed_fields():
    def constant(size, data_type=TensorProto.FLOAT):
        tensor = helper.make_tensor("c", data_type, [size], np.arange(size))
        return helper.make_node("Constant", [], ["c"], value=tensor)

    raw = numpy_helper.from_array(np.ones((2, 3), np.float16), "unused")
    branch = helper.make_graph([constant(5, TensorProto.DOUBLE)], "branch", [], [], [raw])
    nodes = [constant(7), helper.make_node("If", ["x"], ["y"], then_branch=branch)]
    function = helper.make_function("d", "f", [], [], [constant(9)], [])
    model = helper.make_model(helper.make_graph(nodes, "g", [], []), functions=[function])
    assert kinds_of({"m": model.SerializeToString()}) == [
        ("float16", (2, 3)),
        ("float32", (7,)),
        ("float32", (9,)),
        ("float64", (5,)),
    ]


def test_external_data_is_found_beside_its_model_and_only_there(exports):
    files = exports["onnx_external"][0]
    graph = onnx.load_from_string(files["policy"]).graph
    assert any(tensor.external_data for tensor in graph.initializer)
    in_folder = {f"a/{name}": data for name, data in files.items()}
    assert ("float32", (64, 64)) in kinds_of(in_folder)
    apart = {"a/policy": files["policy"], "policy.data": files["policy.data"]}
    assert ("float32", (64, 64)) not in kinds_of(apart)


def test_torch_storages_keep_their_dtype_and_their_shape_in_memory():
    tied, flat = torch.randn(4, 6), torch.randn(10)
    value = {
        "tied": [tied, tied],
        "views": [flat[:4], flat[4:]],
        "transposed": torch.randn(3, 5, dtype=torch.bfloat16).T,
        "indices": torch.arange(100),
        "numpy": np.float64(3),
        "empty": torch.zeros(0, 3),
    }
    assert kinds_of({"m": saved(value)}) == [
        ("bfloat16", (3, 5)),
        ("float32", (4, 6)),
        ("float32", (10,)),
        ("int64", (100,)),
    ]


def test_safetensors_of_any_dtype_and_value_arrive():
    tensors = {
        "a,b": torch.tensor([float("nan"), float("inf"), -0.0]).bfloat16(),
        "scalar": torch.tensor(1.0),
        "mask": torch.ones(300, dtype=torch.bool),
        "fp8": torch.ones(20, 20).to(torch.float8_e4m3fn),
    }
    assert kinds_of({"m": safetensors.torch.save(tensors, {"format": "pt"})}) == [
        (np.dtype(ml_dtypes.bfloat16).name, (3,)),
        ("float32", ()),
        ("uint8", (20, 20)),
        ("uint8", (300,)),
    ]


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert kinds_of({"m": saved([Trap(), torch.ones(3)])}) == [("float32", (3,))]
    assert pieces_of({"m": pickle.dumps(Trap())}) == []
    assert not (tmp_path / "ran").exists()


def test_a_compressed_archive_ships_whole(exports):
    out = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(exports["checkpoint"][0]["policy"])) as source,
        zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert pieces_of({"m": out.getvalue()}) == []


def test_the_largest_tensors_get_the_parts_that_a_release_has_left(exports, monkeypatch):
    monkeypatch.setattr(release, "MAX_TENSORS", 5)
    assert kinds_of(exports["safetensors"][0]) == [("float32", (64, 11)), ("float32", (64, 64))]


@pytest.mark.parametrize("kind", EXPORTERS)
def test_any_damaged_container_arrives_as_it_is(exports, kind):
    rng, files = random.Random(kind), exports[kind][0]
    for _ in range(150):
        data = bytearray(files["policy"])
        for _ in range(rng.randint(1, 3)):
            # Headers and directories lie at the two ends.
            at = rng.choice([rng.randrange(1000), -rng.randrange(1500), rng.getrandbits(20)])
            at %= len(data) + 1
            removed = rng.choice([1, 1, 1, 1, 1, 0, 9, len(data)])
            data[at : at + removed] = rng.randbytes(1)
        damaged = files | {"policy": bytes(data)}
        assert unpack(1, content_of(damaged)).files == damaged


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from([b"", b"PK\x03\x04", b"\x08\x02\x3a\x04\x0a", b'\x09\0\0\0\0\0\0\0{"']),
    st.binary(max_size=200),
)
def test_any_bytes_arrive_as_they_are(start, tail):
    files = {"a": start + tail, "b": tail}
    assert unpack(1, decode(EMPTY, encode(EMPTY, content_of(files)))).files == files


def test_files_reach_a_device_together_and_are_never_rounded(exports, fleet, enroll, broker):
    with (
        Publisher(fleet, broker.url, precision="bf16") as publisher,
        Subscriber(enroll("robot"), broker.url) as subscriber,
    ):
        for model in exports["onnx_external"]:
            files = model | {"params/deploy.yaml": b"step_dt: 0.02\r\n", "empty": b""}
            receipt = publisher.publish({}, files=files)
            arrived = subscriber.wait(receipt.version - 1, 60)
            assert (arrived.files, arrived.weights) == (files, {})
            assert {type(data) for data in arrived.files.values()} == {bytes}
        assert publisher.latest.files == files
