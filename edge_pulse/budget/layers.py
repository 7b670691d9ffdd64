"""A policy's float tensors, each viewed as a matrix, whatever class of module holds it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from blake3 import blake3
from torch import Tensor, nn

from edge_pulse.bundle.precision import matches
from edge_pulse.errors import EdgePulseError


@dataclass
class Layer:
    """One tensor, or a weight with its bias as the last column. Its rows are the first axis."""

    tensors: dict[str, Tensor]
    is_kept_exact: bool

    @property
    def matrix(self) -> Tensor:
        """In float32, on the tensors' device. It may share their memory."""
        return self.joined(tensor.detach() for tensor in self.tensors.values())

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self._rows, self.size // self._rows

    @cached_property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        return blake3(self.matrix.cpu().contiguous().numpy().view("u1").data).hexdigest(16)

    @property
    def is_trainable(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors.values())

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.first, nn.Parameter)

    @property
    def first(self) -> Tensor:
        return next(iter(self.tensors.values()))

    def joined(self, parts: Iterable[Tensor]) -> Tensor:
        """Join tensors like the layer's own, such as their gradients, into one like `matrix`."""
        columns = [part.float().reshape(self._rows, -1) for part in parts]
        return torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]

    def gradient_in(self, gradients: dict[str, Tensor]) -> Tensor:
        """Take the layer's gradients out, as one like `matrix`. What is not finite counts as 0."""
        return self.joined(
            gradients.pop(key).to_dense() if key in gradients else torch.zeros_like(tensor)
            for key, tensor in self.tensors.items()
        ).nan_to_num(0, 0, 0)

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        """The reverse of `joined`, as copies."""
        parts = torch.split(matrix, [t.numel() // self._rows for t in self.tensors.values()], dim=1)
        return {
            name: part.reshape(like.shape).to(like, copy=True).contiguous()
            for (name, like), part in zip(self.tensors.items(), parts, strict=True)
        }

    @cached_property
    def _rows(self) -> int:
        if len(self.tensors) > 1:
            return len(self.first)
        return next((length for length in self.first.shape if length > 1), 1)


def find_layers(policy: nn.Module, keep_exact: tuple[str, ...]) -> dict[str, Layer]:
    """Return the layers by their first tensor's name. A shared tensor is in one of them."""
    state = policy.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            raise EdgePulseError(f"{name!r} has no values yet; load or run the policy first")
    published = {id(t) for t in state.values() if getattr(t, "layout", None) == torch.strided}
    tensors = {
        name: tensor
        for name, tensor in (*policy.named_parameters(), *policy.named_buffers())
        if id(tensor) in published and tensor.is_floating_point() and tensor.numel()
    }
    exact = {id(tensor) for name, tensor in state.items() if matches(name, keep_exact)}
    exact |= _overlapping(tensors.values())
    rounded = {name: tensor for name, tensor in tensors.items() if id(tensor) not in exact}
    biases = {name: bias for name in rounded if (bias := _bias_of(name, rounded))}
    joined = set(biases.values())
    return {
        name: Layer(
            {key: tensors[key] for key in (name, biases.get(name)) if key}, name not in rounded
        )
        for name in tensors
        if name not in joined
    }


def _overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """A robot would load these over one another, and so run weights that were never measured."""
    found: set[int] = set()
    end, last = 0, 0
    for tensor in sorted(filter(Tensor.data_ptr, tensors), key=Tensor.data_ptr):
        if tensor.data_ptr() < end:
            found |= {last, id(tensor)}
        end, last = max((end, last), (tensor.data_ptr() + tensor.nbytes, id(tensor)))
    return found


def _bias_of(name: str, tensors: dict[str, Tensor]) -> str | None:
    """A move of a bias can make up for its row of weights. A wrong guess costs only bytes."""
    start, found, end = name.rpartition("weight")
    weight, bias = tensors[name], tensors.get(f"{start}bias{end}")
    if not found or "." in end or bias is None or type(bias) is not type(weight):
        return None
    is_alike = bias.ndim == 1 and bias.shape == weight.shape[:1] and bias.device == weight.device
    return f"{start}bias{end}" if is_alike else None
