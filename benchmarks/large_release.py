"""Peak memory on both sides while a large BF16 model goes through 10 updates over a faulty link.

    python -m benchmarks.large_release [--parameters 45e6] [--tensors 60000] [--as-file]
    python -m benchmarks.large_release --parameters 644e6 --address-space-gib 2

A trainer with a Publisher and `edge-pulse agent` are processes of their own, on an encrypted fleet.
After each update the agent's `current/` folder is hashed and compared with the trainer's weights.
With a cap on the agent's address space, it checks what happens to an update that does not fit.
"""

import argparse
import hashlib
import json
import math
import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks import rig
from benchmarks.rig import require
from edge_pulse import Publisher
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child, flags
from edge_pulse_sims.sites import Site, new_site

LINK = LinkProfile("faulty", 400e6, 50e6, 0.002, 0.002, mean_s_between_cuts=40, cut_s=1)
SPARSE_SHARE = 0.01
# The device sleeps through the updates in brackets, and then fetches them together.
UPDATES = "sparse dense sparse [sparse] [sparse] sparse dense sparse dense sparse"
COLUMNS = 960
_BLOCK_VALUES = 2**20
_PATIENCE_S = 1500


def shapes_of(parameters: int, tensors: int) -> dict[str, tuple[int, int]]:
    """An embedding with a tenth of the weights, as in a small language model, and equal layers."""
    rows = max(round(0.9 * parameters / (tensors - 1) / COLUMNS), 1)
    layers = {f"layer.{number:05d}": (rows, COLUMNS) for number in range(tensors - 1)}
    return {"embedding": (math.ceil(parameters / 10 / COLUMNS), COLUMNS)} | layers


class Trainer:
    """Its weights lie in one safetensors file in memory, and change in place."""

    def __init__(self, shapes: dict[str, tuple[int, int]]) -> None:
        self._rng, entries, end = np.random.default_rng(0), {}, 0
        for name, shape in shapes.items():
            span = end, end + 2 * math.prod(shape)
            entries[name], end = {"dtype": "BF16", "shape": shape, "data_offsets": span}, span[1]
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        self.file = bytearray(8 + len(header) + end)
        self.file[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        self._values = np.frombuffer(self.file, ml_dtypes.bfloat16, offset=8 + len(header))
        self.weights = {}
        for name, shape in shapes.items():
            start = entries[name]["data_offsets"][0] // 2
            self.weights[name] = self._values[start : start + math.prod(shape)].reshape(shape)
        for block in self._blocks():
            block[:] = 0.02 * self._rng.standard_normal(block.size, np.float32)

    def update(self, kind: str) -> None:
        for words in (block.view(np.uint16) for block in self._blocks()):
            if kind == "dense":
                words ^= self._rng.integers(0, 64, words.size, np.uint16)
            else:
                words[self._rng.integers(0, words.size, round(SPARSE_SHARE * words.size))] ^= 1

    def fingerprint(self) -> str:
        return hashlib.sha256(self._values.view(np.uint8)).hexdigest()

    def _blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self._values.size, _BLOCK_VALUES):
            yield self._values[start : start + _BLOCK_VALUES]


def train(args: argparse.Namespace) -> None:
    """The publishing process. It makes an update for each line that is added to the orders."""
    fleet, url, orders = args.train
    trainer, done = Trainer(shapes_of(int(args.parameters), args.tensors)), 0
    with Publisher(fleet, url) as publisher:
        while True:
            if not (waiting := Path(orders).read_text().split("\n")[done:-1]):
                time.sleep(0.05)
                continue
            kind, done = waiting[0], done + 1
            if kind == "tiny":
                trainer = Trainer(shapes_of(10**5, 2))
            elif kind != "first":
                trainer.update(kind)
            if args.as_file:
                receipt = publisher.publish({}, files={"model.safetensors": trainer.file})
            else:
                receipt = publisher.publish(trainer.weights)
            event = {"event": "published", "order": done, "fingerprint": trainer.fingerprint()}
            os.write(1, json.dumps(event | {"version": receipt.version}).encode() + b"\n")


