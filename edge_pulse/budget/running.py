"""Runs a trainer's live policy as a robot would, and leaves no trace in it."""

import copy
import inspect
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from edge_pulse.budget.samples import Inputs, mapped
from edge_pulse.errors import EdgePulseError

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_ACTION_KEYS = ("action", "actions")
_RESETS = ("reset_memory", "reset")
_CONTAINERS = (list, deque, dict, OrderedDict, defaultdict)
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


@contextmanager
def deployed(policy: nn.Module) -> Iterator[None]:
    """Evaluation mode, on one process and without compilation, which would hide gradients."""
    with ExitStack() as undo:
        for module in policy.modules():
            # Not eval(), which some modules override to merge their weights in place.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, _PARALLEL_WRAPPERS):  # its forward would wait for other ranks
                vars(module)["forward"] = module.module.__call__
                undo.callback(vars(module).pop, "forward")
        # Autocast's cache would hand a copy the casts of the policy's own weights.
        for kind in "cpu", "cuda":
            if torch.is_autocast_enabled(kind):
                undo.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if any("weight_hh" in name for name, _ in policy.named_parameters()):
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


@dataclass(frozen=True)
class Runner:
    policy: nn.Module
    function: Callable[..., Any] | None = None  # called in place of the policy
    is_recurrent: bool = False

    def act(
        self, inputs: Inputs, weights: Mapping[str, Tensor] | None = None, seed: int = 0
    ) -> Tensor:
        """Return the actions, with `weights` in place of the policy's own.

        A policy that samples gets the noise of `seed`, and the trainer's generator is left alone.
        """
        devices = list({p.device for p in self.policy.parameters() if p.device.type == "cuda"})
        inputs = mapped(torch.clone, inputs)
        with torch.random.fork_rng(devices), _substituted(self.policy, weights or {}):
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            if self.is_recurrent:
                return self._over_steps(inputs)
            return _actions_in(self._call(self.function or self.policy, *inputs))

    def _over_steps(self, sequences: Inputs) -> Tensor:
        """Each call starts from no memory, so a copy's error feeds back through its own state."""
        inner = _unwrapped(self.policy)
        if reset := next((name for name in _RESETS if hasattr(inner, name)), None):
            self._call(getattr(inner, reset))
        lengths: list[int] = []
        mapped(lambda part: lengths.append(part.shape[1]), sequences)
        function = self.function or inner.forward
        takes_state = _takes(function, len(sequences) + 1)
        # If it keeps its own state, a further argument is rather a flag such as `deterministic`.
        is_optional = _takes(function, len(sequences))
        state = [None] if takes_state and not (reset and is_optional) else []
        actions = []
        for step in range(lengths[0]):
            inputs = mapped(lambda part: part[:, step], sequences)  # noqa: B023
            output = self._call(self.function or self.policy, *inputs, *state)
            actions.append(_actions_in(output))
            if takes_state and isinstance(output, tuple | list):
                state = [output[-1]]
            elif takes_state and not reset:
                raise EdgePulseError(
                    "the recurrent policy returns no state, and has no `reset` method; pass as "
                    "`act` a function that returns (actions, state)"
                )
        return torch.stack(actions, dim=1)

    def _call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        try:
            return function(*inputs)
        except Exception as error:  # the user's code may raise anything
            takes = "one step of a batch, and then its state," if self.is_recurrent else "a batch,"
            raise EdgePulseError(
                f"the policy failed on the observations ({error!r}); it must take {takes} or else "
                "pass a function that does as `act`"
            ) from error


def _unwrapped(policy: nn.Module) -> nn.Module:
    if isinstance(policy, _PARALLEL_WRAPPERS):
        return _unwrapped(policy.module)
    return _unwrapped(policy.get_submodule("_orig_mod")) if hasattr(policy, "_orig_mod") else policy


def _takes(function: Callable[..., Any], count: int) -> bool:
    if schema := getattr(function, "schema", None):  # TorchScript
        needed = sum(not each.has_default_value() for each in schema.arguments)
        return needed <= 1 + count <= len(schema.arguments)
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _actions_in(output: Any) -> Tensor:
    if isinstance(output, tuple | list) and output:
        return _actions_in(output[0])
    if isinstance(output, torch.distributions.Distribution):
        with suppress(NotImplementedError):  # a squashed one has no mean
            return _actions_in(output.probs if hasattr(output, "probs") else output.mean)
    if not isinstance(output, Tensor) and hasattr(output, "keys"):
        keys = list(output.keys())
        if named := [key for key in keys if key in _ACTION_KEYS or len(keys) == 1]:
            return _actions_in(output[named[0]])
        raise EdgePulseError(
            f"the policy returns {keys}, of which none is 'action' or 'actions'; pass a function "
            "that returns the actions as `act`"
        )
    if not isinstance(output, Tensor) or not output.is_floating_point() or not output.numel():
        found = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise EdgePulseError(
            f"the policy returns {found}; pass as `act` a function that returns a floating-point "
            "tensor of actions (for discrete actions, their probabilities)"
        )
    return output


@contextmanager
def _substituted(policy: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Swap the data under each parameter, which keeps shared ones shared and optimisers attached.

    Buffers and attributes are swapped for copies, since some normalisers learn in any mode, and
    some policies remember their last steps.
    """
    with ExitStack() as undo:
        own = {**dict(policy.named_parameters()), **dict(policy.named_buffers())} if weights else {}
        by_identity = {id(own[name]): tensor for name, tensor in weights.items()}
        for name, tensor in weights.items():
            if isinstance(own[name], nn.Parameter):
                undo.callback(setattr, own[name], "data", own[name].data)
                own[name].data = tensor
        copies: dict[int, Any] = {}
        for module in policy.modules():
            undo.callback(_restore_buffers, module, dict(module._buffers.items()))
            for name, buffer in list(module._buffers.items()):
                module._buffers[name] = _copied(buffer, by_identity, copies)
            # Such as the object that averages ACT's action chunks.
            helpers = [x for x in vars(module).values() if _remembers(x)]
            for attributes in map(vars, (module, *helpers)):
                undo.callback(_restore, attributes, dict(attributes))
                for name in attributes.keys() - _TORCH_ATTRIBUTES:
                    attributes[name] = _copied(attributes[name], by_identity, copies)
        yield


def _remembers(value: Any) -> bool:
    return hasattr(type(value), "reset") and hasattr(value, "__dict__")


def _copied(value: Any, weights: Mapping[int, Tensor], copies: dict[int, Any]) -> Any:
    """Copy tensors and the containers that hold them. What was shared stays shared."""
    if id(value) in copies or isinstance(value, nn.Parameter):
        return copies.get(id(value), value)
    if isinstance(value, Tensor):
        copies[id(value)] = weights.get(id(value), value).clone()
    elif type(value) is tuple:
        return tuple(_copied(part, weights, copies) for part in value)
    elif type(value) in _CONTAINERS:
        new = copies[id(value)] = copy.copy(value)
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            new[key] = _copied(part, weights, copies)
    return copies.get(id(value), value)


def _restore_buffers(module: nn.Module, saved: dict[str, Tensor | None]) -> None:
    for name in set(module._buffers.keys()) - saved.keys():
        del module._buffers[name]
    for name, buffer in saved.items():  # TorchScript's have no `update`
        module._buffers[name] = buffer


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
