import threading
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from edge_pulse import EdgePulseError, Release
from edge_pulse_device.external.current_folder import CurrentFolder
from support.paths import GOLDEN_FILES

GOLDEN = GOLDEN_FILES / "current-release-v1.json"


@pytest.fixture
def folder(tmp_path):
    with closing(CurrentFolder(tmp_path / "café robot" / "current")) as folder:
        yield folder


def put(folder, files, weights=None, version=7):
    folder.accept(folder.write(Release(version, "ab", weights or {}, files, {"step": 3})))


def test_the_manifest_is_stable_and_apart_from_the_users_files(folder):
    put(folder, {"release.json": b"a", "z/model.safetensors": b"bc"})
    assert sorted(path.name for path in folder.link.iterdir()) == ["release.json", "z"]
    assert (folder.link / "release.json").read_bytes() == b"a"
    assert (folder.link / "../release.json").read_bytes() == GOLDEN.read_bytes()


def test_tensors_are_safetensors_of_their_own_dtypes(folder):
    weights = {
        "half": np.array([1, -2], ml_dtypes.bfloat16),
        "count": np.array(5, np.int64),
        "turned": np.array([[1, 2], [3, 4]], np.uint8).T,
        "big-endian": np.array([1], ">u2"),
    }
    put(folder, {}, weights)
    found = deserialize((folder.link / "model.safetensors").read_bytes())
    assert {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in found} == {
        "half": ("BF16", [2], b"\x80\x3f\x00\xc0"),
        "count": ("I64", [], b"\x05" + bytes(7)),
        "turned": ("U8", [2, 2], b"\x01\x03\x02\x04"),
        "big-endian": ("U16", [1], b"\x01\x00"),
    }


def test_what_cannot_be_written_inside_the_folder_changes_nothing(folder, tmp_path):
    put(folder, {"good": b""})
    before = sorted(tmp_path.rglob("*"))
    names = ["../x", "a/../../x", str(tmp_path / "x"), "a\0", "x" * 256, "model.safetensors/x"]
    cases = [({name: b""}, {"w": np.zeros(1)}) for name in names]
    cases += [({}, {"w": np.zeros(1, np.complex128)}), ({}, {"__metadata__": np.zeros(1)})]
    for files, weights in cases:
        with pytest.raises(EdgePulseError):
            put(folder, files, weights)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_symlink_left_in_the_folder_is_neither_written_through_nor_emptied(folder, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "x").write_bytes(b"mine")
    put(folder, {"a": b""})
    (folder.link / "logs").symlink_to(outside)
    for version in (8, 9, 10):
        put(folder, {"logs/x": b"theirs"}, version=version)
    assert (outside / "x").read_bytes() == b"mine"


def test_a_reader_sees_whole_releases_and_old_copies_are_bounded(folder):
    put(folder, {"a": b"0", "b": b"0"}, version=0)
    for version in range(1, 20):
        files = dict.fromkeys("ab", str(version).encode())
        writer = threading.Thread(target=put, args=(folder, files, {}, version))
        writer.start()
        while writer.is_alive():
            copy = folder.link.resolve(strict=True)
            assert (copy / "a").read_bytes() == (copy / "b").read_bytes() != b""
    assert len(list(folder.link.parent.glob(".current.releases/*/files"))) == 2


def test_a_users_own_folder_is_not_replaced(tmp_path):
    (tmp_path / "current" / "mine").mkdir(parents=True)
    with pytest.raises(EdgePulseError, match="move it away"):
        CurrentFolder(tmp_path / "current")
    assert (tmp_path / "current" / "mine").is_dir()
