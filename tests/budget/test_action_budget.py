import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from edge_pulse import EdgePulseError, encode_patch
from edge_pulse.budget import ActionBudget
from support.budgets import drift, error_on, follow, mlp, raw_bytes, states
from support.paths import GOLDEN_FILES


class Camera(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.Conv2d(8, 8, 3, padding="same", groups=2),
            nn.ConvTranspose2d(8, 4, 2),
            nn.Flatten(),
        )
        self.history = nn.Conv1d(2, 4, 3, bias=False)
        self.head = nn.Sequential(
            nn.Linear(112, 64), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 2)
        )
        self.critic = nn.Linear(112, 1)

    def forward(self, observations):
        seen = self.encoder(observations["image"] / 255)
        return self.head(torch.cat([seen, self.history(observations["joints"]).flatten(1)], 1))


def views(count=256):
    image = torch.randint(256, (count, 3, 9, 9), dtype=torch.uint8)
    return {"image": image, "joints": torch.randn(count, 2, 5)}


def test_it_keeps_the_error_at_a_small_share_of_the_bytes():
    policy, budget = mlp(128), ActionBudget(0.01)
    sizes, errors, _ = follow(budget, policy, [1e-3] * 30)
    assert 0.006 < errors[10:].mean() <= 0.01
    assert errors.max() <= 0.02
    assert budget.error == pytest.approx(errors[-1], rel=0.25)
    assert raw_bytes(policy) / sizes[10:].mean() > 50


@pytest.mark.parametrize("step", [6e-3, 3e-2])
def test_the_costs_add_up_to_about_the_patch(step):
    budget = ActionBudget(0.01)
    sizes, _, _ = follow(budget, mlp(128), [step] * 4)
    assert 0.6 < sum(cost.bytes for cost in budget.costs) / sizes[-1] < 1.5


def test_layers_make_up_for_each_others_errors():
    policy, observations = mlp(128), states()
    _, _, weights = follow(ActionBudget(0.01), policy, [2e-3] * 12)
    alone = [
        error_on(observations, policy, policy.state_dict() | {k: weights[k] for k in layer})
        for layer in ((f"{n}.weight", f"{n}.bias") for n in (0, 2, 4))
    ]
    # Unrelated errors would add up as squares.
    assert error_on(observations, policy, weights) ** 2 < 0.75 * np.square(alone).sum()


def test_moves_that_overshoot_in_making_up_for_others_are_not_sent(monkeypatch):
    def patch_bytes():
        torch.manual_seed(0)
        return follow(ActionBudget(0.01), mlp(), [2e-3] * 8)[0][2:].mean()

    usual = patch_bytes()
    monkeypatch.setattr("edge_pulse.budget.trial._MENDED_SHARE", 10)
    assert patch_bytes() < 2 * usual


def test_it_adapts_as_training_speeds_up_and_slows_down():
    rates = [3e-4] * 15 + [2e-2] * 10 + [1e-4] * 25
    sizes, errors, _ = follow(ActionBudget(0.01), mlp(), rates)
    assert errors.max() <= 0.02
    assert errors.mean() <= 0.01
    assert sizes[-10:].mean() < sizes[15:25].mean() / 5


def test_the_measured_error_keeps_both_bounds_through_sudden_jumps():
    policy, budget, measured = mlp(), ActionBudget(0.01), []
    for rate in [0, 1e-3, 1e-3, 0.3, 1e-3, 1e-3, 1.0, 0, 1e-2, 1e-2, 1e-2, 3.0]:
        follow(budget, policy, [rate])
        measured.append(budget.error)
        assert np.mean(measured) <= 0.01
    assert max(measured) <= 0.02


def test_the_error_is_measured_on_the_last_quarter_which_the_fit_never_sees():
    policy, budget, observations = mlp(), ActionBudget(0.01), states(400)
    weights = budget(policy, observations)
    assert budget.error == pytest.approx(error_on(observations[300:], policy, weights), rel=1e-3)
    observations[300:] = states(100)
    again = ActionBudget(0.01)(policy, observations)
    assert all(torch.equal(weights[name], again[name]) for name in weights)


def test_an_impossible_budget_tightens_down_to_exact():
    policy, budget = mlp(), ActionBudget(1e-12)
    for _ in range(3):
        _, _, weights = follow(budget, policy, [1e-3])
        assert all(torch.equal(weights[name], value) for name, value in policy.state_dict().items())
        assert budget.error == 0


