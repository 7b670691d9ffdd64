"""Checks sample observations, and splits them into those to fit on and those to judge by."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from edge_pulse.errors import EdgePulseError

LEAST_OBSERVATIONS = 64
LEAST_SEQUENCES = 4
MOST_HELD_OUT = 1024
_MOST_BATCH_VALUES = 2**21  # bounds the memory that a batch of images takes in the policy
_SCRAMBLED_SHARE = 0.3

Inputs = tuple[Any, ...]  # a policy's arguments: tensors, or dicts, lists and tuples of them


class Samples:
    """The last quarter is held out whole: neighbours in a rollout are nearly the same state."""

    def __init__(self, observations: Any, like: Tensor, are_sequences: bool) -> None:
        """Batches take the device of `like`, and their floats its dtype."""
        # A long tuple is one input's rows.
        is_several = isinstance(observations, tuple) and len(observations) < LEAST_OBSERVATIONS
        checked = _checked("observations", observations, like.dtype, is_several)
        self._inputs: Inputs = checked if is_several else (checked,)
        self._device, self._are_sequences = like.device, are_sequences
        parts: list[Tensor] = []
        mapped(parts.append, self._inputs)
        self._count = _count_of(parts, are_sequences)
        self._boundary = self._count - self._count // 4
        self.values_per_row = max(sum(part[0].numel() for part in parts), 1)
        self._most_rows = max(_MOST_BATCH_VALUES // self.values_per_row, 1)

    def held_out(self, rows: int) -> Iterator[Inputs]:
        """Yield the same batches every time."""
        picked = torch.arange(self._boundary, self._count)
        if len(picked) > MOST_HELD_OUT:  # not at a stride, which could pick one environment
            order = torch.randperm(len(picked), generator=torch.Generator().manual_seed(0))
            picked = picked[order[:MOST_HELD_OUT]]
        return map(self._batch, torch.split(picked, min(rows, self._most_rows)))

    def fitted(self, count: int, rows: int, generator: torch.Generator) -> Iterator[Inputs]:
        """Yield `count` batches, of which every second is scrambled."""
        rows = min(rows, self._most_rows, self._boundary)
        order = torch.randperm(self._boundary, generator=generator)
        for number in range(count):
            batch = self._batch(order[(number * rows + torch.arange(rows)) % len(order)])
            yield mapped(lambda part: _scrambled(part, generator), batch) if number % 2 else batch

    def _batch(self, rows: Tensor) -> Inputs:
        def pick(part: Tensor) -> Tensor:
            return part[rows.to(part.device)].to(self._device)

        def pick_text(texts: list[str]) -> list[str]:
            return [texts[row] for row in rows.tolist()]

        batch: Inputs = mapped(pick, self._inputs, pick_text)
        return batch


def mapped(
    change: Callable[[Tensor], Any], value: Any, change_text: Callable[[list[str]], Any] = list
) -> Any:
    """Return `value` with each of its tensors changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, part, change_text) for key, part in value.items()}
    if _is_text(value):
        return change_text(value)
    return type(value)(mapped(change, part, change_text) for part in value)


def _is_text(value: Any) -> bool:
    """Such as each row's instruction, for a policy that reads language."""
    return isinstance(value, list) and bool(value) and all(isinstance(x, str) for x in value)


def _count_of(parts: list[Tensor], are_sequences: bool) -> int:
    counts = sorted({len(part) for part in parts}) or [0]
    if len(counts) > 1:
        raise EdgePulseError(f"the observations' entries have {counts} rows; give each the same")
    if not are_sequences:
        if counts[0] < LEAST_OBSERVATIONS:
            raise EdgePulseError(
                f"got {counts[0]} observations, and an action budget needs at least "
                f"{LEAST_OBSERVATIONS} along the first axis; pass the last rollout's, flattened"
            )
        return counts[0]
    steps = {part.shape[1] if part.ndim > 1 else 0 for part in parts}
    if (
        len(steps) != 1
        or counts[0] < LEAST_SEQUENCES
        or counts[0] * min(steps) < LEAST_OBSERVATIONS
    ):
        raise EdgePulseError(
            f"the observations have the shapes {[tuple(part.shape) for part in parts]}; a "
            f"recurrent policy needs [sequences, steps, ...], with at least {LEAST_SEQUENCES} "
            f"sequences and {LEAST_OBSERVATIONS} steps in all"
        )
    return counts[0]


def _scrambled(batch: Tensor, generator: torch.Generator) -> Tensor:
    """Swap some values between rows, to stand for states that the sample happens to lack."""
    if not batch.is_floating_point():
        return batch  # masks and tokens may make sense only together
    donors = torch.randint(len(batch), batch.shape, generator=generator).to(batch.device)
    swapped = (torch.rand(batch.shape, generator=generator) < _SCRAMBLED_SHARE).to(batch.device)
    return torch.where(swapped, batch.gather(0, donors), batch)


def _checked(name: str, value: Any, dtype: torch.dtype, is_several: bool = False) -> Any:
    if isinstance(value, Mapping) or hasattr(value, "batch_size"):  # the latter is a TensorDict
        return {
            key: _checked(f"{name}[{key!r}]", part, dtype, _is_group(part))
            for key, part in value.items()
        }
    if is_several:
        parts = (_checked(f"{name}[{n}]", x, dtype, _is_group(x)) for n, x in enumerate(value))
        return list(parts) if isinstance(value, list) else tuple(parts)
    if _is_text(value):
        return value
    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise EdgePulseError(f"{name} must be a tensor or an array ({error})") from error
    tensor = tensor if tensor.ndim else tensor[None]
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.to(dtype)
    if not tensor.isfinite().all():
        row = int((~tensor.isfinite()).nonzero()[0, 0])
        raise EdgePulseError(f"row {row} of {name} holds a NaN or an infinity; leave such rows out")
    return tensor


def _is_group(value: Any) -> bool:
    """Such as one tensor for each camera, or an LSTM's two states."""
    is_short = isinstance(value, list | tuple) and len(value) < LEAST_OBSERVATIONS
    return is_short and all(hasattr(part, "shape") for part in value)
