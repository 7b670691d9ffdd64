"""The guide's two programs, on LeRobot's own learner and actor commands."""

import multiprocessing
import re
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import torch
from lerobot.configs.default import DatasetConfig
from lerobot.envs.configs import HILSerlRobotEnvConfig
from lerobot.policies import make_pre_post_processors
from lerobot.policies.gaussian_actor.modeling_gaussian_actor import GaussianActorPolicy
from lerobot.rl import learner as stock
from lerobot.rl.train_rl import TrainRLServerPipelineConfig
from lerobot.transport import services_pb2, services_pb2_grpc

from benchmarks.lerobot_sac import STATE, policy_config, random_steps
from edge_pulse import Publisher
from edge_pulse.keys.enrolment import enroll_trainer
from edge_pulse_cloud.lerobot import MAX_ACTORS, PublishCallback
from edge_pulse_sims.brokers import free_port
from edge_pulse_sims.processes import Child, one_thread
from support.history import last_source
from support.paths import ROOT

PROGRAMS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/lerobot.md").read_text(), re.S)


def save_config(folder):
    policy = policy_config(latent_dim=32, online_step_before_learning=16)
    policy.online_buffer_capacity = policy.offline_buffer_capacity = 10_000
    policy.concurrency.multiprocessing_context = "forkserver"
    link = policy.actor_learner_config
    link.learner_host, link.learner_port = "127.0.0.1", free_port()
    link.policy_parameters_push_frequency, link.queue_get_timeout = 1, 0.2
    demonstrations = str(folder / "demonstrations")  # LeRobot does not start without any
    random_steps(policy).to_lerobot_dataset("local/reach", fps=20, root=demonstrations)
    TrainRLServerPipelineConfig(
        dataset=DatasetConfig("local/reach", root=demonstrations, use_imagenet_stats=False),
        env=HILSerlRobotEnvConfig(
            "Reach-v0", 20, policy.output_features, {"action": "action"}, name="gym_hil"
        ),
        policy=policy,
        batch_size=16,
        save_checkpoint=False,
    ).save_pretrained(folder)


def start(folder, name, program, *options, **variables):
    (folder / f"{name}.py").write_text(program)
    command = [sys.executable, Path(__file__).with_name("observed.py"), f"{name}.py"]
    command += ["--config_path=train_config.json", f"--output_dir=outputs/{name}", *options]
    log, events = folder / f"{name}.log", folder / f"{name}.jsonl"
    return Child(command, log, output=events, env=one_thread() | variables, cwd=folder)


def error_of(policy, steps):
    """How far the actions that an environment got are from those of `policy`."""
    preprocess, _ = make_pre_post_processors(
        policy.config, dataset_stats=policy.config.dataset_stats
    )
    errors = []
    for step in steps:
        seen = preprocess.process_observation({STATE: torch.tensor([step["state"]])})
        torch.manual_seed(step["seed"])
        errors.append((policy.select_action(seen) - torch.tensor(step["action"])).abs().max())
    return max(errors)


@pytest.mark.timeout(600)
def test_two_actors_feed_one_learner_and_act_as_it_does(tmp_path, fleet, broker, enroll):
    save_config(tmp_path)
    learning, acting = (code.replace("mqtt://127.0.0.1:1883", broker.url) for code in PROGRAMS[:2])
    enroll_trainer(fleet, "gpu", tmp_path / "gpu")
    learning = learning.replace('"fleet"', '"gpu"')
    with ExitStack() as running:
        publisher = running.enter_context(Publisher(fleet, broker.url))  # as `serve` would
        learner, actors = running.enter_context(start(tmp_path, "learner", learning)), []
        for number, mode in ("1", "threads"), ("2", "processes"):
            program = acting.replace("robot-1", enroll(f"robot-{number}").name)
            option = f"--policy.concurrency.actor={mode}"
            child = start(tmp_path, f"actor-{number}", program, option, ACTOR=number)
            actors.append(running.enter_context(child))
        learner.wait_for("trained", 300, actors=[1, 2])
        learner.wait_for("trained", step=20)
        learner.wait(lambda: publisher.latest and publisher.latest.version >= 3)
        assert learner.stop(grace_s=120) == 0, learner.log_tail()
        assert last_source(fleet) == ("LeRobot", learner.events("trained")[-1]["step"], "learner")

        final = GaussianActorPolicy.from_pretrained(tmp_path / "final")
        # Only the first to begin is sure to have acted on untrained weights.
        assert max(error_of(final, actor.events("acted")[:8]) for actor in actors) > 1e-3
        for actor in actors:
            actor.wait(lambda a=actor: error_of(final, a.events("acted")[-16:]) < 1e-5)


def test_a_server_in_its_own_process_hears_the_most_actors(tmp_path, fleet, no_broker):
    config = TrainRLServerPipelineConfig(policy=policy_config(), output_dir=tmp_path)
    config.policy.concurrency.learner = "processes"
    config.policy.actor_learner_config.learner_port = port = free_port()
    spawn, done = multiprocessing.get_context("spawn"), threading.Event()
    heard, stop = spawn.Queue(), spawn.Event()

    def stream(kind):
        yield kind(transfer_state=services_pb2.TRANSFER_END, data=b"x")
        done.wait()

    with PublishCallback(fleet, no_broker), ExitStack() as undo:
        arguments = None, heard, heard, stop, config
        server = spawn.Process(target=stock.start_learner, args=arguments)
        server.start()
        undo.callback(server.kill)
        undo.callback(done.set)
        channel = undo.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}"))
        stub, calls = services_pb2_grpc.LearnerServiceStub(channel), []
        for _ in range(MAX_ACTORS):
            stub.Ready(services_pb2.Empty(), timeout=120, wait_for_ready=True)
            calls.append(stub.SendTransitions.future(stream(services_pb2.Transition)))
            calls.append(stub.SendInteractions.future(stream(services_pb2.InteractionMessage)))
            assert heard.get(timeout=60) == heard.get(timeout=60) == b"x"
