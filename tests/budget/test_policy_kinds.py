"""The budget on the layers, signatures and sizes that real policies have."""

import copy
import io
from collections import deque

import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError, encode_patch
from edge_pulse.budget import ActionBudget
from support.budgets import drift, error_on, follow, mlp, raw_bytes, states
from support.events import events_in


def windows(count=256):
    return torch.randn(count, 4, 8)


def rms(difference):
    return float(difference.square().mean().sqrt())


def loaded(policy, weights):
    shipped = copy.deepcopy(policy)
    shipped.load_state_dict(weights)
    return shipped.requires_grad_(False)


class Memory(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(8, 48, batch_first=True), nn.Linear(48, 3)

    def forward(self, windows):
        return self.head(self.cell(windows)[0][:, -1])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.queries = nn.Linear(8, 32), nn.Embedding(2, 32)
        self.decoder = nn.TransformerDecoderLayer(32, 2, 32, batch_first=True)
        self.out = nn.Parameter(torch.randn(32, 3) / 16)

    def forward(self, windows):
        queries = self.queries.weight.expand(len(windows), -1, -1)
        return torch.einsum("bqi,io->bqo", self.decoder(queries, self.embed(windows)), self.out)


def scripted():
    return torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(32, 8), mlp(96)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make", [lambda: Memory(nn.LSTM), lambda: Memory(nn.GRU), Attention, scripted]
)
def test_any_module_saves_bytes(make, caplog):
    policy = make()
    sizes, errors, _ = follow(ActionBudget(0.01), policy, [3e-4] * 4, windows)
    assert 0 < errors.mean() <= 0.01
    assert raw_bytes(policy) / sizes[1:].mean() > 40
    assert not events_in(caplog, "budget_no_gradient")


def test_running_statistics_follow_for_few_bytes_and_stay_positive():
    scales = torch.logspace(-3, 2, 64)
    policy = nn.Sequential(nn.BatchNorm1d(64, 1e-9, 0.01, False), nn.Linear(64, 3))
    policy[0].running_var.copy_(scales**2)
    budget, releases = ActionBudget(0.01), []
    for _ in range(4):
        observations = scales * torch.randn(256, 64)
        policy.train()(observations)
        releases.append(budget(policy, observations))
        assert error_on(scales * torch.randn(256, 64), policy, releases[-1]) <= 0.02
    variances = releases[-1]["0.running_var"]
    assert ((variances / policy[0].running_var - 1).abs() < 0.3).all()
    assert (
        len(encode_patch(*releases[-2:])) < len(encode_patch(releases[-2], policy.state_dict())) / 3
    )


class Chunking(nn.Module):
    """Like LeRobot's policies, whose `forward` gives a loss."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = mlp(96), nn.Linear(3, 12)
        self.trainer_only, self.log_std = nn.Linear(64, 64), nn.Parameter(torch.randn(3))
        self.queue = deque()

    @torch.inference_mode()
    def predict_action_chunk(self, batch):
        self.eval()
        assert len(batch["task"]) == len(batch["state"])
        self.queue.append(batch)
        chunk = self.head(self.encoder(batch["state"] + batch["cameras"][1]).detach())
        return {"action": chunk.view(-1, 4, 3) + torch.randn(len(chunk), 4, 3), "steps": 4}


def batch():
    return {"state": states(), "cameras": [states(), states() / 9], "task": ["stack"] * 512}


def test_a_function_of_the_users_gives_the_actions(caplog):
    policy, budget, releases = Chunking(), ActionBudget(0.01), []
    for _ in range(4):
        drift(policy, 3e-4)
        releases.append(budget(policy, batch(), act=policy.predict_action_chunk))
    assert policy.training and not policy.queue and not events_in(caplog, "budget_no_gradient")
    assert raw_bytes(policy) / len(encode_patch(*releases[-2:])) > 50
    unseen, chunks = batch(), []
    for each in loaded(policy, releases[-1]), policy:
        torch.manual_seed(1)
        chunks.append(each.predict_action_chunk(unseen)["action"])
    assert 0 < rms(chunks[0] - chunks[1]) <= 0.015


def test_what_the_actions_ignore_stays_exact_if_small_and_close_if_large():
    policy, budget = Chunking(), ActionBudget(0.01)
    for _ in range(3):
        drift(policy, 1e-2)
        weights = budget(policy, batch(), act=policy.predict_action_chunk)
    trained = policy.trainer_only.weight.detach()
    assert torch.equal(weights["log_std"], policy.log_std)
    assert 0 < (weights["trainer_only.weight"] - trained).abs().max() <= 1.01 * rms(trained) / 16


class Stepping(nn.Module):
    """It adds up its errors, so one step says little about an episode."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, observations, state):
        total = self.net(observations) + (0 if state is None else state)
        return total, total


class Remembering(Stepping):
    def reset(self):
        self.total = None

    def forward(self, observations):
        self.total = super().forward(observations, self.total)[0]
        return self.total


