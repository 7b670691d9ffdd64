import numpy as np
import pytest
import torch

from edge_pulse import EdgePulseError, Release, load_into


def release(weight):
    weights = {"bias": np.float32([2]), "weight": np.float32([[weight]])}
    return Release(1, "digest", weights, {}, {})


class Copying(torch.nn.Linear):
    def state_dict(self):
        return {name: tensor.clone() for name, tensor in super().state_dict().items()}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1, device="meta"), "no memory yet"),
        (lambda: torch.nn.LazyLinear(1), "no memory yet"),
        (lambda: Copying(1, 1), "gives a copy"),
    ],
)
def test_a_module_that_would_keep_its_old_weights_is_refused(make, message):
    with pytest.raises(EdgePulseError, match=message):
        load_into(make(), release(1))


def test_a_weight_does_not_overflow_into_float16():
    module = torch.nn.Linear(1, 1).half()
    load_into(module, release(np.inf))
    load_into(module, release(3))
    with pytest.raises(EdgePulseError, match="weight of version 1 has values too large"):
        load_into(module, release(1e6))
    assert module.weight.item() == 3
