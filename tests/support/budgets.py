"""Policies that drift, and what a budget makes of them."""

import copy

import numpy as np
import torch
from torch import nn

from edge_pulse import encode_patch


def mlp(width=64):
    return nn.Sequential(
        nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


def states(count=512):
    return torch.randn(count, 8)


def drift(policy, rate):
    with torch.no_grad():
        for parameter in policy.parameters():
            if parameter.requires_grad:
                parameter += rate * torch.randn_like(parameter)


def error_on(observations, policy, weights):
    trained, shipped = copy.deepcopy(policy).eval(), copy.deepcopy(policy).eval()
    shipped.load_state_dict(weights)
    with torch.no_grad():
        difference = shipped(observations).double() - trained(observations).double()
    return float(difference.square().mean().sqrt())


def follow(budget, policy, rates, sample=states, shipped=None):
    """Return each release's bytes, its error on fresh states, and the last release."""
    sizes, errors, shipped = [], [], shipped or {}
    for rate in rates:
        drift(policy, rate)
        weights = budget(policy, sample())
        sizes.append(len(encode_patch(shipped, weights)))
        errors.append(error_on(sample(), policy, weights))
        shipped = weights
    return np.array(sizes), np.array(errors), shipped


def raw_bytes(policy):
    return sum(tensor.nbytes for tensor in policy.state_dict().values())
