"""Gives what --files ships the checks that a checkpoint gets."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import numpy as np

from edge_pulse.bundle.file_checks import check_files
from edge_pulse.bundle.gates import GATES_FILE, Gates, parse_gates
from edge_pulse.bundle.operations import operations_of
from edge_pulse.bundle.policy import (
    POLICY_FILE,
    OnnxDescription,
    PolicyDescription,
    onnx_file,
    parse_description,
)
from edge_pulse.bundle.precision import Precision
from edge_pulse.codec.dtypes import Array
from edge_pulse.containers import hdf5, onnx
from edge_pulse.containers.pickles import Unpickler
from edge_pulse.containers.spans import MalformedError
from edge_pulse.containers.split import named_tensors, tensors_in
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints import torch_files
from edge_pulse_cloud.checkpoints.archives import ZIP_MAGIC, Archive
from edge_pulse_cloud.checkpoints.contents import Contents, Tensors, reading
from edge_pulse_cloud.checkpoints.formats import from_npy, open_contents, roles_in
from edge_pulse_cloud.checkpoints.options import ReadOptions
from edge_pulse_cloud.checkpoints.selection import select

_INNER_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".h5")
# As Keras 3, its legacy format and Keras 2 name them. In other HDF5 data, a NaN may mark a gap.
_KERAS_WEIGHT = re.compile(r"(.*/)?vars/\d+|model_weights/.*|.*:0")
_KERAS_SHARD = re.compile(r"(.*)(?:_\d{5}\.weights\.h5|\.weights\.json)")


def checked_files(
    path: Path, files: dict[str, bytes], options: ReadOptions, gates: Gates | None
) -> dict[str, bytes]:
    """Return the files to ship. `files` were read from `path`, and `gates` come from options."""
    folder = path if path.is_dir() else path.parent
    try:
        if not path.is_dir():
            _refuse_part_of_shards(path)
        for name in files:
            if name != name.lower() and name.lower() in {GATES_FILE, POLICY_FILE} - set(files):
                raise EdgePulseError(f"robots would ignore {name}; rename it to {name.lower()}")
        if gates and GATES_FILE in files:
            raise EdgePulseError(
                f"it has a {GATES_FILE}; remove that, or leave out --robot-id, --joints and "
                "--probes"
            )
        if options.action_output is not None:
            if POLICY_FILE in files:
                raise EdgePulseError(
                    f"it has a {POLICY_FILE}; remove that, or leave out --action-output"
                )
            files = {**files, POLICY_FILE: OnnxDescription(options.action_output).to_json()}
        for name in files:
            _require_finite(folder, name, files, options.allow_infinite)
        check_files(files)
        if POLICY_FILE in files:
            _check_policy(files, parse_gates(files[GATES_FILE]) if GATES_FILE in files else gates)
    except EdgePulseError as error:
        raise EdgePulseError(f"cannot ship {path}: {error}") from error
    return files


def _refuse_part_of_shards(path: Path) -> None:
    """Only their index tells Keras's shards from checkpoints that are numbered by epoch."""
    shard = _KERAS_SHARD.fullmatch(path.name)
    if shard and all(
        path.with_name(shard[1] + ending).exists()
        for ending in (".weights.json", "_00000.weights.h5")
    ):
        raise EdgePulseError(
            "it is only a part of sharded Keras weights; save each checkpoint in a folder of its "
            "own, and give that"
        )


def _require_finite(
    folder: Path, file: str, files: Mapping[str, bytes], allowed: tuple[str, ...]
) -> None:
    is_allowed = any(file == pattern or fnmatchcase(file, pattern) for pattern in allowed)
    rules = Precision("exact", allow_infinite="*" if is_allowed else allowed)
    for name, array in _weights(folder, file, files):
        try:
            rules.prepare({name or "unnamed": array})
        except EdgePulseError as error:
            raise EdgePulseError(f"in {file}, {error}") from error


def _weights(folder: Path, file: str, files: Mapping[str, bytes]) -> Iterator[tuple[str, Array]]:
    is_graph = onnx.resembles(files[file])
    # A single number in a graph is a constant, such as a mask's fill.
    yield from ((n, array) for n, array in tensors_in(file, files) if array.ndim or not is_graph)
    # What cannot be read as tensors is just bytes to ship.
    with suppress(EdgePulseError), reading(folder / file), ExitStack() as open_files:
        for tensors, is_graph in _archived(folder / file, files[file], open_files):
            for name in select(Contents("an archive", tensors), ReadOptions())[0]:
                with suppress(EdgePulseError):  # as when it is sparse
                    if tensors[name].ndim or not is_graph:
                        yield name, tensors[name]


def _archived(
    path: Path, data: bytes, open_files: ExitStack, is_inner: bool = False
) -> Iterator[tuple[Tensors, bool]]:
    """Each set of torch, NumPy or Keras tensors, and whether they are TorchScript's constants.

    torch's are read as views, since the rest of a storage may be unset memory.
    """
    if torch_files.LEGACY_MAGIC in data[:32]:
        file = torch_files.read_torch_bytes(data, path)
        file.add_to(tensors := Tensors(path), roles=roles_in(file.root))
        yield tensors, False
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        (tensors := Tensors(path)).add("tensor", partial(from_npy, data))
        yield tensors, False
    if hdf5.resembles(data):
        tensors = Tensors(path)
        for span in hdf5.find_spans(data):
            if _KERAS_WEIGHT.fullmatch(span.name):
                tensors.add(span.name, partial(span.view_of, data))
        yield tensors, False
    if not data.startswith(ZIP_MAGIC):
        return
    archive = Archive(io.BytesIO(data), path)
    if path.suffix.lower() == ".npz":
        yield open_contents(path, ReadOptions(), open_files).tensors, False
    for entry in archive.names:
        if entry.partition("/")[2] in ("data.pkl", "constants.pkl"):
            root = Unpickler(archive.read(entry)).load()
            storage = cache(partial(_storage, archive, entry.removesuffix(".pkl")))
            file = torch_files.TorchFile(root, storage)
            file.add_to(tensors := Tensors(path), "", "state_dict", roles_in(root))
            yield tensors, entry.endswith("constants.pkl")
        elif entry.endswith(_INNER_SUFFIXES) and not is_inner:  # Stable-Baselines3 and Keras
            yield from _archived(path, archive.read(entry), open_files, is_inner=True)


def _storage(archive: Archive, folder: str, key: str) -> bytes:
    return archive.read(f"{folder}/{key}")


def _check_policy(files: Mapping[str, bytes], gates: Gates | None) -> None:
    description = parse_description(files[POLICY_FILE])
    if isinstance(description, PolicyDescription):
        try:
            operations_of(description, named_tensors(files))
        except EdgePulseError as error:
            raise EdgePulseError(
                f"{error}; correct it, or the safetensors files that give it its tensors"
            ) from error
        sizes = description.observation_size, description.action_size
        if gates and gates.observations is not None:
            probed = np.shape(gates.observations)[1], np.asarray(gates.actions).shape[1]
            if probed != sizes:
                raise EdgePulseError(
                    f"the probes for {GATES_FILE} turn {probed[0]} values into {probed[1]}, and "
                    f"{POLICY_FILE} turns {sizes[0]} into {sizes[1]}; take them from this policy"
                )
        return
    model = onnx_file(files)
    try:
        outputs = onnx.output_names(files[model])
    except MalformedError:
        raise EdgePulseError(f"{model} is not an ONNX model; export it again") from None
    if description.action_output not in outputs:
        raise EdgePulseError(
            f"{model} has no output {description.action_output!r} to take the action from; "
            f"name one of {', '.join(outputs)}"
        )
