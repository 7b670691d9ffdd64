"""Bytes and sync time of a HIL-SERL learner's parameters, beside LeRobot's own gRPC stream.

It needs the lerobot extra, and prints the table of docs/results/lerobot.md.
"""

import argparse
import copy
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import torch
from lerobot.rl import actor, learner
from lerobot.rl.train_rl import TrainRLServerPipelineConfig
from torch.multiprocessing import Queue
from transformers import ResNetConfig, ResNetModel

from benchmarks.lerobot_sac import acted, new_algorithm, new_trainer, policy_config
from edge_pulse_cloud.lerobot import ActorSubscriber, PublishCallback
from edge_pulse_sims.brokers import LocalBroker, free_port
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site

HOST = "127.0.0.1"
SLOW = LinkProfile("100 Mbit/s", 100e6, 100e6)
COLUMNS = (
    *("policy", "transport", "first push", "later push", "learner waits"),
    *("sync: loopback", f"sync: {SLOW.name}", "action error"),
)


@contextmanager
def stock(sender, receiver, route):
    """Yields a function that pushes, and one that waits and loads. `route` maps a port."""
    config = TrainRLServerPipelineConfig(policy=copy.deepcopy(sender.policy.config))
    settings = config.policy.actor_learner_config
    settings.learner_host, settings.learner_port = HOST, free_port()
    settings.policy_parameters_push_frequency, settings.queue_get_timeout = 0, 0.2
    sent, received, stop = Queue(), Queue(), threading.Event()
    server = threading.Thread(target=learner.start_learner, args=(sent, None, None, stop, config))
    server.start()
    try:
        client, channel = actor.learner_service_client(HOST, route(settings.learner_port))
        client.Ready(actor.services_pb2.Empty(), timeout=30, wait_for_ready=True)
        arguments = config, received, stop, client, channel
        threading.Thread(target=actor.receive_policy, args=arguments, daemon=True).start()

        def load():
            while not received.qsize():
                time.sleep(0.0005)
            actor.update_policy_parameters(receiver, received, "cpu")

        yield partial(learner.push_actor_policy_to_queue, sent, sender), load
    finally:
        stop.set()
        server.join()


@contextmanager
def ours(precision, sender, receiver, route):
    with (
        new_site() as site,
        LocalBroker("mosquitto") as broker,
        ActorSubscriber(site.device, f"mqtt://{HOST}:{route(broker.port)}") as subscriber,
        PublishCallback(site.fleet, broker.url, every_s=0, precision=precision) as callback,
    ):

        def load():
            subscriber.wait(callback.receipt.version - 1, timeout=60)
            subscriber.update(receiver.policy)

        yield partial(callback, sender), load


TRANSPORTS = {
    "LeRobot": stock,
    "edge-pulse": partial(ours, "exact"),
    "edge-pulse, bf16": partial(ours, "bf16"),
}


def replay(transport, history, sender, receiver, profile=None):
    """Return each push's seconds in the learner, seconds until loaded, and bytes to the actor."""
    links, pushes = [], []
    with ExitStack() as stack:

        def route(port):
            if profile:
                links.append(stack.enter_context(FaultyLink(HOST, port, profile)))
            return links[0].port if links else port

        push, load = stack.enter_context(transport(sender, receiver, route))
        for state in history:
            sender.policy.load_state_dict(state)
            sender.optimization_step += 1
            before, started = sum(link.bytes_down for link in links), time.perf_counter()
            push()
            pushed = time.perf_counter()
            load()
            loaded = time.perf_counter()
            time.sleep(0.3)  # as between real pushes, work that follows one does not delay the next
            size = sum(link.bytes_down for link in links) - before
            pushes.append((pushed - started, loaded - started, size))
    return pushes


def rows(name, config, batch_size, options):
    sender, history = new_algorithm(config), []
    trainer = new_trainer(sender, batch_size, steps=1024)
    for _ in range(1 + options.pushes):
        for _ in range(options.updates):
            trainer.training_step()
        history.append(copy.deepcopy(sender.policy.state_dict()))
    for label, transport in TRANSPORTS.items():
        receiver = new_algorithm(config, seed=1)
        waits, fast, _ = zip(*replay(transport, history, sender, receiver)[1:], strict=True)
        error = (acted(receiver.policy) - acted(sender.policy))[:, :-1].square().mean().sqrt()
        first, *later = replay(transport, history, sender, receiver, SLOW)
        _, slow, sizes = zip(*later, strict=True)
        megabytes = [f"{size / 1e6:.2f} MB" for size in (first[2], median(sizes))]
        times = [f"{median(seconds) * 1000:,.0f} ms" for seconds in (waits, fast, slow)]
        yield name, label, *megabytes, *times, f"{error:.1g}"


def show(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=5, help="after the first")
    parser.add_argument("--updates", type=int, default=20, help="of SAC between pushes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with TemporaryDirectory() as encoder:
        resnet10 = ResNetConfig(
            depths=[1] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic"
        )
        ResNetModel(resnet10).save_pretrained(encoder)
        cases = [
            ("state", policy_config(), 256),
            ("camera", policy_config(image_size=64, vision_encoder_name=encoder), 8),
        ]
        table = [row for case in cases for row in rows(*case, options)]
    for cells in COLUMNS, ["---"] * len(COLUMNS), *table:
        show(cells)


if __name__ == "__main__":
    main()
