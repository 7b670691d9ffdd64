from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs
from brax.training.acme import running_statistics, specs
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo

from edge_pulse import Publisher, load_into
from edge_pulse_cloud.brax import PublishCallback
from support.events import events_in
from support.following import actions_of, following, rms

ROWS, UNSEEN = np.random.default_rng(0).normal(2, 0.5, (2, 512, 4)).astype(np.float32)


class Echo(envs.Env):
    """As in MuJoCo Playground, the critic sees more than the policy."""

    action_size, backend = 2, "none"

    @property
    def observation_size(self):
        return {"privileged_state": (4,), "state": (4,)}

    def reset(self, rng):
        return envs.State(rng, self._seen(rng), jnp.zeros(()), jnp.zeros(()))

    def step(self, state, action):
        reward = -jnp.square(action - state.obs["state"][:2] + 2).sum()
        rng = jax.random.split(state.pipeline_state)[0]
        return state.replace(pipeline_state=rng, obs=self._seen(rng), reward=reward)

    def _seen(self, rng):
        noise = jax.random.normal(rng, (4,))
        return {"privileged_state": 3 * noise, "state": 2 + noise / 2}


def test_a_training_run_reaches_a_device_exactly_and_under_a_budget(fleet, broker, enroll):
    budget = {"every_s": 0, "action_error": 0.01, "observations": ROWS}
    settings = {"episode_length": 10, "num_envs": 16, "batch_size": 16, "num_minibatches": 1}
    settings |= {"num_evals": 4, "run_evals": False, "normalize_observations": True}
    with following(fleet, broker, enroll("robot")) as held:
        with (
            PublishCallback(fleet, broker.url, every_s=3600) as exact,
            PublishCallback(fleet, broker.url, "rounded", **budget) as rounded,
        ):
            make_policy, params, _ = ppo.train(
                Echo(),
                num_timesteps=4800,
                policy_params_fn=lambda *given: (exact(*given), rounded(*given)),
                **settings,
            )
        release = held(exact)
    seen = {"state": UNSEEN, "privileged_state": UNSEEN}
    expected = make_policy(params, deterministic=True)(seen, None)[0]
    assert (release.version, release.metadata["step"]) == (2, 4800)
    assert np.abs(actions_of(release, UNSEEN) - expected).max() < 1e-5

    blank = jax.tree.map(jnp.zeros_like, tuple(params[:2]))
    loaded = load_into(blank, release, strict=False)
    assert np.array_equal(make_policy(loaded, deterministic=True)(seen, None)[0], expected)
    with Publisher(fleet, broker.url, "rounded") as publisher:
        assert 1e-4 < rms(actions_of(publisher.latest, UNSEEN) - expected) < 0.013
    assert (
        rounded.receipt.version == 3 and rounded.receipt.patch_bytes < exact.receipt.patch_bytes / 5
    )


def published(fleet, broker, is_normalised=False, **options):
    if is_normalised:
        options["preprocess_observations_fn"] = running_statistics.normalize
    network = networks.make_ppo_networks(4, 2, policy_hidden_layer_sizes=(8,) * 11, **options)
    statistics = running_statistics.init_state(specs.Array((4,), jnp.float32))
    weights = network.policy_network.init(jax.random.key(0))
    params = running_statistics.update(statistics, ROWS), jax.tree.map(lambda w: 2 * w, weights)
    make_policy = networks.make_inference_fn(network)
    with PublishCallback(fleet, broker) as callback:
        callback(1, make_policy, params)
    with Publisher(fleet, broker) as publisher:
        return publisher.latest, make_policy(params, deterministic=True)(UNSEEN, None)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"activation": jax.nn.tanh},
        {"activation": jax.nn.elu, "is_normalised": True, "distribution_type": "normal"},
    ],
)
def test_how_the_parameters_are_used_is_found(options, fleet, no_broker):
    release, expected = published(fleet, no_broker, **options)
    np.testing.assert_allclose(actions_of(release, UNSEEN), expected, rtol=1e-3, atol=1e-3)


def test_an_unknown_activation_ships_as_plain_tensors(fleet, no_broker, caplog):
    release, _ = published(
        fleet, no_broker, activation=partial(jax.nn.leaky_relu, negative_slope=0.3)
    )
    assert "policy.json" not in release.files and events_in(caplog, "plain_tensors")


def test_clipped_observations_are_noticed(fleet, no_broker):
    clipping = partial(running_statistics.normalize, max_abs_value=5.0)
    release, _ = published(fleet, no_broker, preprocess_observations_fn=clipping)
    assert "policy.json" not in release.files
