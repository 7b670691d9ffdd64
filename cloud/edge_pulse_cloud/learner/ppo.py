"""One update of proximal policy optimisation (clipped objective), from one batch."""

import numpy as np
import torch
from torch import Tensor

from edge_pulse_cloud.learner.batch import Batch
from edge_pulse_cloud.learner.config import PPOConfig
from edge_pulse_cloud.learner.networks import ActorCritic
from edge_pulse_cloud.learner.parallel import Ranks

MAX_IMPORTANCE = 2.0
_MAX_LOG_RATIO = 20.0


def estimate_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates, for tensors whose first axis is time.

    A terminal state is worth nothing. A state cut off by a time limit keeps its value, since the
    robot could have gone on. In both cases nothing flows back from the next episode.
    """
    advantages = rewards + gamma * next_values * ~terminated - values
    carried = gamma * gae_lambda * ~(terminated | truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carried[t] * advantages[t + 1]
    return advantages


def decouple(model: ActorCritic, batch: Batch) -> tuple[Tensor, Tensor]:
    """The actions' log-densities under the model as it is, and their importance weights.

    This is decoupled PPO: the update is clipped around the model, and the weights make up for
    the policy that really acted. They are truncated, so that no one step can dominate.
    """
    means = model.actor.layers(model.actor.normalize(batch.observations))
    proximal = model.log_probs(means, batch.actions)
    return proximal, torch.exp(proximal - batch.log_probs).clamp(max=MAX_IMPORTANCE)


def clipped_objective(
    log_ratios: Tensor, advantages: Tensor, clip_range: float, importance: Tensor | None = None
) -> Tensor:
    if importance is not None:
        # An action that the model would never take has no weight, and zero times infinity is NaN.
        log_ratios = log_ratios.clamp(max=_MAX_LOG_RATIO)
        advantages = importance * advantages
    ratios = torch.exp(log_ratios)
    clipped = ratios.clamp(1 - clip_range, 1 + clip_range)
    return torch.minimum(ratios * advantages, clipped * advantages).mean()


def improve(
    model: ActorCritic,
    optimizer: torch.optim.Optimizer,
    batch: Batch,
    config: PPOConfig,
    rng: np.random.Generator,
    ranks: Ranks,
) -> None:
    """Train `model` in place. `batch` is this rank's share of the experience."""
    with torch.no_grad():
        log_probs, *importance = (
            decouple(model, batch) if batch.is_off_policy else (batch.log_probs,)
        )
        # The normaliser moves first, so the published weights were trained with the published one.
        model.fit_scales(
            ranks.concatenate(batch.observations.flatten(0, 1)),
            ranks.concatenate(batch.discounted_returns.flatten()),
        )
        inputs = model.actor.normalize(batch.observations)
        values = model.critic(inputs).squeeze(-1)
        advantages = estimate_advantages(
            model.scale_rewards(batch.rewards),
            values,
            model.critic(model.actor.normalize(batch.next_observations)).squeeze(-1),
            batch.terminated,
            batch.truncated,
            config.gamma,
            config.gae_lambda,
        )
    columns = (inputs, batch.actions, log_probs, advantages, advantages + values, *importance)
    samples = [column.flatten(0, 1) for column in columns]
    count = advantages.numel()

    for _ in range(config.epochs):
        order = torch.from_numpy(rng.permutation(count)).to(inputs.device)
        # A remainder is spread over the minibatches: one of a single sample has no deviation.
        for chosen in order.tensor_split(count * ranks.count // config.minibatch_size):
            loss = _loss(model, config, *(column[chosen] for column in samples))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            ranks.average_gradients(model.parameters())
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm, foreach=True)
            optimizer.step()


def _loss(
    model: ActorCritic,
    config: PPOConfig,
    inputs: Tensor,
    actions: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    value_targets: Tensor,
    importance: Tensor | None = None,
) -> Tensor:
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratios = model.log_probs(model.actor.layers(inputs), actions) - old_log_probs
    policy_loss = -clipped_objective(log_ratios, advantages, config.clip_range, importance)
    value_loss = torch.nn.functional.mse_loss(model.critic(inputs).squeeze(-1), value_targets)
    entropy = model.log_std.sum()  # Up to a constant.
    return policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