def fingerprint_of(path: Path) -> str:
    """Of the tensors in order of name, by a reader that owes nothing to the library."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        for _, entry in sorted(json.loads(file.read(size)).items()):
            start, end = entry["data_offsets"]
            file.seek(8 + size + start)
            digest.update(file.read(end - start))
    return digest.hexdigest()


def memory_bytes(child: Child, field: str) -> int:
    status = Path(f"/proc/{child.process.pid}/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def peak_bytes(child: Child) -> int:
    return memory_bytes(child, "VmHWM")


def cpu_s(child: Child) -> float:
    fields = Path(f"/proc/{child.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Run:
    def __init__(self, args: argparse.Namespace, site: Site, stack: ExitStack) -> None:
        self._site, self._stack, self._orders = site, stack, []
        broker = stack.enter_context(LocalBroker("mosquitto"))
        self.link = stack.enter_context(FaultyLink("127.0.0.1", broker.port, LINK))
        self._orders_file = site.folder / "orders"
        self._orders_file.touch()
        command = [sys.executable, "-m", __spec__.name, *["--as-file"][: args.as_file]]
        command += flags(parameters=args.parameters, tensors=args.tensors)
        command += ["--train", site.fleet, broker.url, self._orders_file]
        self.trainer = stack.enter_context(rig.start(command, site.folder))
        self.start_agent()

    def start_agent(self) -> None:
        command = rig.agent_command(self._site, self.link.url)
        self.agent, self._cpu_s = rig.start(command, self._site.folder), 0.0
        self._stack.enter_context(self.agent)

    def publish(self, kind: str) -> None:
        self._orders.append(kind)
        with self._orders_file.open("a") as file:
            file.write(f"{kind}\n")
        self.newest = self.trainer.wait_for("published", _PATIENCE_S, order=len(self._orders))

    def holds(self, published: dict) -> bool:
        path = self._site.device / "current" / "model.safetensors"
        return fingerprint_of(path) == published["fingerprint"]

    def wait_for_agent(self, what: str) -> None:
        version = self.newest["version"]
        self.agent.wait_for("activated", _PATIENCE_S, version=version)
        require(self.holds(self.newest), f"version {version} has other bits on the device")
        size = sum(event["bytes"] for event in self.agent.events("received", version=version))
        is_whole = any(rig.store_of(self._site).glob(f"*-{version:09d}-*.snapshot"))
        before_s, self._cpu_s = self._cpu_s, cpu_s(self.agent)
        print(
            f"version {version:2}, {what:9} {size / 1e6:6.1f} MB, stored as a "
            f"{'snapshot' if is_whole else 'patch   '}; device {self._cpu_s - before_s:5.1f} s of "
            f"CPU; peaks: device {peak_bytes(self.agent) / 1e6:5.0f} MB, "
            f"publisher {peak_bytes(self.trainer) / 1e6:5.0f} MB",
            flush=True,
        )


def ten_updates(run: Run, model_bytes: int) -> None:
    was_asleep = False
    for update in UPDATES.split():
        if is_asleep := update.startswith("["):
            run.link.set_down(True)
        run.publish(update.strip("[]"))
        if not is_asleep:
            run.link.set_down(False)
            run.wait_for_agent("caught up" if was_asleep else update)
        was_asleep = is_asleep
    device_bytes = peak_bytes(run.agent)
    run.agent.stop()
    run.start_agent()
    run.wait_for_agent("reboot")
    device_bound = 2.15 * model_bytes + 100e6
    peaks = {
        "device": (max(device_bytes, peak_bytes(run.agent)), device_bound),
        "publisher": (peak_bytes(run.trainer), device_bound + model_bytes),
    }
    print(f"the bits matched each time; {run.link.bytes_down / 1e6:.0f} MB crossed the link")
    for side, (peak, bound) in peaks.items():
        print(
            f"{side}: peak {peak / 1e6:.0f} MB, {peak / model_bytes:.2f} times the model; "
            f"the bound is {bound / 1e6:.0f} MB"
        )
    over = [side for side, (peak, bound) in peaks.items() if peak > bound]
    require(not over, f"over the bound: {', '.join(over)}")


def too_little_memory(run: Run, fleet: Path, cap_bytes: int, watch_s: float) -> None:
    first, agent = run.newest, run.agent
    used_bytes, resident_bytes = memory_bytes(agent, "VmSize"), memory_bytes(agent, "VmRSS")
    print(f"the cap is {cap_bytes / 1e6:.0f} MB, and the device uses {used_bytes / 1e6:.0f} MB")
    require(used_bytes < cap_bytes, "the cap is below what is in use; raise it")
    resource.prlimit(agent.process.pid, resource.RLIMIT_AS, (cap_bytes, cap_bytes))
    run.publish("sparse")
    agent.wait(lambda: agent.events("store_error") or agent.events("activated")[1:], _PATIENCE_S)
    require(agent.events("store_error"), "the update fitted; lower the cap")
    before = run.link.bytes_down, cpu_s(agent)
    time.sleep(watch_s)
    print(
        f"in the next {watch_s:g} s the device took {cpu_s(agent) - before[1]:.1f} s of CPU and "
        f"{run.link.bytes_down - before[0]:,} bytes, and said:"
    )
    print(*(event["message"] for event in agent.events("store_error")), sep="\n")
    now_bytes = memory_bytes(agent, "VmRSS")
    print(f"resident memory was {resident_bytes / 1e6:.0f} MB, and is {now_bytes / 1e6:.0f} MB")
    rig.wait_for(
        lambda: any("no memory" in (report.rejection or "") for report in rig.last_reports(fleet)),
        "the cloud to hear of it",
        poll_s=0.5,
    )
    require(not agent.events("text"), f"it printed something else:\n{agent.log_tail()}")
    require(run.holds(first), "the device lost its release")
    run.publish("tiny")
    run.wait_for_agent("smaller")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=float, default=450e6)
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--as-file", action="store_true", help="publish one safetensors file")
    parser.add_argument("--address-space-gib", type=float, help="cap the agent's")
    parser.add_argument("--watch-s", type=float, default=120, help="how long to leave it capped")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args)
    model_bytes = 2 * sum(map(math.prod, shapes_of(int(args.parameters), args.tensors).values()))
    print(f"{model_bytes / 1e6:.0f} MB in {args.tensors} tensors", flush=True)
    with new_site(encrypt=True) as site, ExitStack() as stack:
        run = Run(args, site, stack)
        run.publish("first")
        run.wait_for_agent("first")
        if args.address_space_gib:
            too_little_memory(run, site.fleet, int(args.address_space_gib * 2**30), args.watch_s)
        else:
            ten_updates(run, model_bytes)
    print(f"load average {os.getloadavg()[0]:.2f}")


if __name__ == "__main__":
    rig.run(main)
