import io

import numpy as np
import torch

from benchmarks import g1


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor = torch.nn.LSTM(5, 8), torch.nn.Sequential(torch.nn.Linear(8, 2))

    def forward(self, observations):
        states, _ = self.memory(observations)
        return self.actor(states), states


def test_a_permuted_successor_has_the_same_actions_and_another_state():
    torch.manual_seed(0)
    old, saved, rng = Recurrent(), io.BytesIO(), np.random.default_rng(0)
    torch.jit.save(torch.jit.script(old), saved)
    observations, inputs = torch.randn(20, 1, 5), np.array([4, 2, 0, 1, 3])
    files = g1.successor({g1.MODEL: saved.getvalue()}, rng, 0, is_permuted=True, inputs=inputs)
    actions, states = torch.jit.load(io.BytesIO(files[g1.MODEL]))(observations[..., inputs])
    torch.testing.assert_close(actions, old(observations)[0])
    assert not torch.allclose(states, old(observations)[1], atol=0.01)
