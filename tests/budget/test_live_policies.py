"""A trainer's policy as it really is: with memories, hooks, shared tensors and odd buffers."""

import copy
from collections import deque

import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError
from edge_pulse.budget import ActionBudget
from support.budgets import drift, error_on, mlp, states
from support.events import events_in


def is_exact(weights, policy):
    return all(torch.equal(weights[name], value) for name, value in policy.state_dict().items())


class Averager:
    def reset(self):
        self.seen = 0


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.averager = mlp(16), Averager()
        self.queues, self.frames, self.last = {"state": deque(maxlen=2)}, [], torch.ones(3)
        self.register_buffer("cache", None)

    def reset(self):
        self.last.zero_()
        self.averager.reset()

    def forward(self, observations, deterministic=True):
        assert deterministic
        self.queues["state"].append(observations)
        self.frames.append(observations)
        if self.cache is None:
            self.cache = 2 * self.net[4].weight
        return self.net[:4](observations) @ self.cache.T


@pytest.mark.parametrize("wrap", [lambda policy: policy, nn.DataParallel])
def test_memories_caches_and_hooks_are_left_as_they_were(wrap):
    policy, budget, sequences, calls = Remembering(), ActionBudget(0.01), torch.randn(32, 2, 8), []
    policy.net[0].weight.register_hook(calls.append)
    weights = budget(wrap(policy), sequences, recurrent=True)
    assert not (policy.frames or policy.queues["state"] or vars(policy.averager) or calls)
    assert policy.cache is None and policy.last.all()
    weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    assert budget.error == pytest.approx(error_on(sequences[24:], policy, weights), rel=1e-3)
    policy(states(1)).sum().backward()
    assert calls


def test_an_autocast_around_the_call_hides_no_error():
    policy, budget, observations = mlp(16), ActionBudget(0.01), states(64)
    with torch.autocast("cpu"):
        policy(observations)
        weights = budget(policy, observations)
        assert torch.is_autocast_enabled("cpu")
    assert 0 < budget.error == pytest.approx(error_on(observations[48:], policy, weights), rel=1e-3)


def test_a_function_that_runs_another_copy_gets_exact_weights(caplog):
    policy = mlp()
    assert is_exact(ActionBudget(0.01)(policy, states(64), act=copy.deepcopy(policy)), policy)
    assert events_in(caplog, "budget_exact")


def test_tensors_that_share_memory_stay_exact():
    policy = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    policy[2].weight = nn.Parameter(policy[0].weight.data.T)
    weights = ActionBudget(0.01)(policy, states(64))
    assert all(torch.equal(weights[f"{n}.weight"], policy[n].weight) for n in (0, 2))


def test_odd_buffers_go_as_they_are():
    policy, budget = mlp(16), ActionBudget(0.01)
    policy.register_buffer("graph", torch.eye(3).to_sparse())
    policy.register_buffer("best", torch.zeros(()))
    budget(policy, states(64))
    policy.best.fill_(torch.nan)
    weights = budget(policy, states(64))
    assert weights["best"].isnan() and weights["graph"].is_sparse and budget.error > 0


@pytest.mark.parametrize(
    ("policy", "observations", "options", "complaint"),
    [
        (nn.LazyLinear(2), states(), {}, "'weight' has no values yet"),
        (nn.Linear(8, 2, device="meta"), states(), {}, "'weight' has no values yet"),
        (mlp(), {"state": states(), "task": ["stack"]}, {}, r"\[1, 512\] rows"),
        (
            mlp(),
            torch.randn(32, 2, 8),
            {"recurrent": True, "act": lambda x, state: {"action": x, "state": x}},
            "returns no state",
        ),
        (
            mlp(),
            states(),
            {"act": lambda x: torch.distributions.LogisticNormal(x, 1.0)},
            "returns LogisticNormal",
        ),
    ],
)
def test_what_cannot_be_measured_is_explained(policy, observations, options, complaint):
    with pytest.raises(EdgePulseError, match=complaint):
        ActionBudget(0.01)(policy, observations, **options)


def test_rsl_rls_recurrent_actor_in_the_middle_of_a_rollout(caplog):
    models = pytest.importorskip("rsl_rl.models")
    tensordict = pytest.importorskip("tensordict")
    stored = tensordict.TensorDict({"policy": torch.randn(4, 16, 8)}, [4, 16])
    actor = models.RNNModel(
        stored[0], {"actor": ["policy"]}, "actor", 3, [16], "elu", True, rnn_hidden_dim=16
    )
    budget = ActionBudget(0.01)
    for _ in range(2):
        drift(actor, 1e-3)
        with torch.inference_mode():
            actor.update_normalization(stored[0])
            actor(stored[0])
        memory = actor.get_hidden_state()
        weights = budget(actor, stored.transpose(0, 1), recurrent=True)
        assert actor.get_hidden_state() is memory
    assert not events_in(caplog, "budget_no_gradient")
    with torch.inference_mode():
        actor.reset()
        trained = torch.stack([actor(step[12:]) for step in stored])
        actor.load_state_dict(weights)
        actor.reset()
        difference = torch.stack([actor(step[12:]) for step in stored]) - trained
    assert 0 < budget.error == pytest.approx(float(difference.square().mean().sqrt()), rel=1e-3)
