"""Runs a trainer's live policy as a robot would, and leaves no trace in it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from edge_pulse.budget.samples import Observations
from edge_pulse.errors import EdgePulseError

_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@contextmanager
def deployed(policy: nn.Module) -> Iterator[None]:
    """Evaluation mode, on one process and without compilation, which would skip our hooks."""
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
        yield


def act(
    policy: nn.Module, batch: Observations, weights: Mapping[str, Tensor] | None = None
) -> Tensor:
    """Return the actions, with `weights` in place of the policy's own.

    A policy that samples gets the same noise every time, and the trainer's generator is left alone.
    """
    inputs = {k: v.clone() for k, v in batch.items()} if isinstance(batch, dict) else batch.clone()
    devices = {p.device for p in policy.parameters() if p.device.type == "cuda"}
    with torch.random.fork_rng(devices=list(devices)), _substituted(policy, weights or {}):
        try:
            actions = policy(inputs)
        except Exception as error:  # the user's code may raise anything
            raise EdgePulseError(
                f"the policy failed on the observations ({error!r}); its forward must take one "
                "batch of them"
            ) from error
    if not isinstance(actions, Tensor) or not actions.is_floating_point():
        found = actions.dtype if isinstance(actions, Tensor) else type(actions).__name__
        raise EdgePulseError(
            f"the policy returns {found}; wrap it so that it returns one floating-point tensor of "
            "actions (for discrete actions, their probabilities)"
        )
    return actions


@contextmanager
def _substituted(policy: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Swap the data under each parameter, which keeps shared ones shared and optimisers attached.

    Buffers are swapped for copies, since some normalisers learn in any mode.
    """
    with ExitStack() as undo:
        for name, tensor in weights.items():
            parameter = policy.get_parameter(name)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = tensor
        for module in policy.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield
