"""Runs a release's TorchScript file in torch. This is the only part of the agent that loads it."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from edge_pulse.errors import EdgePulseError
from edge_pulse_device.observations import observation_vector
from edge_pulse_device.robot import Vector
from edge_pulse_device.state import State, fitted

# They show which attributes are state, and torch optimises a program during its first calls.
_TRIAL_STEPS = 16
_RESETS = ("reset_memory", "reset")
# An RNN lists its parameters a second time, in attributes that start so.
_WEIGHT_LISTS = ("_flat_weights", "_all_weights")
_this_thread = threading.local()


class TorchScriptPolicy:
    """A program that takes one observation, and keeps any state in its own attributes."""

    def __init__(self, name: str, program: bytes, observation_size: int) -> None:
        self._name, self._program, self.observation_size = name, program, observation_size
        self._must_reload = self._has_run = False
        self._load()
        self._find_input_shape()
        self._find_state()
        self.reset()

    def reset(self) -> None:
        """Put back what the file held, and call the program's own reset if it has one."""
        if self._must_reload and self._has_run:  # so that a swap does not wait for a load
            self._load()
        with self._running(f"cannot reset {self._name}"):
            # In one copy, so that a view of another attribute remains one.
            for name, value in deepcopy(self._saved).items():
                self._set(name, value)
            if self._reset:
                self._reset()

    @property
    def state(self) -> State:
        """The attributes that a step changes, if all are numbers or tensors of a fixed shape."""
        return {name: _array(self._get(name)) for name in self._state_names}

    @state.setter
    def state(self, state: State) -> None:
        for name, array in fitted(state, self.state).items():
            own = self._get(name)
            self._set(name, torch.tensor(array).to(own) if torch.is_tensor(own) else array.item())

    def __call__(self, observation: ArrayLike) -> Vector:
        """The action for one observation, as a new array."""
        x = observation_vector(observation, self.observation_size)
        self._has_run = True
        with self._running(f"{self._name} failed"):
            action = self._module(torch.from_numpy(x.reshape(self._shape)).to(self._dtype))
            if isinstance(action, tuple | list):  # as Stable-Baselines3 adds a value
                action = action[0]
            if not torch.is_tensor(action):
                raise TypeError(f"it returns a {type(action).__name__}, and a tensor is needed")
            return np.array(action.detach().float().numpy()).reshape(-1)

    def _load(self) -> None:
        with self._running(f"cannot load {self._name} in torch {torch.__version__}"):
            file = io.BytesIO(self._program)
            self._module = torch.jit.load(file, map_location="cpu").eval()  # type: ignore[no-untyped-call]
            try:
                self._owners = dict(_attributes(self._module))
            except RuntimeError:  # Python cannot hold an object of the program's own class or enum
                self._owners, self._must_reload = {}, True
            self._saved = deepcopy({name: self._get(name) for name in self._owners})
        floats = (p.dtype for p in self._module.parameters() if p.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._reset, self._has_run = _reset_method(self._module), False

    def _find_state(self) -> None:
        trial = np.random.default_rng(0).normal(0, 0.1, (_TRIAL_STEPS, self.observation_size))
        self.reset()
        first = deepcopy({name: self._get(name) for name in self._owners})
        fixed = [tensor.detach().clone() for tensor in _fixed_tensors(self._module)]
        actions, changed = [], set()
        for observation in trial:
            actions.append(self(observation))
            changed |= {name for name in first if _differs(first[name], self._get(name))}
        self.action_size = actions[0].size
        is_plain = all(_same_shape(first[name], self._get(name)) for name in changed)
        # State in a parameter, or in a constant as tracing can leave it, only loading puts back.
        self._must_reload |= any(map(_differs, fixed, _fixed_tensors(self._module)))
        self.reset()
        self._must_reload |= not np.allclose(self(trial[0]), actions[0], atol=1e-5, equal_nan=True)
        # Part of a state is worse than none.
        self._state_names = sorted(changed) if is_plain and not self._must_reload else []

    def _find_input_shape(self) -> None:
        """The file does not say whether it takes a batch of one or a plain vector."""
        failures = []
        for shape in (1, self.observation_size), (self.observation_size,):
            self._shape = shape
            self.reset()
            try:
                self(np.zeros(self.observation_size))
                return
            except EdgePulseError as error:
                failures.append(error)
        raise EdgePulseError(
            f"on the robot's {self.observation_size} inputs, {failures[0]}; publish a policy "
            "trained for this robot, whose forward takes one observation"
        )

    def _get(self, name: str) -> Any:
        return self._owners[name].getattr(name.rpartition(".")[2])

    def _set(self, name: str, value: Any) -> None:
        self._owners[name].setattr(name.rpartition(".")[2], value)

    @staticmethod
    @contextmanager
    def _running(failure: str) -> Iterator[None]:
        # Worker threads spin between ticks, and can be a whole time slice late. OpenMP keeps its
        # count for each calling thread, and a policy is loaded on one and driven on another.
        if not hasattr(_this_thread, "has_no_workers"):
            torch.set_num_threads(1)
            _this_thread.has_no_workers = True
        try:
            with torch.no_grad():
                yield
        except Exception as error:  # its errors share no narrower base
            # A TorchScript traceback ends in the cause.
            lines = str(error).strip().splitlines() or [type(error).__name__]
            cause = lines[-1] if "Traceback" in str(error) else lines[0]
            raise EdgePulseError(f"{failure}: {cause:.300}") from error


def _attributes(program: Any) -> Iterator[tuple[str, Any]]:
    """The path and owner of all that could be state. No public call lists more than buffers."""
    for path, module in program.named_modules():
        parts = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        fixed = {name for name, _ in (*parts["named_parameters"], *parts["named_children"])}
        fixed |= {"training", "_is_full_backward_hook"}
        for name, value in parts["named_attributes"]:
            is_data = not isinstance(value, torch.ScriptObject)  # such as quantised weights
            if is_data and name not in fixed and not name.startswith(_WEIGHT_LISTS):
                yield f"{path}.{name}".lstrip("."), module._c


def _fixed_tensors(program: Any) -> list[torch.Tensor]:
    graph = program.inlined_graph  # which owns the nodes
    nodes = graph.findAllNodes("prim::Constant")
    constants = [
        n.t("value") for n in nodes if n.hasAttribute("value") and n.kindOf("value") == "t"
    ]
    # Others, such as those packed for MKL-DNN, cannot be compared.
    return [each for each in (*program.parameters(), *constants) if each.layout == torch.strided]


def _reset_method(module: Any) -> Any:
    """One that needs an argument is passed over: nothing says what to give it."""
    for name in _RESETS:
        schema = getattr(getattr(module, name, None), "schema", None)
        if schema and all(argument.has_default_value() for argument in schema.arguments[1:]):
            return getattr(module, name)
    return None


def _array(value: Any) -> Any:
    if not torch.is_tensor(value):
        return np.array(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy().copy()


def _differs(old: Any, new: Any) -> bool:
    if torch.is_tensor(old) and torch.is_tensor(new):
        return not torch.equal(old, new)
    return repr(old) != repr(new)


def _same_shape(old: Any, new: Any) -> bool:
    plain = torch.Tensor | int | float
    return isinstance(old, plain) and isinstance(new, plain) and np.shape(old) == np.shape(new)
