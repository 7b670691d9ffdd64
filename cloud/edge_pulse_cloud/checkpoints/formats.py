"""Tells a checkpoint's format from its content, and reads it or hands it to the right reader."""

import io
import json
import math
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import ml_dtypes
import numpy as np

from edge_pulse.codec.dtypes import BY_DTYPE, Array
from edge_pulse.containers import hdf5
from edge_pulse.containers.safetensors import DTYPES, MAX_HEADER_BYTES, read_header
from edge_pulse.containers.spans import CutShortError, Span
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import rsl_rl, sb3_files, torch_files
from edge_pulse_cloud.checkpoints.archives import ZIP_MAGIC, Archive
from edge_pulse_cloud.checkpoints.contents import (
    MAX_FILE_BYTES,
    Contents,
    IncompleteError,
    NotACheckpointError,
    Tensors,
    UnreadableTensorError,
    cut_short,
    reading,
    step_metadata,
    without_wrappers,
)
from edge_pulse_cloud.checkpoints.options import ReadOptions

_HEAD_BYTES = 32
_MAX_INDEX_BYTES = 16 * 2**20
_LFS_MAGIC = b"version https://git-lfs"
_SHARD = re.compile(r".*-\d{5}-of-(?!00001)\d{5}\.\w+")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state")
_STEP_KEYS = ("global_step", "step", "epoch")  # rl_games has only the last
_PROGRESS = re.compile(
    r"callbacks|loops|env_state|last_mean_rewards|best_(\w+_)?(score|loss|reward|return|metric)s?"
)
_CLEANRL_CRITIC = {f"fc{layer}.{kind}" for layer in (1, 2, 3) for kind in ("weight", "bias")}