def test_all_that_trains_and_acts_is_rounded():
    policy = Camera()
    _, errors, weights = follow(ActionBudget(0.01), policy, [1e-3] * 8, views)
    assert 0 < errors.mean() <= 0.01
    state = policy.state_dict()
    assert [(k, v.dtype, v.shape) for k, v in weights.items()] == [
        (k, v.dtype, v.shape) for k, v in state.items()
    ]
    rounded = {k.rpartition(".")[0] for k in state if not torch.equal(weights[k], state[k])}
    assert rounded == {name.rpartition(".")[0] for name in state} - {"critic"}
    assert torch.equal(weights["encoder.1.running_var"], state["encoder.1.running_var"])


def test_the_trainer_is_left_as_it_was():
    policy, observations = Camera(), views()
    policy.history.eval()
    before, generator = copy.deepcopy(policy), torch.get_rng_state()
    with torch.inference_mode():
        weights = ActionBudget(0.01)(policy, observations)
    for tensor in weights.values():
        tensor.zero_()
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(map(torch.equal, policy.state_dict().values(), before.state_dict().values()))
    assert [m.training for m in policy.modules()] == [m.training for m in before.modules()]
    assert all(parameter.grad is None for parameter in policy.parameters())
    assert not any(module._forward_hooks for module in policy.modules())


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_frozen_layer_costs_nothing_after_the_first_release(from_the_start):
    policy, budget = mlp(), ActionBudget(0.01)
    policy[2].requires_grad_(not from_the_start)
    first = budget(policy, states())
    policy[2].requires_grad_(False)
    for _ in range(20):
        _, _, weights = follow(budget, policy, [2e-3])
        assert torch.equal(weights["2.weight"], first["2.weight"])


def test_a_copy_without_gradients_is_still_followed():
    policy, target, budget = mlp(), mlp().requires_grad_(False), ActionBudget(0.01)
    for _ in range(4):
        drift(policy, 1e-3)
        target.load_state_dict(policy.state_dict())
        budget(target, states())
    assert 0 < budget.error <= 0.02


class Sampling(nn.Sequential):
    def forward(self, observations):
        with torch.no_grad():
            mean = super().forward(observations)
        return mean + torch.randn_like(mean)


class Checkpointed(nn.Sequential):
    def forward(self, observations):
        return checkpoint(super().forward, observations, use_reentrant=False)


class InPlace(nn.Sequential):
    def forward(self, observations):
        return super().forward(observations).tanh().mul_(2)


def compiled():
    policy = torch.compile(mlp(), backend="eager").eval()
    policy(states(256))
    return policy


def tied():
    policy = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    policy[2].weight = policy[0].weight
    return policy


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp().double(),
        lambda: mlp().bfloat16(),
        lambda: Sampling(*mlp()),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), mlp()),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 4)), nn.TransformerEncoderLayer(4, 2, 32, batch_first=True)
        ),
        tied,
        lambda: Checkpointed(*mlp()),
        lambda: InPlace(*mlp()),
        compiled,
    ],
    ids=[
        "float64",
        "bfloat16",
        "sampling",
        "weight norm",
        "transformer",
        "tied",
        "checkpointed",
        "in place",
        "compiled",
    ],
)
def test_unusual_policies(make):
    policy, budget = make(), ActionBudget(0.02)
    for _ in range(4):
        drift(policy, 2e-3)
        weights = budget(policy, states().numpy())
        assert 0 < budget.error <= 0.04
    assert {k: v.dtype for k, v in weights.items()} == {
        k: v.dtype for k, v in policy.state_dict().items()
    }
    if make is tied:
        assert torch.equal(weights["0.weight"], weights["2.weight"])


class Meddlesome(nn.Module):
    """Shares a module, learns in any mode, and changes its weights on eval()."""

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.alias = self.net[4]
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(8))

    def train(self, mode=True):
        self.net[0].weight.data += 1
        return super().train(mode)

    def forward(self, observations):
        self.seen += len(observations)
        self.mean = observations.mean(0)
        return self.net(observations)


def test_even_a_meddlesome_policy_is_left_as_it_was():
    policy, budget = Meddlesome(), ActionBudget(0.01)
    parameters, before = list(policy.parameters()), copy.deepcopy(policy.state_dict())
    weights = budget(policy, states())
    assert budget.error > 0
    assert torch.equal(weights["alias.weight"], weights["net.4.weight"])
    assert all(torch.equal(value, before[name]) for name, value in policy.state_dict().items())
    assert all(
        a is b and a.requires_grad for a, b in zip(parameters, policy.parameters(), strict=True)
    )