@pytest.mark.parametrize("kind", [Stepping, Remembering])
def test_a_recurrent_policy_is_measured_over_sequences(kind):
    policy, budget, sequences = kind(), ActionBudget(0.01), torch.randn(32, 12, 8)
    policy.total = live = torch.ones(1, 3)
    for _ in range(2):
        drift(policy, 1e-3)
        weights = budget(policy, sequences, recurrent=True)
    with torch.no_grad():
        steps = loaded(policy, weights).net(sequences[24:]) - policy.net(sequences[24:])
    assert 0 < budget.error == pytest.approx(rms(steps.cumsum(1)), rel=0.01)
    assert policy.total is live
    with pytest.raises(EdgePulseError, match=r"\[sequences, steps, ...\]"):
        budget(policy, sequences[:3], recurrent=True)


def test_several_inputs_and_a_tuple_of_outputs():
    policy, budget, inputs = Stepping(), ActionBudget(0.01), (states(), torch.randn(512, 3))
    weights = budget(policy, inputs)
    assert (
        0
        < budget.error
        == pytest.approx(
            error_on(inputs[0][384:], policy.net, loaded(policy, weights).net.state_dict()),
            rel=0.01,
        )
    )


def test_a_long_tuple_is_still_the_rows_of_one_input():
    policy, rows = mlp(), states(64)
    found, expected = (ActionBudget(0.01)(policy, x) for x in (tuple(rows.tolist()), rows))
    assert all(map(torch.equal, found.values(), expected.values()))


def test_recurrent_layers_run_without_cudnn_which_has_no_gradient_for_them():
    policy, seen = Memory(nn.LSTM), set()
    policy.cell.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.enabled))
    ActionBudget(0.01)(policy, windows())
    assert seen == {False} and torch.backends.cudnn.enabled


class ThroughNumpy(nn.Sequential):
    def forward(self, observations):
        return torch.from_numpy(super().forward(observations).detach().numpy())


def test_a_policy_without_a_gradient_keeps_its_budget_and_says_so(caplog):
    policy = ThroughNumpy(*mlp())
    sizes, errors, _ = follow(ActionBudget(0.01), policy, [3e-4] * 5)
    assert 0 < errors.mean() <= 0.01 and sizes[-1] < raw_bytes(policy) / 5
    assert len(events_in(caplog, "budget_no_gradient")) == 1


def test_a_large_policy_keeps_up_with_a_steady_drift_and_resumes(monkeypatch):
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SEARCHED_WEIGHTS", 1000)
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SMALL_LAYER_WEIGHTS", 1000)
    policy, budget, releases, saved = mlp(256), ActionBudget(0.01), [], io.BytesIO()
    first, observations = copy.deepcopy(policy), states()
    for _ in range(12):
        policy[2].weight.data += 4e-5 * torch.outer(first[4].weight[0].sign(), first[0].bias.sign())
        releases.append(budget(policy, observations))
        assert error_on(states(), policy, releases[-1]) <= 0.015
    assert error_on(states(), policy, first.state_dict()) > 0.03
    assert raw_bytes(policy) / len(encode_patch(*releases[-2:])) > 50
    torch.save(budget.state_dict(), saved)
    restarted = ActionBudget(0.01)
    restarted.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    drift(policy, 1e-4)
    expected, found = (each(policy, observations) for each in (budget, restarted))
    assert all(map(torch.equal, found.values(), expected.values()))


def test_a_large_policys_head_makes_up_for_a_layer_that_is_off(monkeypatch):
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SEARCHED_WEIGHTS", 1000)
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SMALL_LAYER_WEIGHTS", 1000)
    policy, budget = mlp(256), ActionBudget(0.01)
    budget(policy, states())
    state = budget.state_dict()
    # A layer that no longer trains is left alone, so only another can undo this.
    state["values"]["2.weight"][:, -1] += 0.0025 * policy[4].weight[0].detach().sign()
    budget.load_state_dict(state)
    drift(policy[4], 1e-5)
    weights = budget(policy, states())
    unmended = weights | {name: policy.state_dict()[name] for name in ("4.weight", "4.bias")}
    assert error_on(states(), policy, weights) < 0.85 * error_on(states(), policy, unmended)


def test_a_poor_saving_names_the_tensor_that_costs_most(caplog):
    policy, budget = mlp(), ActionBudget(0.01, keep_exact=["2.w*"])
    sizes, _, weights = follow(budget, policy, [1e-3] * 6)
    assert torch.equal(weights["2.weight"], policy[2].weight)
    assert budget.costs[0].name == "2.weight"
    assert sum(cost.bytes for cost in budget.costs) == pytest.approx(sizes[-1], rel=0.25)
    assert len(events_in(caplog, "budget_costs")) == 1
    assert "are 2.weight (about" in caplog.text and "keep_exact names it" in caplog.text


def test_the_result_saves_like_any_state_dict():
    weights, saved = ActionBudget(0.01)(mlp(), states()), io.BytesIO()
    torch.save(weights, saved)
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=True).keys() == weights.keys()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("most_searched", [1000, 2**22])
def test_a_recurrent_policy_on_a_gpu(most_searched, monkeypatch, caplog):
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SEARCHED_WEIGHTS", most_searched)
    monkeypatch.setattr("edge_pulse.budget.trial._MOST_SMALL_LAYER_WEIGHTS", 1000)
    policy = Memory(nn.LSTM).cuda()
    _, errors, _ = follow(ActionBudget(0.01), policy, [3e-4] * 4, lambda: windows().cuda())
    assert 0 < errors.max() <= 0.02 and not events_in(caplog, "budget_no_gradient")
