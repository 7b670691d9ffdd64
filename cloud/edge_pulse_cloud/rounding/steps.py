"""Runs a `policy.json` in torch as a device runs it in NumPy, so that a budget has gradients."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_pulse.bundle import policy
from edge_pulse.bundle.operations import operations_of
from edge_pulse.codec.dtypes import Array

State = list[tuple[Tensor, Tensor]]  # h and c for each recurrent step; a GRU ignores its c

_ACTIVATIONS: dict[type[policy.Step], Callable[[Tensor], Tensor]] = {
    policy.Tanh: torch.tanh,
    policy.Relu: functional.relu,
    policy.Elu: functional.elu,
    policy.Selu: functional.selu,
    policy.LeakyRelu: functional.leaky_relu,
    policy.Sigmoid: torch.sigmoid,
    policy.Softplus: functional.softplus,
    policy.Silu: functional.silu,
    policy.Mish: functional.mish,
    policy.Gelu: functional.gelu,
}


class StepsModel(nn.Module):
    """Its state dict has the tensors that the steps name, under those names and in float32.

    Those in `exact` must not be rounded: limits keep a robot safe, and a device rejects a spread
    that has been rounded to zero.
    """

    def __init__(self, description: policy.PolicyDescription, tensors: Mapping[str, Array]) -> None:
        super().__init__()
        operations_of(description, tensors)
        self.is_recurrent = description.is_recurrent
        self.observation_shape = (description.observation_size,)
        self.exact: list[str] = []
        self._steps = description.steps
        self._places: dict[str, tuple[nn.Module, str]] = {}
        for step in self._steps:
            is_layer = isinstance(step, policy.Linear | policy.Recurrent)
            for field in step.__struct_fields__:
                if isinstance(name := getattr(step, field), str):
                    self._hold(name, torch.from_numpy(tensors[name].astype(np.float32)), is_layer)
                    if not is_layer and field != "mean":
                        self.exact.append(name)

    def forward(self, x: Tensor, state: State | None = None) -> Tensor | tuple[Tensor, State]:
        """A batch of actions and, if the policy is recurrent, the state for the next step."""
        after: State = []
        for step in self._steps:
            if isinstance(step, policy.Recurrent):
                after.append(self._recur(step, x, state[len(after)] if state else None))
                x = after[-1][0]
            else:
                x = self._apply_step(step, x)
        return (x, after) if self.is_recurrent else x

    def _hold(self, name: str, tensor: Tensor, is_trained: bool) -> None:
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for word in path:
            if not hasattr(owner, word):
                owner.add_module(word, nn.Module())
            owner = owner.get_submodule(word)
        if is_trained:
            owner.register_parameter(leaf, nn.Parameter(tensor))
        else:
            owner.register_buffer(leaf, tensor)
        self._places[name] = owner, leaf

    def _tensor(self, name: float | str) -> Tensor:
        return getattr(*self._places[name]) if isinstance(name, str) else torch.tensor(float(name))

    def _linear(self, x: Tensor, weight: str, bias: str | None) -> Tensor:
        offset = None if bias is None else self._tensor(bias).reshape(-1)
        return functional.linear(x, self._tensor(weight), offset)

    def _apply_step(self, step: policy.Step, x: Tensor) -> Tensor:
        tensor = self._tensor
        match step:
            case policy.Linear(weight, bias):
                return self._linear(x, weight, bias)
            case policy.Normalize(mean, var, epsilon):
                return (x - tensor(mean)) / (tensor(var) + epsilon).sqrt()
            case policy.Standardize(mean, std, epsilon):
                return (x - tensor(mean)) / (tensor(std) + epsilon)
            case policy.Clip(low, high):
                return x.clamp(tensor(low), tensor(high))
            case policy.Rescale(low, high):
                scaled = tensor(low) + (x + 1) * ((tensor(high) - tensor(low)) / 2)
                return scaled.clamp(tensor(low), tensor(high))
            case policy.First(count):
                return x[..., :count]
            case _:
                return _ACTIVATIONS[type(step)](x)

    def _recur(
        self, step: policy.Recurrent, x: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        h, c = state or (x.new_zeros(len(x), self._tensor(step.weight_hh).shape[1]),) * 2
        new = self._linear(x, step.weight_ih, step.bias_ih)
        old = self._linear(h, step.weight_hh, step.bias_hh)
        if isinstance(step, policy.Lstm):
            admit, keep, fresh, show = (new + old).chunk(4, dim=-1)
            c = keep.sigmoid() * c + admit.sigmoid() * fresh.tanh()
            return show.sigmoid() * c.tanh(), c
        news, olds = new.chunk(3, dim=-1), old.chunk(3, dim=-1)
        recall, keep = (news[0] + olds[0]).sigmoid(), (news[1] + olds[1]).sigmoid()
        return (1 - keep) * (news[2] + recall * olds[2]).tanh() + keep * h, c
