"""Copies weights into a live torch module. torch is imported only by whoever made that module."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from edge_pulse.bundle.large_content import writable_view
from edge_pulse.errors import EdgePulseError

_WRAPPER_WORDS = ("module", "_orig_mod")  # added by DistributedDataParallel and torch.compile
_BLOCK_VALUES = 2**17


def matched(
    module: Any, weights: Mapping[str, NDArray[Any]]
) -> tuple[Mapping[str, Any], Mapping[str, NDArray[Any]]]:
    """Return the module's tensors and the weights, under names that they can share."""
    _require_live(sys.modules["torch"], module)
    targets, given = module.state_dict(), dict(weights)
    if targets.keys() <= given.keys():
        return targets, given
    return _unwrapped(targets), _unwrapped(given)


def copy_into(targets: Mapping[str, Any], given: Mapping[str, NDArray[Any]], version: int) -> None:
    torch = sys.modules["torch"]
    # Whatever can fail comes first. No tensor is copied on the way, so memory cannot run out.
    sources = {name: as_tensor(torch, array) for name, array in given.items()}
    for name, source in sources.items():
        dtype = targets[name].dtype
        source.reshape(-1)[:1].to(dtype)  # raises if torch lacks this conversion
        # Beyond bfloat16's range lie only stand-ins for infinity, such as a mask's.
        is_narrow = dtype.itemsize <= 2 and dtype != torch.bfloat16
        if is_narrow and overflows(torch, source, dtype):
            raise EdgePulseError(
                f"{name} of version {version} has values too large for {dtype}; "
                "keep that tensor in a wider dtype"
            )
    with torch.inference_mode():
        for name, source in sources.items():
            targets[name].copy_(source)


def _require_live(torch: Any, module: Any) -> None:
    """Copying into any other tensor would succeed, and leave the module's weights as they were."""
    first, second = module.state_dict(), module.state_dict()
    for name, tensor in first.items():
        if not torch.is_tensor(tensor):
            continue
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise EdgePulseError(
                f"the module's {name} has no memory yet; run a lazy module once, or call "
                "to_empty(device=...) on one from the meta device"
            )
        if tensor.layout == torch.strided and tensor.data_ptr() != second[name].data_ptr():
            raise EdgePulseError(
                f"the module's state_dict() gives a copy of {name}; use its load_state_dict"
            )


def overflows(torch: Any, source: Any, dtype: Any) -> bool:
    """Whether a finite value would become infinite, a NaN, or cut down to a float8's largest."""
    if source.is_complex() or not dtype.is_floating_point or not source.numel():
        return False
    most = torch.finfo(dtype).max
    if source.is_floating_point() and torch.finfo(source.dtype).max <= most:
        return False
    # Values round down to it until halfway to the next power of two's step.
    limit = most + torch.finfo(dtype).eps * 2.0 ** (math.frexp(most)[1] - 2)
    if source.is_floating_point() and source.itemsize > 1:
        lowest, highest = source.aminmax()  # far faster, and nearly always enough
        if -limit < lowest.item() and highest.item() < limit:
            return False
    sizes = (block.double().abs() for block in source.reshape(-1).split(_BLOCK_VALUES))
    return any(((size >= limit) & size.isfinite()).any() for size in sizes)


def as_tensor(torch: Any, array: NDArray[Any]) -> Any:
    """A view that is only read. torch warns of an array that says so."""
    array = np.require(array, requirements=["C", "A"])
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return torch.from_numpy(writable_view(array))
    if not hasattr(torch, array.dtype.name):
        raise EdgePulseError(f"torch {torch.__version__} has no {array.dtype.name}; upgrade it")
    words = writable_view(array.view(f"i{array.itemsize}"))
    return torch.from_numpy(words).view(getattr(torch, array.dtype.name))


def _unwrapped(tensors: dict[str, Any]) -> dict[str, Any]:
    """Without wrappers' prefixes, unless that would give two tensors one name."""
    plain = {
        ".".join(word for word in name.split(".") if word not in _WRAPPER_WORDS): tensor
        for name, tensor in tensors.items()
    }
    return plain if len(plain) == len(tensors) else tensors
