"""Checks that run on each of two ranks. The argument is a file to meet at."""

import os
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from edge_pulse.codec import TensorSet
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.broadcast import WeightBroadcast
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.learner import Learner
from edge_pulse_cloud.learner.parallel import Ranks

torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1)])  # Its slow imports happen once, before the fork.
CHILD = os.fork()
RANK = 0 if CHILD else 1


def of_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def digest(module):
    return TensorSet(module.state_dict()).digest


def agree(module):
    return len(set(of_both(digest(module)))) == 1


def network(outputs=4):
    return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Linear(64, outputs))


def check_a_snapshot_and_then_patches():
    model, sync = network(), WeightBroadcast()
    assert not agree(model)
    first = sync(model)
    assert agree(model)
    assert first.is_snapshot
    assert first.dense_bytes == sum(t.nbytes for t in model.state_dict().values())

    model[0].weight.data[RANK] += 1  # The receiver's own change is overwritten.
    second = sync(model.state_dict())
    assert agree(model)
    assert not second.is_snapshot
    assert second.sent_bytes < first.sent_bytes / 10
    assert of_both(second) == [second, second]


def check_a_lost_base_is_mended():
    model, sync = network(), WeightBroadcast()
    sync(model)
    for forgetful in (1, 0):
        sync = WeightBroadcast() if forgetful == RANK else sync
        model[0].bias.data += RANK + 1
        assert sync(model).is_snapshot
        assert agree(model)
        assert not sync(model).is_snapshot


def check_an_error_raises_on_all_and_changes_nothing():
    model, sync = network(), WeightBroadcast()
    sync(model)
    diverged, huge = network(), network()
    diverged[2].bias.data[0] = torch.nan
    huge[2].bias.data[0] = 1e6
    for pair, message in [
        ((diverged, model), "rank 0: tensor '2.bias' holds a NaN"),
        ((model, network(5)), r"rank 1: 2.bias is \(4,\) at the source and \(5,\)"),
        ((model, model[:2]), "rank 1: this rank lacks 2.bias"),
        ((huge, network().half()), "rank 1: 2.bias has values too large"),
        ((model, network().to("meta")), "rank 1: 0.weight has no memory"),
        ((model, None), "rank 1: got a NoneType"),
    ]:
        before = RANK and pair[1] and not pair[1][0].bias.is_meta and digest(pair[1])
        with pytest.raises(EdgePulseError, match=message):
            sync(pair[RANK])
        assert not before or digest(pair[1]) == before
    model[0].bias.data += RANK + 1
    assert not sync(model).is_snapshot
    assert agree(model)
    with pytest.raises(EdgePulseError, match="src is 2"):
        WeightBroadcast(src=2)(model)


def check_rounding_from_another_source_with_a_wrapper():
    model = network()
    original = of_both(model[0].weight.detach().clone())[1]
    sync = WeightBroadcast(src=1, group=dist.new_group([0, 1]), precision="bf16")
    sync(nn.DataParallel(model) if RANK else model)
    assert torch.equal(model[0].weight, original if RANK else original.bfloat16().float())


def check_float8_arrives_and_does_not_overflow():
    values = torch.tensor([0.5, -3, 224])
    for kind in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz):
        sync, wide = WeightBroadcast(), torch.float32 if RANK else kind
        for scale in (1, 0.5):
            own = values * (0 if RANK else scale)
            weights = {"same": own.to(kind), "wider": own.to(wide)}
            sync(weights)
            assert all(torch.equal(each.float(), values * scale) for each in weights.values())
        with pytest.raises(EdgePulseError, match="rank 1: w has values too large"):
            sync({"w": values.to(kind) if RANK else values * 1000})


def check_gradients_are_averaged_and_drift_is_mended():
    ranks, model = Ranks(RANK, 2), network()
    for index, parameter in enumerate(model.parameters()):
        parameter.grad = torch.full_like(parameter, index + RANK)
    ranks.average_gradients(model.parameters())
    assert all((p.grad == index + 0.5).all() for index, p in enumerate(model.parameters()))
    ranks.keep_identical(model)
    assert agree(model)
    assert ranks.interleave([[1, 2, 3], [4]][RANK]) == [1, 2, 4, 3]


def check_learners_stay_identical_on_different_experience():
    config = PPOConfig("Pendulum-v1", hidden_sizes=(8,), envs=2, rollout_steps=32, minibatch_size=8)
    ranks = Ranks(RANK, 2)
    ranks.keep_identical = lambda _: None  # Averaging alone must do it.
    with Learner(config, "cpu", ranks=ranks) as learner:
        learner.update()
        first, second = of_both(learner.observations)
        assert first.shape == (16, 3)
        assert not torch.equal(first, second)
        torch.testing.assert_close(learner.actor.obs_mean, torch.cat([first, second]).mean(0))
        learner.update()
        state = learner.state()
    assert len(set(of_both(TensorSet(state["model"]).digest))) == 1
    assert state["step"] == state["model"]["return_moments.count"] == 64
    assert state["adam"][0]["step"] == 2 * config.epochs * 4  # As many as one process takes.
    with pytest.raises(EdgePulseError, match="multiple of the number of ranks"):
        Learner(replace(config, envs=1), "cpu", ranks=ranks)


torch.manual_seed(RANK)
store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timedelta(minutes=2))
for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print(name, flush=True)
dist.destroy_process_group()
if CHILD:
    assert os.waitpid(CHILD, 0)[1] == 0
