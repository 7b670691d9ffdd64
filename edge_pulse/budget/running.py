"""Runs a trainer's live policy as a robot would, and leaves no trace in it."""

import copy
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from edge_pulse.budget.samples import Inputs, mapped
from edge_pulse.errors import EdgePulseError

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_ACTION_KEYS = ("action", "actions")
_RESETS = ("reset_memory", "reset")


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
        if reset := next((name for name in _RESETS if hasattr(self.policy, name)), None):
            self._call(getattr(self.policy, reset))
        lengths: list[int] = []
        mapped(lambda part: lengths.append(part.shape[1]), sequences)
        takes_state = _takes(self.function or self.policy.forward, len(sequences) + 1)
        actions, state = [], None
        for step in range(lengths[0]):
            inputs = mapped(lambda part: part[:, step], sequences)  # noqa: B023
            output = self._call(self.function or self.policy, *inputs, *[state][:takes_state])
            actions.append(_actions_in(output))
            if isinstance(output, tuple | list):
                state = output[-1]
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


def _takes(function: Callable[..., Any], count: int) -> bool:
    if schema := getattr(function, "schema", None):  # TorchScript
        return len(schema.arguments) > count
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _actions_in(output: Any) -> Tensor:
    if isinstance(output, tuple | list) and output:
        return _actions_in(output[0])
    if isinstance(output, torch.distributions.Distribution):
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
        for module in policy.modules():
            attributes = vars(module)
            undo.callback(_restore, attributes, dict(attributes))
            for name, value in attributes.items():
                if isinstance(value, deque):
                    attributes[name] = copy.copy(value)
            for name, buffer in list(module._buffers.items()):
                if buffer is not None:
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, by_identity.get(id(buffer), buffer).clone())
        yield


def _restore(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
