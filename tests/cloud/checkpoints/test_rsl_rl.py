import numpy as np
import pytest
import torch
from torch import nn

from edge_pulse import EdgePulseError
from edge_pulse_cloud.checkpoints import ReadOptions, read_checkpoint
from edge_pulse_device.mlp import MlpPolicy

ELU = ReadOptions(activation="ELU")


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        std = torch.rand(1, 6) * torch.tensor([0, 0.01, 0.1, 1, 1, 10])
        buffers = {"_mean": torch.randn(1, 6), "_var": std**2, "_std": std}
        for name, tensor in {**buffers, "count": torch.tensor(9)}.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return (x - self._mean) / (self._std + 1e-2)


def mlp(outputs=2, *last):
    hidden = [layer for size in (6, 8, 8, 8, 8) for layer in (nn.Linear(size, 8), nn.ELU())]
    return nn.Sequential(*hidden, nn.Linear(8, outputs), *last)


def state(**parts):
    return module(**parts).state_dict()


def module(**parts):
    whole = nn.Module()
    for name, part in parts.items():
        setattr(whole, name, part)
    return whole


def noise():
    return nn.Parameter(torch.ones(2))


LAYOUTS = {
    "1": lambda actor, norm: {"model_state_dict": state(std=noise(), actor=actor, critic=mlp(1))},
    "2": lambda actor, norm: {
        "model_state_dict": state(log_std=noise(), actor=actor, critic=mlp(1)),
        "obs_norm_state_dict": norm.state_dict(),
        "critic_obs_norm_state_dict": Normaliser().state_dict(),
    },
    "2 distilled": lambda actor, norm: {
        "model_state_dict": state(std=noise(), student=actor, teacher=mlp()),
        "obs_norm_state_dict": norm.state_dict(),
        "privileged_obs_norm_state_dict": Normaliser().state_dict(),
    },
    "3": lambda actor, norm: {
        "model_state_dict": state(
            std=noise(),
            actor=actor,
            actor_obs_normalizer=norm,
            critic=mlp(1),
            critic_obs_normalizer=Normaliser(),
        ),
        "rnd_state_dict": state(predictor=mlp()),
    },
    "4": lambda actor, norm: {
        "actor_state_dict": state(std=noise(), obs_normalizer=norm, mlp=actor),
        "critic_state_dict": state(obs_normalizer=Normaliser(), mlp=mlp(1)),
    },
    "4 distilled": lambda actor, norm: {
        "student_state_dict": state(obs_normalizer=norm, mlp=actor),
        "teacher_state_dict": state(obs_normalizer=Normaliser(), mlp=mlp()),
    },
    "5": lambda actor, norm: {
        "actor_state_dict": state(
            obs_normalizer=norm, distribution=module(std_param=noise()), mlp=actor
        ),
        "critic_state_dict": state(obs_normalizer=Normaliser(), mlp=mlp(1)),
    },
    "5 compiled": lambda actor, norm: {
        "actor_state_dict": state(_orig_mod=module(obs_normalizer=norm, mlp=actor))
    },
}


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def save(parts):
        optimiser = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}
        common = {"optimizer_state_dict": optimiser, "iter": 950, "infos": {"x": np.float64(1)}}
        torch.save(parts | common, tmp_path / "model_950.pt")
        return tmp_path / "model_950.pt"

    return save


