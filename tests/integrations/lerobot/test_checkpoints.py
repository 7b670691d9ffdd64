"""Folders that LeRobot saved go through `watch` and `agent`, and load with `from_pretrained`."""

import re
import threading

import pytest
import torch
from lerobot.common.train_utils import (
    get_step_checkpoint_dir,
    save_checkpoint,
    update_last_checkpoint,
)
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.configs.default import DatasetConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.envs.configs import HILSerlRobotEnvConfig
from lerobot.policies import make_pre_post_processors
from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy
from lerobot.rl import learner
from lerobot.rl.train_rl import TrainRLServerPipelineConfig

from benchmarks.lerobot_sac import STATE, new_algorithm, new_trainer, observations, policy_config
from edge_pulse import Publisher
from edge_pulse_cloud.lerobot import PublishCallback
from edge_pulse_sims.processes import EDGE_PULSE, Child, start_command


def sac_job(folder):
    """Yields the policy and its processors after each checkpoint."""
    algorithm = new_algorithm(config := policy_config(latent_dim=16))
    trainer, policy = new_trainer(algorithm, steps=8), algorithm.policy
    before, after = make_pre_post_processors(config, dataset_stats=config.dataset_stats)
    config.online_buffer_capacity = 100
    env = HILSerlRobotEnvConfig("local/reach", 20, config.output_features, {"action": "action"})
    job = TrainRLServerPipelineConfig(policy=config, env=env, output_dir=folder)
    job.algorithm = algorithm.config
    for step in 1, 2, 3:
        trainer.training_step()
        state = policy, algorithm.get_optimizers(), trainer.data_mixer.online_buffer, algorithm
        learner.save_training_checkpoint(
            job, step, 3, None, *state, preprocessor=before, postprocessor=after
        )
        yield policy, before, after


def act_job(folder):
    torch.manual_seed(0)
    config = ACTConfig(
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (4,)),
            "observation.environment_state": PolicyFeature(FeatureType.ENV, (4,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=4,
        n_action_steps=1,
        dim_model=32,
        dim_feedforward=32,
        device="cpu",
    )
    stats = {
        key: {"mean": torch.rand(feature.shape), "std": torch.rand(feature.shape) + 1}
        for key, feature in (config.input_features | config.output_features).items()
    }
    policy, processors = ACTPolicy(config), make_pre_post_processors(config, dataset_stats=stats)
    job = TrainPipelineConfig(DatasetConfig("local/reach"), policy=config)
    optimizer = torch.optim.AdamW(policy.parameters())
    for step in 1, 2, 3:
        targets = {"action": torch.rand(8, 4, 2), "action_is_pad": torch.zeros(8, 4, dtype=bool)}
        optimizer.zero_grad()
        policy.train()(observations(config, 8) | targets)[0].backward()
        optimizer.step()
        checkpoint = get_step_checkpoint_dir(folder, 3, step)
        save_checkpoint(checkpoint, step, job, policy, optimizer, None, *processors)
        update_last_checkpoint(checkpoint)
        yield policy, *processors


def actions(policy, before, after):
    torch.manual_seed(0)
    seen = before.process_observation(observations(policy.config, 16))
    chosen = policy.eval().select_action(seen)
    return torch.cat([after(chosen[:, :2]), chosen[:, 2:]], 1)  # the last, if any, is discrete


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("job", [sac_job, act_job])
def test_each_checkpoint_reaches_a_robot_once(job, tmp_path, fleet, broker, enroll):
    (checkpoints := tmp_path / "checkpoints").mkdir()
    robot = enroll("robot")
    watching = "watch", checkpoints, "--files", "--pattern=*/pretrained_model", f"--fleet={fleet}"
    through = f"--broker={broker.url}"
    with (
        Child([*EDGE_PULSE, *watching, "--settle=0.1", through], tmp_path / "watch.log") as watch,
        start_command(tmp_path / "agent.log", "agent", f"--identity={robot}", through) as agent,
    ):
        for step, (policy, *processors) in enumerate(job(tmp_path / "job"), 1):
            # Moved in whole, since a busy machine may pause between a checkpoint's files.
            saved = (tmp_path / "job/checkpoints/last").resolve()
            update_last_checkpoint(saved.rename(checkpoints / saved.name))
            agent.wait_for("activated", version=step)
            folder = (robot / "current.accepted").resolve()
            assert files_in(folder) == files_in(checkpoints / "last/pretrained_model")
            loaded = type(policy).from_pretrained(folder, strict=True)
            received = actions(loaded, *make_pre_post_processors(loaded.config, folder))
            assert torch.equal(received, actions(policy, *processors))
    said = watch.log_tail(1000)
    published = re.findall(r"published (\S+) as version", said)
    assert published == [f"00000{step}/pretrained_model" for step in (1, 2, 3)]
    assert "skipped" not in said and "ignoring" not in said


def test_a_resumed_learner_publishes_its_checkpoint(tmp_path, fleet, no_broker):
    policy, *_ = next(sac_job(tmp_path))
    job = learner.handle_resume_logic(TrainRLServerPipelineConfig(output_dir=tmp_path, resume=True))
    (stop := threading.Event()).set()
    unused = "wandb_logger", "transition_queue", "interaction_message_queue", "parameters_queue"
    with PublishCallback(fleet, no_broker, every_s=3600), Publisher(fleet, no_broker) as publisher:
        learner.add_actor_information_and_train(job, shutdown_event=stop, **dict.fromkeys(unused))
        release = publisher.latest  # before the block ends
    assert release.metadata["step"] == 1
    trained = policy.actor.mean_layer.weight
    assert release.weights["actor.mean_layer.weight"].tolist() == trained.tolist()
