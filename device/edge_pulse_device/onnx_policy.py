"""Runs a release's ONNX file in ONNX Runtime, and carries its recurrent state between steps."""

import math
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_pulse import Release
from edge_pulse.bundle.policy import onnx_file
from edge_pulse.containers.protobuf import parts
from edge_pulse.containers.spans import MalformedError
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_device.observations import observation_vector
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, fitted
from edge_pulse_device.timed_calls import when_given_up

MAX_INPUT_VALUES = 2**24

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
_DIRECTION_WORDS = {"in", "input", "prev", "previous", "out", "output", "next", "new"}
_TORCH_STATES = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}
_ACTION_NAMES = ("action", "actions", "continuous_actions")
# ML-Agents gives the plain name to a sampled action.
_DETERMINISTIC_NAMES = tuple(f"deterministic_{name}" for name in _ACTION_NAMES)
_FATAL_ONLY = 4  # its errors are raised too, and become the reason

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
            inputs = {value.name: value for value in self._session.get_inputs()}
            outputs = [value.name for value in self._session.get_outputs()]
            pairs = _state_pairs(list(inputs), outputs)
            self._input = _observation_name([name for name in inputs if name not in pairs])
            self._blank = _zeros(inputs[self._input])
            self._first_state = {name: _zeros(inputs[name]) for name in pairs}
            action = self._action_name(outputs, pairs.values(), action_output)
            self._outputs = [action, *pairs.values()]
        except EdgePulseError as error:
            raise EdgePulseError(f"cannot run {self._name}: {error}") from error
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
        with np.errstate(over="ignore"):
            action, state = self._run(self._outputs, x.reshape(self._blank.shape), self._state)
        self._state = dict(zip(self._state, state, strict=True))
        return action

    def _run(
        self, outputs: list[str], observation: NDArray[Any], state: Mapping[str, Any]
    ) -> tuple[Vector, list[Any]]:
        """The first output as a vector, and the others as they are."""
        import onnxruntime

        options = onnxruntime.RunOptions()  # this call's own, since the policy may be tried again
        when_given_up(lambda: setattr(options, "terminate", True))
        inputs = {self._input: observation, **state}
        try:
            first, *others = self._session.run(outputs, inputs, options)
            return np.array(first, dtype=np.float32).reshape(-1), others
        except Exception as error:  # its errors share no narrower base
            raise EdgePulseError(f"ONNX Runtime failed on {self._name}: {error}") from error

    def _action_name(self, names: list[str], states: Collection[str], given: str | None) -> str:
        """The action may be state as well, when it feeds an input such as prev_action."""
        if given is not None:
            if given not in names:
                raise EdgePulseError(
                    f"it has no output {given!r}; name one of {', '.join(names)} as the action"
                )
            return given
        chosen = (
            [name for name in names if name.lower() in _DETERMINISTIC_NAMES]
            or [name for name in names if name.lower() in _ACTION_NAMES]
            or [name for name in names if name not in states]
        )
        if len(chosen) > 1:
            # A value or a log-probability is one number. Exports may leave shapes open, so run it.
            sizes = {n: self._run([n], self._blank, self._first_state)[0].size for n in chosen}
            chosen = [name for name in chosen if sizes[name] > 1]
        if len(chosen) != 1:
            raise EdgePulseError(
                f"nothing says which of its outputs ({', '.join(names)}) is the action; "
                "publish it with --action-output NAME, or export it with one named 'actions'"
            )
        return chosen[0]


def _open_session(name: str, files: Mapping[str, bytes]) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Worker threads spin between ticks, and can be a whole time slice late.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    data = _external_data(name, files)

    def load(model: bytes | Path) -> Any:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    try:
        if not data:
            return load(files[name])
        # Given bytes, it would look for external data in the working directory.
        with TemporaryDirectory(prefix="edge-pulse-") as folder:
            model = PurePosixPath(name).name
            for location, content in {**data, model: files[name]}.items():
                path = Path(folder, location)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            return load(Path(folder, model))
    except OSError as error:
        raise EdgePulseError(
            f"its external data cannot be staged ({error}); point TMPDIR at a folder with room"
        ) from error
    except Exception as error:
        raise EdgePulseError(f"ONNX Runtime {onnxruntime.__version__} says: {error}") from error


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


def _state_pairs(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """The output that feeds each state input, as h_out feeds h_in and next_state feeds state."""
    pairs: dict[str, str] = {}
    for name in inputs if len(inputs) > 1 else ():
        matches = [output for output in outputs if _state_key(output) == _state_key(name)]
        # Names such as input_1 and output_1 give a position, and say nothing of what they hold.
        if len(matches) == 1 and not re.fullmatch(r"\d*", _state_key(name)):
            pairs[name] = matches[0]
    return pairs


def _state_key(name: str) -> str:
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))
    key = "".join(word for word in words if word not in _DIRECTION_WORDS)
    return _TORCH_STATES.get(key, key)


def _observation_name(names: Sequence[str]) -> str:
    if len(names) != 1:
        raise EdgePulseError(
            f"it has {len(names)} inputs that no output feeds ({', '.join(names)}); export it "
            "with one observation, and with its state in pairs such as h_in and h_out"
        )
    return names[0]


def _zeros(value: Any) -> NDArray[Any]:
    """A batch of one for an input, in which every open axis but the last has length 1."""
    if value.type not in _DTYPES:
        raise EdgePulseError(f"its input {value.name!r} is a {value.type}; export it with floats")
    shape = [size if isinstance(size, int) else 1 for size in value.shape]
    is_open = bool(shape) and not isinstance(value.shape[-1], int)
    if is_open or not 0 < math.prod(shape) <= MAX_INPUT_VALUES:
        raise EdgePulseError(
            f"its input {value.name!r} has shape {value.shape}; export it with a fixed last axis "
            f"and 1 to {MAX_INPUT_VALUES} values"
        )
    return np.zeros(shape, _DTYPES[value.type])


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
