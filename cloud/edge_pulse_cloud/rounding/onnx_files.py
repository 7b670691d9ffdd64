"""An ONNX policy as a torch module for the action budget, and its files with rounded weights."""

import math
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edge_pulse.bundle.onnx_signature import Signature, open_session, signature_of
from edge_pulse.bundle.policy import onnx_file
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.rounding.onnx_graph import REMEDY, Graph, needed_for, run
from edge_pulse_cloud.rounding.onnx_weights import Weight, find_weights

_CHECKED_SCALES = 0.1, 1.0, 3.0  # a row of each, since large inputs may saturate every action
_CHECKED_STEPS = 3
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2  # of a row's largest output

State = tuple[Tensor, ...]


class OnnxModel(nn.Module):
    """Computes, for each row of observations, the action that a robot gets from the files.

    The weights of layers are its parameters. Other float arrays, such as a normaliser's mean, are
    its buffers. It is compared with ONNX Runtime when it is built.
    """

    def __init__(self, files: Mapping[str, bytes], action_output: str | None = None) -> None:
        super().__init__()
        self._files = dict(files)
        name = onnx_file(files)
        try:
            graph = Graph(name, files)
            session = open_session(graph.model.SerializeToString())
            signature = signature_of(session, action_output, partial(_run_in, session))
            self._blanks = {key: torch.from_numpy(x) for key, x in signature.inputs.items()}
            self._outputs = signature.outputs
            self._nodes = needed_for(self._outputs, graph.nodes)
            self._constants = graph.constants
            shape = next(iter(signature.inputs.values())).shape
            self.observation_shape: tuple[int, ...] = (
                shape[1:] if shape[:1] == (1,) and shape[1:] else shape
            )
            self.is_recurrent = len(self._blanks) > 1
            self._weights: dict[str, Weight] = {}
            for weight in find_weights(graph):
                self._register(weight)
            self._check(session, signature)
        except EdgePulseError as error:
            raise EdgePulseError(f"cannot round {name}: {error}") from error

    def forward(self, observation: Tensor, state: State | None = None) -> Any:
        """The actions as [rows, size], and the next state too if the graph is recurrent."""
        first, *blanks = self._blanks.values()
        rows = len(observation)
        if math.prod(observation.shape[1:]) != first.numel():
            raise EdgePulseError(
                f"the graph takes observations of shape {self.observation_shape}, but these have "
                f"{tuple(observation.shape[1:])}; pass ones that this policy saw"
            )
        if state is None:
            state = tuple(blank.expand(rows, *blank.shape) for blank in blanks)
        held = {w.constant: w.to_graph(self._held(name)) for name, w in self._weights.items()}
        constants = {name: held.get(c, c.values) for name, c in self._constants.items()}

        def one_row(*inputs: Tensor) -> list[Tensor]:
            return run(
                self._nodes, self._outputs, constants | dict(zip(self._blanks, inputs, strict=True))
            )

        # A robot runs a batch of one, and many graphs can run no other.
        actions, *after = torch.vmap(one_row)(
            observation.to(first.dtype).reshape(rows, *first.shape), *state
        )
        actions = actions.reshape(rows, -1).float()
        return (actions, tuple(after)) if self.is_recurrent else actions

    def files_with(self, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
        """The files with `weights`, which is like the state dict, and no other byte changed."""
        changed: dict[str, bytearray] = {}
        for name, weight in self._weights.items():
            own = self._held(name)
            if name not in weights or weights[name].shape != own.shape:
                raise EdgePulseError(
                    f"the weights hold no {name!r} of shape {tuple(own.shape)}; "
                    "pass what the budget returned for this model"
                )
            content = weight.to_graph(weights[name].detach().to(own)).numpy().tobytes()
            for file, offset in weight.constant.places:
                if file not in changed:
                    changed[file] = bytearray(self._files[file])
                changed[file][offset : offset + len(content)] = content
        return self._files | {file: bytes(content) for file, content in changed.items()}

    def _held(self, name: str) -> Tensor:
        tensor: Any = reduce(getattr, name.split("."), self)
        return tensor  # type: ignore[no-any-return]

    def _register(self, weight: Weight) -> None:
        values = weight.from_graph(weight.constant.values).clone(
            memory_format=torch.contiguous_format
        )
        names = [*weight.names, f"tensor_{len(self._weights)}"]
        name = next(name for name in names if self._is_free(name))
        *path, leaf = name.split(".")
        module: nn.Module = self
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        if weight.is_trained:
            module.register_parameter(leaf, nn.Parameter(values))
        else:
            module.register_buffer(leaf, values)
        self._weights[name] = weight

    def _is_free(self, name: str) -> bool:
        module: Any = self
        for part in name.split("."):
            if not part or not isinstance(module, nn.Module):
                return False
            module = getattr(module, part, fresh := nn.Module())
        return module is fresh

    @torch.no_grad()
    def _check(self, session: Any, signature: Signature) -> None:
        """A wrong translation must be an error, or it would be a wrong measurement."""
        blank, *first_state = signature.inputs.values()
        is_half = any(c.values.dtype == torch.float16 for c in self._constants.values())
        tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        random, states = np.random.default_rng(0), [first_state] * len(_CHECKED_SCALES)
        for _ in range(_CHECKED_STEPS if self.is_recurrent else 1):
            rows = [random.normal(0, s, blank.shape).astype(blank.dtype) for s in _CHECKED_SCALES]
            inputs = [[row, *state] for row, state in zip(rows, states, strict=True)]
            named = (dict(zip(signature.inputs, row, strict=True)) for row in inputs)
            expected = [_run_in(session, self._outputs, row) for row in named]
            observation, *state = (torch.from_numpy(np.stack(x)) for x in zip(*inputs, strict=True))
            result = self(observation, tuple(state))
            found = [result[0], *result[1]] if self.is_recurrent else [result]
            for row, wanted in enumerate(expected):
                for name, ours, theirs in zip(self._outputs, found, wanted, strict=True):
                    x, y = ours[row].double().numpy().ravel(), theirs.astype(float).ravel()
                    most = tolerance * np.abs(y[np.isfinite(y)]).max(initial=1e-3)
                    if x.shape != y.shape or not np.allclose(x, y, 0, most, equal_nan=True):
                        raise EdgePulseError(
                            f"the action budget and ONNX Runtime disagree on its output {name!r}, "
                            f"so the error cannot be measured; {REMEDY}"
                        )
            states = [wanted[1:] for wanted in expected]


def _run_in(session: Any, outputs: list[str], inputs: Mapping[str, Any]) -> list[Any]:
    try:
        return list(session.run(outputs, inputs))
    except Exception as error:  # its errors share no narrower base
        raise EdgePulseError(f"ONNX Runtime failed on it: {error}") from error
