"""Bytes and sync time of a HIL-SERL learner's parameters, beside LeRobot's own gRPC stream.

It needs the lerobot extra, and prints the table of docs/results/lerobot.md.
"""

import argparse
import copy
import logging
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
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
PUSH_EVERY_S = 4  # LeRobot's default
WARM_UP_S = 10  # a new publisher pushes only small releases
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
    with ExitStack() as stack:
        site, broker = map(stack.enter_context, (new_site(), LocalBroker("mosquitto")))
        # Their own `with` would replace the functions that the baseline calls.
        subscriber = ActorSubscriber(site.device, f"mqtt://{HOST}:{route(broker.port)}")
        stack.callback(subscriber.close)
        callback = PublishCallback(site.fleet, broker.url, every_s=0, precision=precision)
        stack.callback(callback.close)

        def load():
            subscriber.wait(callback.receipt.version - 1, timeout=60)
            subscriber.update(receiver.policy)

        yield partial(callback, sender), load


TRANSPORTS = {
    "LeRobot": stock,
    "edge-pulse": partial(ours, "exact"),
    "edge-pulse, bf16": partial(ours, "bf16"),
}


class Lane:
    """One transport to one actor, directly or through a link that counts bytes."""

    def __init__(self, stack, transport, sender, profile):
        self.receiver, self._link = new_algorithm(sender.policy.config, seed=1), None
        self.waits, self.syncs, self.sizes = [], [], []

        def route(port):
            self._link = profile and stack.enter_context(FaultyLink(HOST, port, profile))
            return self._link.port if self._link else port

        self._push, self._load = stack.enter_context(transport(sender, self.receiver, route))

    def sync(self):
        started = time.perf_counter()
        self._push()
        self.waits.append(time.perf_counter() - started)
        self._load()
        self.syncs.append(time.perf_counter() - started)
        if self._link:
            self.sizes.append(self._link.bytes_down - sum(self.sizes))
        time.sleep(0.1)  # so that what follows one lane's push does not delay the next lane


def rows(name, config, batch_size, options):
    sender = new_algorithm(config)
    trainer = new_trainer(sender, batch_size, steps=1024)
    with ExitStack() as stack:
        lanes = {
            label: [Lane(stack, transport, sender, profile) for profile in (None, SLOW)]
            for label, transport in TRANSPORTS.items()
        }
        due = 0.0
        for push in range(1 + options.pushes):
            for _ in range(options.updates):
                trainer.training_step()
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + (PUSH_EVERY_S if push else WARM_UP_S)
            for lane in chain(*lanes.values()):
                lane.sync()
    for label, (fast, slow) in lanes.items():
        error = (acted(slow.receiver.policy) - acted(sender.policy))[:, :-1].square().mean().sqrt()
        sizes = [f"{size / 1e6:.2f} MB" for size in (slow.sizes[0], median(slow.sizes[1:]))]
        times = [f"{median(x[1:]) * 1000:,.0f} ms" for x in (fast.waits, fast.syncs, slow.syncs)]
        yield name, label, *sizes, *times, f"{error:.1g}"


def show(cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=4, help="after the first")
    parser.add_argument("--updates", type=int, default=20, help="of SAC between pushes")
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # LeRobot logs one when a stream is closed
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