def test_a_data_parallel_policy_is_run_without_its_other_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", world_size=1, rank=0)
    try:
        policy, budget, calls = nn.parallel.DistributedDataParallel(mlp()), ActionBudget(0.01), []
        monkeypatch.setattr(type(policy), "forward", lambda *_: calls.append("collective"))
        assert budget(policy, states()).keys() == policy.state_dict().keys()
        assert budget.error > 0
        assert not calls
        policy(states())
        assert calls
    finally:
        torch.distributed.destroy_process_group()


def test_the_price_recovers_after_wild_observations():
    def wild():
        return states().index_fill(0, torch.tensor(511), 1e6)

    policy = nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    budget = ActionBudget(0.001)
    before, _, _ = follow(budget, policy, [1e-4] * 10)
    follow(budget, policy, [1e-4] * 3, wild)
    after, _, _ = follow(budget, policy, [1e-4] * 25)
    assert after[-5:].mean() < 2 * before[-5:].mean()


def test_a_policy_that_cannot_be_rounded_is_reported_once(caplog):
    budget = ActionBudget(1e-12)
    for _ in range(2):
        budget(mlp(), states())
    assert caplog.text.count("rounded nothing") == 1


def test_a_restart_from_saved_state_goes_on_exactly_as_before():
    policy, budget, saved = mlp(), ActionBudget(0.01), io.BytesIO()
    follow(budget, policy, [1e-3] * 6)
    torch.save(budget.state_dict(), saved)
    saved.seek(0)
    restarted = ActionBudget(0.01)
    restarted.load_state_dict(torch.load(saved, weights_only=True))
    drift(policy, 1e-3)
    observations = states()
    expected, found = budget(policy, observations), restarted(policy, observations)
    assert all(torch.equal(expected[name], found[name]) for name in expected)


@pytest.mark.parametrize("file", ["budget-v1.pt", "budget-v2.pt"])
def test_a_saved_state_of_each_format_loads(file):
    golden = torch.load(GOLDEN_FILES / file, weights_only=True)
    policy, budget = mlp(16), ActionBudget(0.01)
    policy.load_state_dict(golden["policy"])
    budget.load_state_dict(golden["budget"])
    weights = budget(policy, golden["observations"])
    assert all(torch.equal(weights[name], golden["published"][name]) for name in weights)
    sizes, _, _ = follow(budget, policy, [1e-4], shipped=weights)
    assert sizes[0] < len(encode_patch({}, weights)) / 2


def test_a_state_for_another_network_starts_afresh():
    budget = ActionBudget(0.01)
    follow(budget, mlp(16), [1e-3] * 2)
    _, errors, _ = follow(budget, mlp(32), [1e-3] * 2)
    assert errors.max() <= 0.02


class Parts(nn.Linear):
    def forward(self, observations):
        return {"mean": super().forward(observations), "value": None}


def diverged():
    policy = mlp()
    policy[2].weight.data[0, 0] = torch.nan
    return policy


@pytest.mark.parametrize(
    ("policy", "observations", "complaint"),
    [
        (mlp(), states(63), "63 observations.*at least 64"),
        (mlp(), torch.tensor(1.0), "at least 64"),
        (mlp(), {}, "at least 64"),
        (mlp(), states().index_fill(0, torch.tensor(7), torch.inf), "row 7 .* NaN or an infinity"),
        (mlp(), {"a": states(100), "b": states(200)}, r"\[100, 200\] rows"),
        (mlp(), "text", "tensor or an array"),
        (mlp(), torch.randn(100, 5), "failed on the observations"),
        (mlp().state_dict(), states(), "torch module"),
        (Parts(8, 2), states(), r"returns \['mean', 'value'\].*`act`"),
        (diverged(), states(), "'2.weight' holds a NaN"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(policy, observations, complaint):
    budget = ActionBudget(0.01)
    with pytest.raises(EdgePulseError, match=complaint):
        budget(policy, observations)
    assert budget.state_dict() == ActionBudget(0.01).state_dict()


@pytest.mark.parametrize("max_error", [0, -1, float("nan"), "0.01"])
def test_a_bad_budget_is_explained(max_error):
    with pytest.raises(EdgePulseError, match="max_error"):
        ActionBudget(max_error)


@pytest.mark.parametrize(("state", "complaint"), [({}, "no state"), ({"format": 3}, "upgrade")])
def test_a_bad_state_is_explained(state, complaint):
    with pytest.raises(EdgePulseError, match=complaint):
        ActionBudget(0.01).load_state_dict(state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_policy_on_a_gpu():
    _, errors, _ = follow(ActionBudget(0.01), mlp().cuda(), [1e-3] * 5, lambda: states().cuda())
    assert 0 < errors.max() <= 0.02
