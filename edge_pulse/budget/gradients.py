"""Gradients of a policy's actions, through code that was written to need none."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edge_pulse.budget.running import Runner
from edge_pulse.budget.samples import Inputs


def probe(
    runner: Runner,
    tensors: dict[str, Tensor],
    batches: Iterator[Inputs],
    random: torch.Generator,
    copy: dict[str, Tensor] | None = None,
) -> Generator[dict[str, Tensor], None, None]:
    """For each batch, yield the gradients that exist of its actions' sum, under random signs.

    The square of a gradient along any change of the tensors is, on average, the mean squared
    action error that the change causes. Given a `copy` of any of the policy's tensors, its action
    errors take the signs' place, and the gradients are those of half their mean square.
    """
    buffers = {
        name: tensor.detach().clone().requires_grad_()
        for name, tensor in tensors.items()
        if not isinstance(tensor, nn.Parameter)
    }
    leaves = {**tensors, **buffers}
    with ExitStack() as undo:
        for tensor in tensors.values():
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                undo.callback(tensor.requires_grad_(True).requires_grad_, False)
            if hooks := tensor._backward_hooks:  # the trainer's, which may log or mask gradients
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        for batch in batches:
            seed = int(torch.randint(2**31, (), generator=random))
            copied = None if copy is None else runner.act(batch, copy, seed)
            with torch.enable_grad(), _Recording():
                actions = runner.act(batch, buffers, seed)
            if not actions.requires_grad:
                return
            if copied is None:
                signs = torch.randint(2, actions.shape, generator=random).to(actions) * 2 - 1
                factors = signs / actions.numel() ** 0.5
            else:
                factors = (copied - actions.detach()) / actions.numel()
            found = torch.autograd.grad(actions, list(leaves.values()), factors, allow_unused=True)
            yield {name: g for name, g in zip(leaves, found, strict=True) if g is not None}


class _Recording(TorchFunctionMode):
    """An error passes through `no_grad`, `inference_mode` and `detach`, so gradients must too."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "detach":
            func, args = Tensor.view_as, (args[0], args[0])
        elif name in ("numpy", "__array__"):
            args = args[0].detach(), *args[1:]
        elif func is functional.batch_norm:
            func = _batch_norm
        if torch.is_grad_enabled() or name == "_set_grad_enabled":
            return func(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **kwargs)


def _batch_norm(inputs: Tensor, mean: Any, variance: Any, **options: Any) -> Tensor:
    """torch's own has no gradient for the running statistics."""
    if options["training"] or not (mean.requires_grad or variance.requires_grad):
        return functional.batch_norm(inputs, mean, variance, **options)
    scale = (variance + options["eps"]).rsqrt()
    scale = scale if options["weight"] is None else scale * options["weight"]
    shift = -mean * scale if options["bias"] is None else options["bias"] - mean * scale
    shape = (-1,) + (1,) * (inputs.ndim - 2)
    return torch.addcmul(shift.view(shape), inputs, scale.view(shape)).to(inputs.dtype)