_DTYPES = DTYPES | {"BOOL": np.dtype(bool), "U8": np.dtype(np.uint8)}
_DTYPES |= {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def open_contents(path: Path, options: ReadOptions, files: ExitStack) -> Contents:
    """The tensors can be loaded until `files` is closed."""
    if path.is_dir():
        with reading(inside := _checkpoint_in(path)):
            return _open_file(inside, options, files)
    return _open_file(path, options, files)


def _open_file(path: Path, options: ReadOptions, files: ExitStack) -> Contents:
    file, head = _open(path, files)
    if _SHARD.fullmatch(path.name):
        raise NotACheckpointError(f"{path} is one shard of several; pass their index or folder")
    if head.startswith(ZIP_MAGIC):
        archive = Archive(file, path)
        if sb3_files.is_sb3(archive):
            return sb3_files.read_sb3(archive, path, options)
        if torch_files.is_torch_archive(archive):
            return _from_torch(torch_files.read_torch_archive(archive), path, options)
        if _is_npz(archive):
            _add_npz(tensors := Tensors(path), archive)
            return Contents("an npz archive", tensors)
        if "model.weights.h5" in archive.names:
            raise _needs_files(path, "a Keras model")
    elif hdf5.resembles(head):
        raise _needs_files(path, "an HDF5 file, such as Keras saves")
    elif _is_safetensors(head):
        _add_safetensors(tensors := Tensors(path), file)
        return Contents("a safetensors file", tensors)
    elif torch_files.LEGACY_MAGIC in head:
        return _from_torch(torch_files.read_torch_bytes(file.read(), path), path, options)
    elif shards := _weight_map(file, head, path):
        return _from_shards(shards, path, files)
    raise NotACheckpointError(
        f"{path} is not a safetensors, torch, npz or Stable-Baselines3 checkpoint; "
        "to ship it as it is, as for ONNX, pass --files"
    )


def _needs_files(path: Path, kind: str) -> NotACheckpointError:
    return NotACheckpointError(
        f"{path} is {kind}; pass --files, which ships it byte for byte and patches its tensors"
    )


def _open(path: Path, files: ExitStack) -> tuple[IO[bytes], bytes]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise EdgePulseError(f"{path} is over {MAX_FILE_BYTES} bytes; save the actor alone")
    if not path.is_file():
        raise NotACheckpointError(f"{path} is not a regular file; save the checkpoint to one")
    file = files.enter_context(path.open("rb"))
    before = _stamp(file)

    def refuse_if_changed() -> None:
        if _stamp(file) != before:
            raise cut_short(path)

    files.callback(refuse_if_changed)
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    if head.startswith(_LFS_MAGIC):
        raise EdgePulseError(
            f"{path} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
        )
    is_text = len(head) > len(ZIP_MAGIC) and head.isascii() and b"\0" not in head
    # Some writers set a file's length first, which fills it with zeros.
    if not any(head) or (len(head) < _HEAD_BYTES and not is_text):
        raise cut_short(path)
    return file, head


def _stamp(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _checkpoint_in(folder: Path) -> Path:
    for pattern in ("*.safetensors.index.json", "*.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if any(_SHARD.fullmatch(path.name) for path in found):
            raise IncompleteError(f"{folder} is incomplete: it has shards and no index of them")
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise NotACheckpointError(
        f"{folder} is a folder without exactly one safetensors file or index; name the checkpoint "
        "in it, or pass --files to ship all of it"
    )


def _from_torch(file: torch_files.TorchFile, path: Path, options: ReadOptions) -> Contents:
    if layout := rsl_rl.layout_of(file.root):
        return rsl_rl.read_rsl_rl(file, layout, path, options.activation)
    top = file.root if isinstance(file.root, dict) else {}
    tensors = Tensors(path)
    model_key = next((key for key in _MODEL_KEYS if key in top), None)
    file.add_to(tensors, unwrap=model_key, roles=roles_in(file.root))
    step = next((top[key] for key in _STEP_KEYS if key in top), None)
    return Contents("a torch checkpoint", tensors, metadata=step_metadata(step))


def roles_in(root: Any) -> dict[str, str]:
    """The outermost keys that a trainer's layout shows to be for training alone."""
    if isinstance(root, tuple | list) and root and all(isinstance(part, dict) for part in root):
        # CleanRL's DDPG and TD3 save (actor, qf1, qf2), without names.
        critics = (str(n) for n, part in enumerate(root) if part.keys() == _CLEANRL_CRITIC)
        return dict.fromkeys(critics, "critic") if "fc_mu.weight" in root[0] else {}
    keys = [key for key in root if isinstance(key, str)] if isinstance(root, dict) else []
    if "pytorch-lightning_version" in keys and "state_dict" in keys:
        return {key: "trainer's state" for key in keys if key != "state_dict"}
    return dict.fromkeys(filter(_PROGRESS.fullmatch, keys), "trainer's state")


def _weight_map(file: IO[bytes], head: bytes, path: Path) -> dict[str, str] | None:
    if not head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return None
    text = file.read(_MAX_INDEX_BYTES)
    try:
        shards: dict[str, str] | None = json.loads(text).get("weight_map")
    except ValueError:
        if b'"weight_map"' in text or path.name.endswith(".index.json"):
            raise cut_short(path) from None
        return None
    return shards


def _from_shards(shards: dict[str, str], index: Path, files: ExitStack) -> Contents:
    tensors = Tensors(index)
    for name in sorted(set(shards.values())):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise EdgePulseError(f"{index} names the shard {name!r}, which is outside its folder")
        path = index.parent / name
        if not path.exists():
            raise IncompleteError(f"{index} is incomplete: its shard {name} is missing")
        with reading(path):
            tensors.file_bytes += path.stat().st_size
            if tensors.file_bytes > MAX_FILE_BYTES:
                raise EdgePulseError(f"the shards of {index} take over {MAX_FILE_BYTES} bytes")
            file, head = _open(path, files)
            if _is_safetensors(head):
                _add_safetensors(tensors, file)
            else:
                torch_files.read_torch_bytes(file.read(), path).add_to(tensors)
    for name in shards:
        if without_wrappers(name) not in tensors:
            raise IncompleteError(f"{index} is incomplete: no shard holds {name!r}")
    return Contents("a sharded checkpoint", tensors)


def _is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def _add_safetensors(tensors: Tensors, file: IO[bytes]) -> None:
    """Each tensor is read when it is asked for, so the file is never in memory beside them."""
    head = file.read(8)
    head += file.read(int.from_bytes(head, "little"))
    file_bytes, end = _stamp(file)[0], len(head)
    spans, entries = read_header(head, file_bytes), json.loads(head[8:])
    for span in sorted(spans.values(), key=lambda span: (span.offset, span.end)):
        if span.offset != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end = span.end
    if end != file_bytes:
        raise ValueError("it goes on after its last tensor")
    for name, span in spans.items():
        tensors.add(name, partial(_from_entry, file, entries[name], span))


def _from_entry(file: IO[bytes], entry: dict[str, Any], span: Span) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise UnreadableTensorError(f"has the type {entry['dtype']}, which releases cannot carry")
    file.seek(span.offset)
    data = file.read(span.end - span.offset)
    if len(data) < span.end - span.offset:
        raise CutShortError
    if any(size < 0 for size in entry["shape"]):
        raise ValueError("a tensor has an impossible shape")
    array: Array = np.frombuffer(data, _DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return array


def _is_npz(archive: Archive) -> bool:
    return all(name.endswith(".npy") for name in archive.names)


def _add_npz(tensors: Tensors, archive: Archive) -> None:
    for name in archive.names:
        tensors.add(name.removesuffix(".npy"), partial(_from_npz, archive, name))


def _from_npz(archive: Archive, name: str) -> Array:
    return from_npy(archive.read(name))


def from_npy(data: bytes) -> Array:
    # Not np.load, which allocates whatever the header claims.
    stream, npy = io.BytesIO(data), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_layout = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_layout(stream)
    if dtype.hasobject:
        raise UnreadableTensorError("is an object array, which is never unpickled")
    if dtype not in BY_DTYPE:
        raise UnreadableTensorError(f"has the type {dtype}, which releases cannot carry")
    flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C")
