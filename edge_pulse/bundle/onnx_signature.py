"""Which of an ONNX graph's inputs and outputs are the observation, the action and the state.

A robot runs the graph by these rules, and an action budget measures it by them.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError

MAX_INPUT_VALUES = 2**24

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}
_DIRECTION_WORDS = {"in", "input", "prev", "previous", "out", "output", "next", "new"}
_TORCH_STATES = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}
_ACTION_NAMES = ("action", "actions", "continuous_actions")
# ML-Agents gives the plain name to a sampled action.
_DETERMINISTIC_NAMES = tuple(f"deterministic_{name}" for name in _ACTION_NAMES)
_FATAL_ONLY = 4  # its errors are raised too, and become the reason


class Signature(NamedTuple):
    inputs: dict[str, Array]  # zeros for the observation, and then for each state
    outputs: list[str]  # the action, and then what feeds each state


def open_session(model: bytes | Path) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Worker threads spin between ticks, and can be a whole time slice late.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base
        raise EdgePulseError(f"ONNX Runtime {onnxruntime.__version__} says: {error}") from error


def signature_of(
    session: Any,
    action_output: str | None,
    run: Callable[[list[str], Mapping[str, Any]], list[Any]],
) -> Signature:
    """`run` gives the session's named outputs for these inputs."""
    values = {value.name: value for value in session.get_inputs()}
    outputs = [value.name for value in session.get_outputs()]
    pairs = _state_pairs(list(values), outputs)
    observation = _observation_name([name for name in values if name not in pairs])
    inputs = {name: _zeros(values[name]) for name in (observation, *pairs)}
    action = _action_name(
        outputs, pairs.values(), action_output, lambda name: np.size(run([name], inputs)[0])
    )
    return Signature(inputs, [action, *pairs.values()])


def _action_name(
    names: list[str], states: Collection[str], given: str | None, size_of: Callable[[str], int]
) -> str:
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
        chosen = [name for name in chosen if size_of(name) > 1]
    if len(chosen) != 1:
        raise EdgePulseError(
            f"nothing says which of its outputs ({', '.join(names)}) is the action; "
            "publish it with --action-output NAME, or export it with one named 'actions'"
        )
    return chosen[0]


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


def _zeros(value: Any) -> Array:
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
