"""Brings CUDA tensors to the host by finding their changes on the GPU and copying only those.

Torch is never imported here: whoever has such a tensor has imported it. Any failure on the GPU,
such as a lack of memory, leaves the tensor to be copied whole.
"""

import logging
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from edge_pulse.codec.dtypes import Array, words_of
from edge_pulse.codec.tensors import TensorSet, to_array
from edge_pulse.events import emit

LEAST_BYTES = 1 << 18  # a smaller tensor is not worth a search and its round trips
_DEVICE_TYPE = "cuda"
_POSITION_BYTES = 8


class _Pair(NamedTuple):
    """The same bits in two places. Neither is ever written again."""

    on_gpu: Any
    on_host: Array


def is_searchable(value: Any) -> bool:
    """Return whether this is a large, plain, real-valued tensor on a GPU."""
    torch = sys.modules.get("torch")
    return bool(
        torch is not None
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.device.type == _DEVICE_TYPE
        and value.layout == torch.strided
        and not (value.is_complex() or value.is_quantized or value.is_nested)
        and value.nbytes >= LEAST_BYTES
    )


def on_host(old: Mapping[str, object], new: Mapping[str, object]) -> tuple[TensorSet, TensorSet]:
    """Copy `old` whole, since coding needs all of it, and of `new` only what differs from it."""
    base = TensorSet(old)
    if isinstance(new, TensorSet):
        return base, TensorSet(new)
    tensors = dict(new)
    for name, tensor in tensors.items():
        if is_searchable(tensor) and is_searchable(old.get(name)):
            try:
                tensors[name] = _fetch(name, tensor, _Pair(old[name], base[name]))
            except RuntimeError:
                continue
    return base, TensorSet(tensors)


class Mirror:
    """The tensors that were last read, on the GPU and on the host.

    A pair vouches only for itself, not for what any channel holds, and is replaced in one step. So
    a failed publish, or another process's release, cannot make a later read wrong.
    """

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._pairs: dict[str, _Pair] = {}

    def read(self, name: str, tensor: Any, rounded_to: str | None) -> Array | None:
        """Return a read-only copy of the tensor, rounded to the torch dtype of that name, if any.

        None leaves the tensor to the host, as it does for any value that is not finite.
        """
        if not (self._is_enabled and is_searchable(tensor)):
            self._pairs.pop(name, None)
            return None
        torch = sys.modules["torch"]
        dtype = getattr(torch, rounded_to) if rounded_to and tensor.is_floating_point() else None
        last = self._pairs.pop(name, None)
        if dtype and tensor.dtype == torch.float64:
            return None  # torch would round twice, by way of float32
        try:
            # Everything below reads this copy, so the pair agrees even if training goes on.
            copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
            copy.copy_(tensor.detach())
            if copy.is_floating_point() and not copy.isfinite().all():
                return None
            array = _fetch(name, copy, last)
        except torch.cuda.OutOfMemoryError:
            self.close()  # the trainer needs the memory more
            message = "the GPU is out of memory, so from now on its tensors are copied whole"
            emit("gpu_copy_dropped", message, logging.WARNING)
            return None
        except RuntimeError:
            return None
        array.flags.writeable = False
        if self._is_enabled:
            self._pairs[name] = _Pair(copy, array)
        return array

    def keep_only(self, names: Collection[str]) -> None:
        self._pairs = {name: pair for name, pair in self._pairs.copy().items() if name in names}

    def close(self) -> None:
        self._is_enabled = False
        self._pairs = {}


def _fetch(name: str, tensor: Any, last: _Pair | None) -> Array:
    if last is None or _kind(tensor) != _kind(last.on_gpu):
        return to_array(name, tensor)
    words = _words(tensor)
    changed = words != _words(last.on_gpu)
    count = int(changed.count_nonzero())
    if not count:
        return last.on_host
    if count * (_POSITION_BYTES + tensor.element_size()) >= tensor.nbytes:
        return to_array(name, tensor)
    positions = changed.nonzero().reshape(-1)
    array = np.array(last.on_host, order="C")
    host_words = words_of(array)
    host_words[to_array(name, positions)] = to_array(name, words[positions]).view(host_words.dtype)
    return array


def _kind(tensor: Any) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _words(tensor: Any) -> Any:
    """Bits are compared as integers, since as floats -0 equals 0 and a NaN differs from itself."""
    integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return tensor.detach().resolve_neg().contiguous().view(-1).view(integer)
