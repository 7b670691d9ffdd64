"""The smallest RLlib runs that still train."""

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_env import make_multi_agent

SMALL = {"fcnet_hiddens": [64, 64]}


def base(config, env="Pendulum-v1", model=SMALL, runners=0, **options):
    config = config.environment(env).env_runners(num_env_runners=runners, **options)
    config = config.reporting(min_time_s_per_iteration=0).rl_module(model_config=model)
    return config.debugging(seed=0, log_sys_usage=False)  # whose thread is slow to stop


def ppo(lr=0.003, batch=32, **settings):
    sizes = {"train_batch_size_per_learner": batch, "minibatch_size": batch // 2, "num_epochs": 1}
    return base(PPOConfig(), **settings).training(**sizes, lr=lr)


def sac(learns_after, **settings):
    """An iteration is 4 steps."""
    config = base(SACConfig(), **settings).reporting(min_sample_timesteps_per_iteration=4)
    return config.training(
        num_steps_sampled_before_learning_starts=learns_after,
        train_batch_size_per_learner=8,
        replay_buffer_config={"capacity": 1000},
    )


def asynchronous(config, **settings):
    config = base(config, use_env_runner_state_server=False, rollout_fragment_length=4, **settings)
    config.learners(num_learners=0, num_aggregator_actors_per_learner=0)
    return config.training(train_batch_size_per_learner=4)


def multi_agent(**settings):
    config = ppo(env=make_multi_agent("Pendulum-v1"), **settings)
    return config.environment(env_config={"num_agents": 2}).multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


def filtered(**options):
    return {"env_to_module_connector": lambda *_: MeanStdFilter(**options)}
