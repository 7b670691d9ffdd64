"""Broadcasts weights over a torch.distributed process group, as patches."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from edge_pulse.bundle.precision import Precision
from edge_pulse.bundle.torch_modules import as_tensor, overflows
from edge_pulse.codec import EMPTY, TensorSet, decode, encode
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.threads import usable_threads
from edge_pulse.errors import EdgePulseError, NoMemoryError, PatchError

__all__ = ["Sent", "WeightBroadcast"]

_MESSAGE_BYTES = 2048
_MOST_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Sent:
    """What one call sent to each receiver. It is the same on every rank."""

    sent_bytes: int
    dense_bytes: int  # The source's tensors in their own dtypes, as `dist.broadcast` sends them.
    is_snapshot: bool


class WeightBroadcast:
    """Make one on every rank of `group`, and call it on all of them with their weights.

    `src` is a global rank, as in `dist.broadcast`. The other options matter only on that rank, and
    mean what they do for a `Publisher`.
    """

    def __init__(
        self,
        src: int = 0,
        group: dist.ProcessGroup | None = None,
        precision: str = "exact",
        *,
        keep_exact: Iterable[str] = (),
        allow_infinite: Iterable[str] = (),
    ) -> None:
        self._src = src
        self._group = group
        self._precision = Precision(precision, keep_exact, allow_infinite)
        self._base = EMPTY

    def __call__(self, weights: nn.Module | Mapping[str, Tensor]) -> Sent:
        """Overwrite the receivers' weights in place with the source's, or raise on every rank."""
        link = _Link(self._src, self._group)
        is_source = dist.get_rank() == self._src
        new, patch = EMPTY, b""
        with link.all_or_none() as agreed:
            weights = _unwrapped(weights)
            tensors = _tensors_of(weights)
            if is_source:
                new = TensorSet.copy_of(self._precision.prepare(tensors), like=self._base)
                patch = encode(self._base, new, threads=usable_threads())
                agreed.patch_bytes = len(patch)
                agreed.dense_bytes = sum(tensor.nbytes for tensor in tensors.values())
                agreed.snapshot = not self._base
        sent_bytes, dense_bytes, is_snapshot = (
            agreed.patch_bytes,
            agreed.dense_bytes,
            agreed.snapshot,
        )

        patch = link.send(patch, agreed.patch_bytes, self._src)
        staged: dict[str, Tensor] = {}
        with link.all_or_none() as agreed:
            if not is_source:
                try:
                    new = decode(EMPTY if is_snapshot else self._base, patch, max_bytes=sys.maxsize)
                    staged = _fitted(new, tensors)
                except PatchError as error:
                    if is_snapshot or isinstance(error, NoMemoryError):
                        raise
                    agreed.snapshot = True
        if agreed.snapshot:
            self._base = EMPTY
            return Sent(sent_bytes + self(weights).sent_bytes, dense_bytes, is_snapshot=True)

        with link.all_or_none():
            if not is_source:
                _write(staged, weights)
        self._base = new
        return Sent(sent_bytes, dense_bytes, is_snapshot)


@dataclass
class _Agreed:
    """Each rank fills in what it knows, and afterwards holds the greatest of every field."""

    patch_bytes: int = 0
    dense_bytes: int = 0
    snapshot: bool = False


class _Link:
    def __init__(self, src: int, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise EdgePulseError("there is no process group; call init_process_group first")
        if dist.get_rank(group) < 0:
            raise EdgePulseError(
                f"rank {dist.get_rank()} is not in the group; call only on members"
            )
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        if src not in members:
            raise EdgePulseError(f"src is {src!r}; choose one of the group's ranks, {members}")
        self._group = group
        self._device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"

    @contextmanager
    def all_or_none(self) -> Iterator[_Agreed]:
        """If the block fails on any rank, raise on all, so that none waits for the next step."""
        agreed, failure = _Agreed(), None
        try:
            yield agreed
        except Exception as error:
            failure = error
        own = [dist.get_rank() if failure else -1, agreed.patch_bytes, agreed.dense_bytes]
        fields = torch.tensor([*own, agreed.snapshot], dtype=torch.int64, device=self._device)
        dist.all_reduce(fields, dist.ReduceOp.MAX, self._group)
        failed_rank, agreed.patch_bytes, agreed.dense_bytes, snapshot = fields.tolist()
        agreed.snapshot = bool(snapshot)
        if failed_rank >= 0:
            text = str(failure) if isinstance(failure, EdgePulseError) else repr(failure)
            padded = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
            cause = self.send(padded, _MESSAGE_BYTES, failed_rank).decode(errors="replace").rstrip()
            raise EdgePulseError(
                f"the broadcast failed on rank {failed_rank}: {cause}"
            ) from failure

    def send(self, data: bytes, size: int, src: int) -> bytes:
        """Return the `size` bytes that rank `src` gives."""
        if dist.get_rank() == src:
            buffer = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)
            dist.broadcast(buffer, src, self._group)
            return data
        buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        dist.broadcast(buffer, src, self._group)
        return buffer.cpu().numpy().tobytes()


def _unwrapped(weights: Any) -> Any:
    """DistributedDataParallel and torch.compile rename the tensors, often on one side only."""
    if isinstance(weights, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(weights.module)
    return _unwrapped(weights._orig_mod) if hasattr(weights, "_orig_mod") else weights


def _tensors_of(weights: object) -> Mapping[str, Tensor]:
    tensors = weights.state_dict() if isinstance(weights, nn.Module) else weights
    if not isinstance(tensors, Mapping):
        raise EdgePulseError(f"got a {type(weights).__name__}; pass a module or its state_dict()")
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise EdgePulseError(f"{name} is a {type(tensor).__name__}; pass only torch tensors")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise EdgePulseError(
                f"{name} has no memory yet; run a lazy module once, or call to_empty(device=...) "
                "on one from the meta device"
            )
    return tensors


def _fitted(given: TensorSet, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`given` in the targets' dtypes. Nothing is written until it fits on every rank."""
    problems = [f"the source lacks {name}" for name in targets if name not in given]
    for name, array in given.items():
        if name not in targets:
            problems.append(f"this rank lacks {name}")
        elif array.shape != (shape := tuple(targets[name].shape)):
            problems.append(f"{name} is {array.shape} at the source and {shape} on this rank")
    if problems:
        more = ", and more" if len(problems) > _MOST_PROBLEMS_SHOWN else ""
        raise EdgePulseError(
            f"{', '.join(problems[:_MOST_PROBLEMS_SHOWN])}{more}; build the same model on all ranks"
        )
    return {name: _converted(name, given[name], target.dtype) for name, target in targets.items()}


def _converted(name: str, array: Array, dtype: torch.dtype) -> Tensor:
    tensor: Tensor = as_tensor(torch, array)
    if overflows(torch, tensor, dtype):
        raise EdgePulseError(f"{name} has values too large for {dtype}; use a wider dtype")
    return tensor.to(dtype, copy=True)  # A module's hooks may keep it, and write to it.


def _write(staged: Mapping[str, Tensor], weights: nn.Module | Mapping[str, Tensor]) -> None:
    with torch.inference_mode():
        if isinstance(weights, nn.Module):
            weights.load_state_dict(staged)  # Its state_dict() may hold copies.
        else:
            for name, tensor in staged.items():
                weights[name].copy_(tensor)
