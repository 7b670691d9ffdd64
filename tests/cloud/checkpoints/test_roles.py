"""The names are those of each trainer's own modules."""

import pytest
import torch

from edge_pulse_cloud.checkpoints import ReadOptions, read_checkpoint

# What acts, and what stays behind.
LAYOUTS = {
    "skrl": (
        "policy.net.0 state_preprocessor observation_preprocessor",
        "value.net.0 value_preprocessor discriminator.net.0",
    ),
    "skrl, shared": (
        "policy.net_container.0 policy.policy_layer",
        "policy.value_layer value.net_container.0 value.policy_layer value.value_layer",
    ),
    "skrl, off-policy": ("policy.net", "critic_1.net target_critic_2.net target_policy.net"),
    "skrl, several agents": ("left.policy.net right.policy.net", "left.value.net right.value.net"),
    "skrl, DQN": ("q_network.net", "target_q_network.net"),
    "rl_games": (
        "running_mean_std a2c_network.actor_mlp.0 a2c_network.a_rnn.rnn a2c_network.mu",
        "value_mean_std a2c_network.value a2c_network.critic_mlp.0 a2c_network.c_rnn.rnn "
        "a2c_network.c_layer_norm assymetric_vf_nets.model.a2c_network.actor_mlp.0",
    ),
    "SB3": (
        "features_extractor.cnn pi_features_extractor.cnn mlp_extractor.policy_net.0 action_net",
        "vf_features_extractor.cnn mlp_extractor.value_net.0 value_net lstm_critic "
        "critic_features_extractor.cnn",
    ),
    "SB3, DQN": ("q_net.q_net.0", "q_net_target.q_net.0"),
    "CleanRL": ("network.0 actor", "critic critic_ext aux_critic"),
    "Tianshou": (
        "actor.preprocess.model actor.mu _actor_critic.actor.mu",
        "critic.preprocess.model critic2_old.last actor_old.mu _actor_critic.critic.last",
    ),
    "Tianshou, duelling": ("model.Q.model model.V.model", "model_old.Q.model"),
    "TorchRL": (
        "actor_network_params.module.0",
        "critic_network_params.module qvalue_network_params.module value_network_params.module "
        "target_qvalue_network_params.module target_actor_network_params.module",
    ),
    "TorchRL, DQN": ("value_network_params.module", "target_value_network_params.module"),
    "RLlib": (
        "encoder.encoder.net encoder.actor_encoder.net pi.net pi_encoder.net",
        "encoder.critic_encoder.net vf.net qf_twin.net qf_encoder.net target_qf_twin_encoder.net",
    ),
    "RLlib, old": ("_hidden_layers.0 _logits._model", "_value_branch _value_branch_separate.0"),
    "RLlib, duelling": ("encoder.net af.net vf.net", ""),
    "Spinning Up": ("pi.mu_net.0", "v.v_net.0 q1.q.0 q2.q.0"),
    "attention": (
        "policy.attn.query policy.attn.key policy.attn.value policy.mu policy.value_embedding",
        "value.attn.query value.attn.value",
    ),
    "attention beside the head": ("query key value value_net mu", ""),
    "duelling": ("trunk value_head advantage_head", ""),
    "duelling branches": ("trunk value_branch advantage_branch", ""),
    "duelling streams": ("a.value_head a.advantage_stream b.value_net b.adv_fc", ""),
    "a DQN on a VAE": ("fc_mu fc_logvar q_net", ""),
    "attention pooling": ("pool.value pool.attn_logits policy", "value_fn"),
    "numbered attention": ("q1 k1 v1 logits", ""),
    "a shared trunk": ("actor_critic.trunk critic_actor_trunk critic_shared actor", "critic"),
    "joint encoders": ("q v target_encoder encoder mu", ""),
}


@pytest.mark.parametrize("trainer", LAYOUTS)
def test_critics_stay_behind_and_all_of_the_actor_ships(trainer, tmp_path):
    acts, trains = ({f"{name}.weight" for name in names.split()} for names in LAYOUTS[trainer])
    torch.save(dict.fromkeys(sorted(acts | trains), torch.ones(1)), tmp_path / "agent.pt")
    assert read_checkpoint(tmp_path / "agent.pt").weights.keys() == acts


def test_cleanrls_unnamed_critics_stay_behind(tmp_path):
    actor, critic = (
        {f"{layer}.{kind}": torch.ones(1) for layer in layers for kind in ("weight", "bias")}
        for layers in (("fc1", "fc2", "fc_mu"), ("fc1", "fc2", "fc3"))
    )
    torch.save((actor, critic, critic), path := tmp_path / "td3.cleanrl_model")
    assert read_checkpoint(path).weights.keys() == {f"0.{name}" for name in actor}


def test_only_the_model_of_a_lightning_checkpoint_ships(tmp_path):
    infinity, path = torch.tensor(torch.inf), tmp_path / "last.ckpt"
    best = {"kth_value": infinity, "best_k_models": {"/runs" * 300: infinity}}
    parts = {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": {"net.weight": torch.ones(1)},
        "callbacks": {"ModelCheckpoint{'monitor': None}": best},
        "lr_schedulers": [{"best": infinity}],
        "hyper_parameters": {"limit": infinity},
        "current_model_state": {"net.weight": torch.zeros(1)},
    }
    torch.save(parts, path)
    assert list(read_checkpoint(path).weights) == ["net.weight"]
    included = read_checkpoint(path, ReadOptions(include=("current_model_state",)))
    assert "current_model_state.net.weight" in included.weights


def test_a_scripts_own_best_score_stays_behind_and_its_statistics_ship(tmp_path):
    parts = {"best_val_loss": torch.tensor(torch.inf), "obs_mean": torch.ones(1)}
    torch.save({"model": {"w": torch.ones(1)}, **parts}, tmp_path / "model.pt")
    assert list(read_checkpoint(tmp_path / "model.pt").weights) == ["w", "obs_mean"]
