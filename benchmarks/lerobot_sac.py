"""LeRobot's SAC on a toy task, built as its learner builds it."""

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.gaussian_actor.configuration_gaussian_actor import GaussianActorConfig
from lerobot.policies.gaussian_actor.modeling_gaussian_actor import GaussianActorPolicy
from lerobot.rl.algorithms.factory import make_algorithm
from lerobot.rl.algorithms.sac import SACAlgorithmConfig
from lerobot.rl.buffer import ReplayBuffer
from lerobot.rl.data_sources import OnlineOfflineMixer
from lerobot.rl.trainer import RLTrainer

STATE, IMAGE = "observation.state", "observation.image"


def policy_config(image_size=None, **options):
    features = {STATE: PolicyFeature(FeatureType.STATE, (4,))}
    if image_size:
        features[IMAGE] = PolicyFeature(FeatureType.VISUAL, (3, image_size, image_size))
    return GaussianActorConfig(
        input_features=features,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        dataset_stats={
            STATE: {"min": [-2.0] * 4, "max": [2.0] * 4},
            "action": {"min": [-1.0] * 2, "max": [1.0] * 2},
        },
        push_to_hub=False,
        **{"num_discrete_actions": 3, **options},
    )


def new_algorithm(config, seed=0):
    torch.manual_seed(seed)
    policy = GaussianActorPolicy(config)
    return make_algorithm(SACAlgorithmConfig.from_policy_config(config), policy)


def observations(config, rows):
    return {key: torch.rand(rows, *x.shape) * 2 - 1 for key, x in config.input_features.items()}


def random_steps(config, count=64):
    """The reward is for an action that leads from the state's first two numbers to the origin."""
    buffer = ReplayBuffer(count, "cpu", config.input_features, use_drq=False)
    state, info = observations(config, 1), {"discrete_penalty": torch.zeros(1)}
    for step in range(count):
        action, following = torch.rand(1, 2) * 2 - 1, observations(config, 1)
        reward = -float((state[STATE][:, :2] + action).norm())
        if config.num_discrete_actions:
            action = torch.cat([action, torch.randint(config.num_discrete_actions, (1, 1))], 1)
        buffer.add(state, action, reward, following, step % 8 == 7, False, info)
        state = following
    return buffer


class _Mixer(OnlineOfflineMixer):
    def get_iterator(self, batch_size, **_):
        """Without the prefetching thread, which draws from torch's generator at any time."""
        return super().get_iterator(batch_size, async_prefetch=False)


def new_trainer(algorithm, batch_size=8, steps=64):
    algorithm.policy.train()
    mixer = _Mixer(random_steps(algorithm.policy.config, steps))
    return RLTrainer(algorithm, mixer, batch_size)


def acted(policy):
    """Its actions on fixed observations, with fixed sampling noise."""
    was_training = policy.training
    with torch.random.fork_rng():
        torch.manual_seed(0)
        actions = policy.eval().select_action(observations(policy.config, 64))
    policy.train(was_training)
    return actions
