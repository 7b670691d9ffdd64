"""Checks sample observations, and splits them into those to fit on and those to judge by."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from edge_pulse.errors import EdgePulseError

LEAST_OBSERVATIONS = 64
MOST_FITTED = 1024
MOST_HELD_OUT = 1024
BATCH = 256
_SCRAMBLED_SHARE = 0.3

Observations = Tensor | dict[str, Tensor]


def split(observations: Any, policy: nn.Module) -> tuple[list[Observations], list[Observations]]:
    """Return batches to fit on, and batches to measure the error on.

    The last quarter is held out whole: neighbours in a rollout are nearly the same state.
    """
    is_dict = isinstance(observations, Mapping)
    like = next((p for p in policy.parameters() if p.is_floating_point()), torch.empty(0))
    parts = {
        key: _checked(f"observations[{key!r}]" if is_dict else "observations", value, like)
        for key, value in (observations if is_dict else {"": observations}).items()
    }
    counts = sorted({len(part) for part in parts.values()}) or [0]
    if len(counts) > 1:
        raise EdgePulseError(f"the observations' entries have {counts} rows; give each the same")
    if counts[0] < LEAST_OBSERVATIONS:
        raise EdgePulseError(
            f"got {counts[0]} observations, and an action budget needs at least "
            f"{LEAST_OBSERVATIONS} along the first axis; pass the last rollout's, flattened"
        )

    def batches(start: int, stop: int, most: int) -> list[Observations]:
        rows = torch.arange(start, stop)
        if len(rows) > most:  # not at a stride, which could pick one environment of a rollout
            rows = rows[
                torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]
            ]
        picked = [
            {key: part[batch.to(part.device)].to(like.device) for key, part in parts.items()}
            for batch in torch.split(rows, BATCH)
        ]
        return [batch if is_dict else batch[""] for batch in picked]

    boundary = counts[0] - counts[0] // 4
    fitted = batches(0, boundary, MOST_FITTED)
    half = (len(fitted) + 1) // 2
    fitted = [*fitted[-half:], *map(_scrambled, fitted[:half])]
    return fitted, batches(boundary, counts[0], MOST_HELD_OUT)


def _scrambled(batch: Observations) -> Observations:
    """Swap some values between rows, to stand for states that the sample happens to lack."""
    return (
        {k: _swapped(v) for k, v in batch.items()} if isinstance(batch, dict) else _swapped(batch)
    )


def _swapped(batch: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    donors = torch.randint(len(batch), batch.shape, generator=generator).to(batch.device)
    swapped = (torch.rand(batch.shape, generator=generator) < _SCRAMBLED_SHARE).to(batch.device)
    return torch.where(swapped, batch.gather(0, donors), batch)


def _checked(name: str, value: Any, like: Tensor) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise EdgePulseError(f"{name} must be a tensor or an array ({error})") from error
    tensor = tensor if tensor.ndim else tensor[None]
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.to(like.dtype)
    if not tensor.isfinite().all():
        row = int((~tensor.isfinite()).nonzero()[0, 0])
        raise EdgePulseError(f"row {row} of {name} holds a NaN or an infinity; leave such rows out")
    return tensor
