import json
import os
import pickle
import random
import warnings
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from edge_pulse import EdgePulseError
from edge_pulse.codec.tensors import to_array
from edge_pulse_cloud.checkpoints import (
    IncompleteError,
    NotACheckpointError,
    ReadOptions,
    read_checkpoint,
)


def save_npz(tensors, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy() for name, tensor in tensors.items()})


SAVERS = {
    "torch": torch.save,
    "protocol 5": lambda value, path: torch.save(value, path, pickle_protocol=5),
    "legacy": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
    "npz": save_npz,
}
TORCH_FORMATS = ["torch", "protocol 5", "legacy"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.dat"


def assert_same(weights, tensors):
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        ours, theirs = weights[name], to_array(name, tensor)
        assert (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )


@pytest.mark.parametrize("kind", SAVERS)
def test_a_format_is_known_by_its_content_and_read_bit_for_bit(kind, path):
    tensors = {
        "params,Dense_0,kernel": torch.randn(4, 3),
        "count": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "empty": torch.zeros(0, 3),
        "half": torch.randn(3).half(),
        "double": torch.tensor([-0.0], dtype=torch.float64),
    }
    if kind != "npz":
        tensors["bf16"] = torch.randn(5).bfloat16()
    SAVERS[kind](tensors, path)
    assert_same(read_checkpoint(path).weights, tensors)


@pytest.mark.parametrize("kind", TORCH_FORMATS)
def test_views_parameters_arrays_and_nesting_survive(kind, path):
    base = torch.randn(6, 8)
    tensors = {
        "transposed": base.T,
        "strided": base[1::2, 2::3],
        "expanded": base[0].expand(3, 8),
        "parameter": torch.nn.Parameter(base),
        "array": np.asfortranarray(base.numpy()),
    }
    others = {"loss": np.float32(0.5), "iter": np.int64(3), "seen": {1, 2}, "step": 9}
    SAVERS[kind]({"state_dict": tensors, "norm": {"stats": [base[0]]}, **others}, path)
    checkpoint = read_checkpoint(path)
    assert_same(checkpoint.weights, {**tensors, "norm.stats.0": base[0]})
    assert checkpoint.metadata == {"step": 9}


@pytest.mark.parametrize("kind", ["torch", "legacy"])
def test_cuda_storages_load_without_a_gpu(kind, path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    tensors = {"w": torch.randn(3)}
    SAVERS[kind](tensors, path)
    assert b"cuda:0" in path.read_bytes()
    assert_same(read_checkpoint(path).weights, tensors)


def test_a_whole_module_gives_its_state_dict(path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False), torch.nn.BatchNorm1d(2))
    torch.save(module, path)
    assert_same(read_checkpoint(path).weights, module.state_dict())


class Payload:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.mark.parametrize("kind", TORCH_FORMATS)
def test_a_payload_in_a_torch_file_is_not_run(kind, path, tmp_path):
    payload = Payload(tmp_path / "ran")
    SAVERS[kind]({"w": torch.ones(2), "extra": payload}, path)
    assert list(read_checkpoint(path).weights) == ["w"]
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(payload))
    assert (tmp_path / "ran").exists()


def test_an_object_array_is_refused_by_name_and_can_be_excluded(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, w=np.ones(2), extra=np.array([Payload(tmp_path / "ran")], dtype=object))
    with pytest.raises(EdgePulseError, match=r"'extra'.*object array"):
        read_checkpoint(path)
    assert list(read_checkpoint(path, ReadOptions(exclude=("extra",))).weights) == ["w"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.uint8).view(torch.bits8), "bits8"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(1).expand(2**20, 2**20), "expand"),
    ],
)
def test_a_tensor_that_cannot_be_carried_is_refused_by_name(make, message, path):
    torch.save({"odd": make()}, path)
    with pytest.raises(EdgePulseError, match=f"'odd'.*{message}"):
        read_checkpoint(path)


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_float8_tensors_are_read(kind, name, path):
    tensor = torch.randn(3, 4).to(getattr(torch, f"float8_{name}"))
    if kind == "torch":
        torch.save({"w": tensor}, path)
    else:  # by hand, since only recent writers know the fnuz kinds
        code = f"F8_{name.upper().removesuffix('FN')}"
        write_safetensors(path, tensor.view(torch.uint8).numpy().tobytes(), w=(code, [3, 4], 0, 12))
    array = read_checkpoint(path).weights["w"]
    assert array.dtype.name == f"float8_{name}"
    assert (array.astype("f4") == tensor.float().numpy()).all()


def test_float8_scales_are_read(path):
    write_safetensors(path, bytes([126, 127, 128]), scales=("F8_E8M0", [3], 0, 3))
    assert read_checkpoint(path).weights["scales"].astype("f4").tolist() == [0.5, 1, 2]


def write_safetensors(path, data, **entries):
    header = json.dumps(
        {n: {"dtype": t, "shape": s, "data_offsets": at} for n, (t, s, *at) in entries.items()}
    )
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)


@pytest.mark.parametrize(
    "second", [([1], 0, 4), ([1], 5, 9), ([2], 4, 9), ([-1], 4, 9), ([1], 4, 8), ("x", 4, 9)]
)
def test_a_safetensors_file_whose_parts_do_not_fit_is_damaged(second, path):
    write_safetensors(path, bytes(9), a=("F32", [1], 0, 4), b=("U8", *second))
    with pytest.raises(EdgePulseError, match="damaged"):
        read_checkpoint(path)


def test_too_many_tensors_are_refused_before_any_is_read(path, monkeypatch):
    monkeypatch.setattr("edge_pulse_cloud.checkpoints.reader.MAX_TENSORS", 1)
    write_safetensors(path, bytes(2), a=("odd", [1], 0, 1), b=("odd", [1], 1, 2))
    with pytest.raises(EdgePulseError, match="2 tensors to ship, and the most is 1"):
        read_checkpoint(path)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_cut_anywhere_is_incomplete(kind, path):
    SAVERS[kind]({"a": torch.randn(40), "b": torch.randn(3)}, path)
    data = path.read_bytes()
    for size in [*range(40), *range(40, len(data), 7), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(IncompleteError, match="incomplete"):
            read_checkpoint(path)


@pytest.mark.parametrize("kind", SAVERS)
def test_damage_never_gives_a_traceback(kind, path):
    SAVERS[kind](OrderedDict(a=torch.ones(2, 2), b=torch.ones(3)), path)
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            read_checkpoint(path)
        except EdgePulseError:
            refused += 1
    assert refused > 50


def test_an_archive_that_inflates_too_far_is_refused(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as member,
    ):
        for _ in range(300):
            member.write(bytes(2**20))
    with pytest.raises(EdgePulseError, match="inflates"):
        read_checkpoint(path)


def test_endless_nesting_is_bounded(path):
    loop = {"w": torch.ones(1)}
    loop["self"] = loop
    torch.save(loop, path)
    assert list(read_checkpoint(path).weights) == ["w"]
    for _ in range(100):
        loop = [loop]
    torch.save(loop, path)
    with pytest.raises(EdgePulseError, match="too deeply"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    "data", [b"lr: 1\n", b'{"lr": 1}', b"{oops", pickle.dumps(list(range(30)))]
)
def test_other_files_are_not_checkpoints(data, path):
    path.write_bytes(data)
    with pytest.raises(NotACheckpointError, match="--files"):
        read_checkpoint(path)


def test_torchscript_is_sent_to_files(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(torch.nn.Linear(2, 2)).save(str(path))
    with pytest.raises(NotACheckpointError, match=r"TorchScript.*--files"):
        read_checkpoint(path)


def test_an_lfs_pointer_is_named(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(EdgePulseError, match="git lfs pull"):
        read_checkpoint(path)


def test_shards_are_read_from_their_index_or_folder_and_only_whole(tmp_path):
    tensors = {"a": torch.randn(2), "b": torch.randn(3)}
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(tensors, 1)}
    index = tmp_path / "model.safetensors.index.json"
    save_file({"a": tensors["a"]}, tmp_path / shards["a"])
    with pytest.raises(IncompleteError, match="no index"):
        read_checkpoint(tmp_path)
    index.write_text(json.dumps({"weight_map": shards}), encoding="utf-8-sig")
    with pytest.raises(IncompleteError, match=shards["b"]):
        read_checkpoint(index)
    save_file({"b": tensors["b"]}, tmp_path / shards["b"])
    assert_same(read_checkpoint(index).weights, tensors)
    assert_same(read_checkpoint(tmp_path).weights, tensors)
    with pytest.raises(NotACheckpointError, match="one shard"):
        read_checkpoint(tmp_path / shards["a"])
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(EdgePulseError, match="outside its folder"):
        read_checkpoint(index)


def test_critic_and_optimiser_stay_behind_unless_included(path):
    actor = torch.nn.Linear(2, 2)
    adam = torch.optim.Adam(actor.parameters())
    actor(torch.ones(2)).sum().backward()
    adam.step()
    kept = {"actor_critic.actor.weight", "attention.value.weight"}
    model = dict.fromkeys([*kept, "critic.0.weight", "critic.2.weight"], torch.ones(1))
    torch.save({"model": model, "adam": adam.state_dict()}, path)

    def taken(**options):
        return set(read_checkpoint(path, ReadOptions(**options)).weights)

    assert taken() == kept
    assert "left out 6 tensors (optimiser): adam.*" in read_checkpoint(path).notes
    assert taken(include=("critic",), exclude=("critic.2",)) == {*kept, "critic.0.weight"}
    assert taken(include=("att*",), exclude=("*",)) == {"attention.value.weight"}
    with pytest.raises(EdgePulseError, match="'critc' matches no tensor"):
        taken(include=("critc",))
    with pytest.raises(EdgePulseError, match=r"nothing.*left to ship"):
        taken(exclude=("*",))


@pytest.mark.parametrize("kind", ["torch", "safetensors", "npz"])
def test_names_that_collide_without_their_prefixes_are_an_error(kind, path):
    SAVERS[kind]({"module.w": torch.ones(1), "_orig_mod.w": torch.zeros(1)}, path)
    with pytest.raises(EdgePulseError, match=r"collide.*'w'"):
        read_checkpoint(path)


def test_a_small_file_cannot_name_tensors_without_end(tmp_path):
    torch.save([[torch.ones(1)] * 600] * 600, tmp_path / "model.pt")
    with pytest.raises(EdgePulseError, match="holds over 262144 tensors"):
        read_checkpoint(tmp_path / "model.pt")


def test_a_short_name_outranks_a_star(tmp_path):
    np.savez(tmp_path / "a.npz", w=[1.0], b=[2.0])
    options = ReadOptions(include=("w",), exclude=("*",))
    assert list(read_checkpoint(tmp_path / "a.npz", options).weights) == ["w"]