def assert_acts_like(reference, checkpoint):
    observations, policy = torch.randn(50, 6), MlpPolicy(checkpoint)
    actions = [policy(row) for row in observations.numpy()]
    np.testing.assert_allclose(actions, reference(observations).detach(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("version", LAYOUTS)
def test_each_version_ships_its_actor_and_normaliser_alone(version, saved):
    actor, norm = mlp(), nn.Identity() if version == "1" else Normaliser()
    checkpoint = read_checkpoint(saved(LAYOUTS[version](actor, norm)), ELU)
    assert_acts_like(nn.Sequential(norm, actor), checkpoint)
    assert len(checkpoint.weights) == (12 if version == "1" else 14)
    assert checkpoint.metadata == {"step": 950}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("version", ["1", "2", "2 distilled", "3"])
def test_the_memory_of_older_versions_ships_without_the_critics(version, kind, saved):
    actor, rnn = mlp(), kind(6, 6, num_layers=2)
    norm = nn.Identity() if version == "1" else Normaliser()
    parts = LAYOUTS[version](actor, norm)
    own, other = ("memory_s", "memory_t") if "distilled" in version else ("memory_a", "memory_c")
    parts["model_state_dict"].update(state(**{own: module(rnn=rnn), other: module(rnn=kind(9, 6))}))
    checkpoint = read_checkpoint(saved(parts), ELU)
    assert_acts_like(lambda sequence: actor(rnn(norm(sequence))[0]), checkpoint)
    assert not any(name.startswith(other) for name in checkpoint.weights)


def test_the_activation_is_asked_for_and_never_guessed(saved):
    with pytest.raises(EdgePulseError, match="pass --activation"):
        read_checkpoint(saved(LAYOUTS["1"](mlp(), None)))
    with pytest.raises(EdgePulseError, match=r"'eluu' is not one of.*elu"):
        ReadOptions(activation="eluu")


def test_state_dependent_noise_is_dropped_from_the_actions(saved):
    actor = mlp(4, nn.Unflatten(-1, (2, 2)))
    checkpoint = read_checkpoint(saved({"model_state_dict": state(actor=actor)}), ELU)
    assert_acts_like(lambda x: actor(x)[:, 0], checkpoint)


@pytest.mark.parametrize(
    ("key", "parts", "reason"),
    [
        ("model", {"actor": mlp(), "memory_a": module(rnn=nn.RNN(3, 6))}, "plain LSTM"),
        ("actor", {"mlp": mlp(), "rnn": module(rnn=nn.GRU(3, 3, bidirectional=True))}, "_reverse"),
        ("model", {"actor": mlp(), "estimator": nn.Linear(2, 2)}, "'estimator.weight'"),
        ("model", {"actor": mlp(2, nn.Tanh()), "std": noise()}, "follows its last layer"),
        ("actor", {"mlp": mlp(4, nn.Unflatten(-1, (2, 2)))}, "Beta"),
    ],
)
def test_other_actors_ship_as_plain_tensors_with_the_reason(key, parts, reason, saved):
    model = state(**parts)
    checkpoint = read_checkpoint(saved({f"{key}_state_dict": model}))
    assert not checkpoint.files
    assert reason in checkpoint.notes[-1]
    assert checkpoint.weights.keys() == model.keys()


def test_excluding_a_layer_withdraws_the_description(saved):
    options = ReadOptions(activation="elu", exclude=("actor.0",))
    checkpoint = read_checkpoint(saved(LAYOUTS["1"](mlp(), None)), options)
    assert not checkpoint.files
    assert "'actor.0.weight' is excluded" in checkpoint.notes[-1]


def test_isaac_labs_configuration_gives_the_activation_and_refutes_another(saved, tmp_path):
    actor, configuration = mlp(), tmp_path / "params" / "agent.yaml"
    path = saved(LAYOUTS["1"](actor, None))
    configuration.parent.mkdir()
    configuration.write_bytes(b"policy:\r\n  class_name: ActorCritic\r\n  activation: elu\r\n")
    assert_acts_like(actor, read_checkpoint(path))
    assert_acts_like(actor, read_checkpoint(path, ReadOptions(activation="crelu")))
    with pytest.raises(EdgePulseError, match="used elu, not relu"):
        read_checkpoint(path, ReadOptions(activation="relu"))
    configuration.write_text("actor:\n  activation: elu\ncritic:\n  activation: tanh\n")
    assert_acts_like(actor, read_checkpoint(path))


def with_settings(path, text):
    (path.parent / "params").mkdir(exist_ok=True)
    data = text if isinstance(text, bytes) else text.encode()
    (path.parent / "params" / "agent.yaml").write_bytes(data)
    return path


def test_crelu_is_asked_about_unless_the_file_shows_its_version(saved):
    actor, norm, crelu = mlp(), Normaliser(), ReadOptions(activation="crelu")
    for version in ("2", "3", "5"):
        checkpoint = read_checkpoint(saved(LAYOUTS[version](actor, norm)), crelu)
        assert_acts_like(nn.Sequential(norm, actor), checkpoint)
    actor = nn.Sequential(*(nn.ReLU() if isinstance(m, nn.ELU) else m for m in actor))
    path = saved(LAYOUTS["1"](actor, None))
    with pytest.raises(EdgePulseError, match="--activation relu for rsl_rl 1"):
        read_checkpoint(path, crelu)
    with_settings(path, "policy:\n  activation: crelu\n")
    with pytest.raises(EdgePulseError, match="--activation relu for rsl_rl 1"):
        read_checkpoint(path)
    assert_acts_like(actor, read_checkpoint(path, ReadOptions(activation="relu")))
    with pytest.raises(EdgePulseError, match="used crelu, not tanh"):
        read_checkpoint(path, ReadOptions(activation="tanh"))


@pytest.mark.parametrize(
    ("written", "limit"),
    [("0.05", 0.05), ("5e-2  # é", 0.05), ("1", 1)]
    + [(none, None) for none in ("null", ".inf", "false", "{}")],
)
def test_the_policy_clips_as_isaac_labs_settings_say(written, limit, saved, tmp_path):
    actor = mlp()
    actor[-1].weight.data *= 30
    text = (
        f"\ufeffclip_actions: {written}\r\npolicy: {{}}\r\nactor:\r\n  activation: elu\r\n"
        "  hidden_dims: !!python/tuple [8, 8]\r\n  clip_actions: 0.01\r\n"
        f"hook: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\r\n"
    )
    path = with_settings(saved(LAYOUTS["5"](actor, nn.Identity())), text)
    (link := tmp_path / "elsewhere" / "latest.pt").parent.mkdir()
    link.symlink_to(path)
    bound = limit or np.inf
    for checkpoint in (read_checkpoint(path), read_checkpoint(link, ELU)):
        assert_acts_like(lambda x: actor(x).clamp(-bound, bound), checkpoint)
    assert not (tmp_path / "ran").exists()


def test_the_settings_name_the_distribution(saved):
    actor = mlp(4, nn.Unflatten(-1, (2, 2)))
    path = saved({"actor_state_dict": state(mlp=actor)})
    text = "actor: {activation: elu, class_name: Mine, distribution_cfg: {class_name: %s}}"
    checkpoint = read_checkpoint(with_settings(path, text % "HeteroscedasticGaussianDistribution"))
    assert_acts_like(lambda x: actor(x)[:, 0], checkpoint)
    assert any("warning: the run used the class Mine" in note for note in checkpoint.notes)
    saved(LAYOUTS["5"](mlp(), nn.Identity()))
    checkpoint = read_checkpoint(with_settings(path, text % "TanhGaussian"))
    assert not checkpoint.files and "TanhGaussian" in checkpoint.notes[-1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("clip_actions: 1".encode("utf-16"), "is not UTF-8"),
        ("clip_actions: 1".encode("utf-16-le"), "is not UTF-8"),
        ("run_name: é".encode("latin-1"), "is not UTF-8"),
        ("policy:\n\tactivation: elu", "is not valid YAML.*line 2"),
        ("[" * 5000, "is not valid YAML"),
        ("", "holds no settings"),
        ("#" * 2**20 + "\n", "at most"),
        ("clip_actions: true", "clip_actions"),
        ("clip_actions: -1", "clip_actions"),
        ("clip_actions: [1, 2]", "clip_actions"),
        ("empirical_normalization: true", "holds no normaliser"),
    ],
    ids=range(11),
)
def test_unusable_settings_are_never_ignored(text, cause, saved):
    with pytest.raises(EdgePulseError, match=rf"agent\.yaml .*{cause}"):
        read_checkpoint(with_settings(saved(LAYOUTS["1"](mlp(), None)), text), ELU)
