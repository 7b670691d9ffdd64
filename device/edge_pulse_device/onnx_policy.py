"""Runs a release's ONNX file in ONNX Runtime, and carries its recurrent state between steps."""

import posixpath
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edge_pulse import Release
from edge_pulse.bundle.onnx_signature import open_session, signature_of
from edge_pulse.bundle.policy import onnx_file
from edge_pulse.containers.protobuf import parts
from edge_pulse.containers.spans import MalformedError
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_device.observations import observation_vector
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, fitted
from edge_pulse_device.timed_calls import when_given_up

# From onnx.proto: for each message, the numbers of the fields that can lead to a tensor.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_KEY, _VALUE = 1, 2


class OnnxPolicy:
    """One input is the observation. Each other input is state, fed from the output named for it."""

    def __init__(self, release: Release, action_output: str | None = None) -> None:
        self._name = onnx_file(release.files)
        require_extra("onnx", "onnxruntime")
        try:
            self._session = _open_session(self._name, release.files)
            inputs, self._outputs = signature_of(self._session, action_output, self._run)
        except EdgePulseError as error:
            raise EdgePulseError(f"cannot run {self._name}: {error}") from error
        (self._input, self._blank), *state = inputs.items()
        self._first_state = dict(state)
        self.observation_size = self._blank.size
        self.reset()
        # The second step shows that the state which comes out fits back in.
        self(self._blank.reshape(-1))
        self.action_size = self(self._blank.reshape(-1)).size
        self.reset()

    def reset(self) -> None:
        """Set the recurrent state to zeros."""
        self._state = self._first_state

    @property
    def state(self) -> State:
        """By the names of the inputs that it feeds."""
        return {name: array.copy() for name, array in self._state.items()}

    @state.setter
    def state(self, state: State) -> None:
        self._state = fitted(state, self._state)

    def __call__(self, observation: ArrayLike) -> Vector:
        """The action for one observation, as a new array."""
        x = observation_vector(observation, self.observation_size, self._blank.dtype)
        inputs = {self._input: x.reshape(self._blank.shape), **self._state}
        with np.errstate(over="ignore"):
            outputs = self._run(self._outputs, inputs)
        action: Vector = outputs[0]
        self._state = dict(zip(self._state, outputs[1:], strict=True))
        return action

    def _run(self, outputs: list[str], inputs: Mapping[str, Any]) -> list[Any]:
        """The first output as a vector, and the others as they are."""
        import onnxruntime

        options = onnxruntime.RunOptions()  # this call's own, since the policy may be tried again
        when_given_up(lambda: setattr(options, "terminate", True))
        try:
            first, *others = self._session.run(outputs, inputs, options)
            return [np.array(first, dtype=np.float32).reshape(-1), *others]
        except Exception as error:  # its errors share no narrower base
            raise EdgePulseError(f"ONNX Runtime failed on {self._name}: {error}") from error


def _open_session(name: str, files: Mapping[str, bytes]) -> Any:
    if not (data := _external_data(name, files)):
        return open_session(files[name])
    try:
        # Given bytes, it would look for external data in the working directory.
        with TemporaryDirectory(prefix="edge-pulse-") as folder:
            model = PurePosixPath(name).name
            for location, content in {**data, model: files[name]}.items():
                path = Path(folder, location)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            return open_session(Path(folder, model))
    except OSError as error:
        raise EdgePulseError(
            f"its external data cannot be staged ({error}); point TMPDIR at a folder with room"
        ) from error


def _external_data(name: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files that the model refers to, by their paths from its own folder."""
    data = {}
    for location in sorted(external_locations(files[name])):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), location))
        if location.startswith("/") or ".." in location.split("/") or path not in files:
            raise EdgePulseError(
                f"its external data {location!r} is not a file of the release in the model's "
                "folder; publish the folder that holds both"
            )
        data[location] = files[path]
    return data


def external_locations(model: bytes) -> set[str]:
    """The files that a model refers to, found before ONNX Runtime can open any of them.

    It must miss none, so it also looks where the publisher's search for weights has no need to.
    """
    locations = set()
    pending = [("model", slice(0, len(model)))]
    try:
        while pending:
            kind, message = pending.pop()
            if kind == "entry":
                entry = {n: model[part] for n, part in parts(model, message, _KEY, _VALUE)}
                if entry.get(_KEY) == b"location":
                    locations.add(entry.get(_VALUE, b"").decode())
            else:
                paths = _PATHS[kind]
                pending += [(paths[n], part) for n, part in parts(model, message, *paths)]
    except (MalformedError, UnicodeDecodeError) as error:
        raise EdgePulseError("it is not a whole ONNX model; export it again") from error
    return locations
