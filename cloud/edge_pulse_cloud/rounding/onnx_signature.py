"""Which of a graph's inputs and outputs are the observation, the action and the state.

These are the rules of the agent's `OnnxPolicy`, which a test holds them to.
"""

import math
import re
from typing import Any

import numpy as np
import onnxruntime

from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError

_MAX_INPUT_VALUES = 2**24
_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
_DIRECTION_WORDS = {"in", "input", "prev", "previous", "out", "output", "next", "new"}
_TORCH_STATES = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}
_ACTION_NAMES = ("action", "actions", "continuous_actions")
_FATAL_ONLY = 4


class Signature:
    """`inputs` holds zeros for the observation and then the state; `outputs` is in that order."""

    def __init__(self, model: bytes, action_output: str | None) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors share no narrower base
            raise EdgePulseError(f"ONNX Runtime {onnxruntime.__version__} says: {error}") from error
        zeros = {value.name: _zeros(value) for value in self._session.get_inputs()}
        outputs = [value.name for value in self._session.get_outputs()]
        pairs = {}
        for name in zeros if len(zeros) > 1 else ():
            matches = [output for output in outputs if _state_key(output) == _state_key(name)]
            if len(matches) == 1 and not re.fullmatch(r"\d*", _state_key(name)):
                pairs[name] = matches[0]
        free = [name for name in zeros if name not in pairs]
        if len(free) != 1:
            raise EdgePulseError(
                f"it has {len(free)} inputs that no output feeds ({', '.join(free)}); export it "
                "with one observation, and with its state in pairs such as h_in and h_out"
            )
        self.inputs = {name: zeros[name] for name in (*free, *pairs)}
        states = list(pairs.values())
        self.outputs = [self._action_name(outputs, states, action_output), *states]

    def run(self, outputs: list[str], inputs: list[Array]) -> list[Array]:
        try:
            return list(self._session.run(outputs, dict(zip(self.inputs, inputs, strict=True))))
        except Exception as error:
            raise EdgePulseError(f"ONNX Runtime failed on it: {error}") from error

    def _action_name(self, names: list[str], states: list[str], given: str | None) -> str:
        if given is not None:
            if given not in names:
                raise EdgePulseError(
                    f"it has no output {given!r}; name one of {', '.join(names)} as the action"
                )
            return given
        chosen = (
            [n for n in names if n.lower() in [f"deterministic_{name}" for name in _ACTION_NAMES]]
            or [name for name in names if name.lower() in _ACTION_NAMES]
            or [name for name in names if name not in states]
        )
        if len(chosen) > 1:
            results = self.run(chosen, list(self.inputs.values()))
            chosen = [name for name, y in zip(chosen, results, strict=True) if np.size(y) > 1]
        if len(chosen) != 1:
            raise EdgePulseError(
                f"nothing says which of its outputs ({', '.join(names)}) is the action; "
                "publish it with --action-output NAME, or export it with one named 'actions'"
            )
        return chosen[0]


def _state_key(name: str) -> str:
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))
    key = "".join(word for word in words if word not in _DIRECTION_WORDS)
    return _TORCH_STATES.get(key, key)


def _zeros(value: Any) -> Array:
    if value.type not in _DTYPES:
        raise EdgePulseError(f"its input {value.name!r} is a {value.type}; export it with floats")
    shape = [size if isinstance(size, int) else 1 for size in value.shape]
    is_open = bool(shape) and not isinstance(value.shape[-1], int)
    if is_open or not 0 < math.prod(shape) <= _MAX_INPUT_VALUES:
        raise EdgePulseError(
            f"its input {value.name!r} has shape {value.shape}; export it with a fixed last axis "
            f"and 1 to {_MAX_INPUT_VALUES} values"
        )
    return np.zeros(shape, _DTYPES[value.type])
