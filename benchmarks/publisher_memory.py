"""The peak memory of publishing and serving a large BF16 model, in copies of that model.

The trainer is one process, which holds its weights and publishes four releases. `edge-pulse serve`
is another. It is asked for a snapshot, and for the way on from each earlier release, and
sends the first chunk of each.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from queue import Empty, SimpleQueue
from random import Random

import ml_dtypes
import numpy as np
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks import rig
from edge_pulse import Publisher
from edge_pulse.codec import NEWEST_FORMAT
from edge_pulse.keys.folders import load_device
from edge_pulse.protocol.messages import Chunk, Fetch, Offer, Status
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.publishing.lease import is_served
from edge_pulse_sims.bench import tables
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import EDGE_PULSE
from edge_pulse_sims.sites import new_site

MOST_COPIES = 3  # the old weights, the new ones, and one more
SLACK_BYTES = 100e6  # for buffers that do not grow with the model
_TENSOR_VALUES = 5_000_000
_RELEASES = 4
_HISTORY_BYTES = 2**34  # so that every release stays, and `serve` makes a patch from each


def memory_bytes(pid: int | str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def train(fleet: str, url: str, parameters: int, share: float) -> None:
    """Each release moves `share` of the weights by up to three steps of their precision."""
    rng, digests, times = np.random.default_rng(0), [], []
    with Publisher(fleet, url, history_bytes=_HISTORY_BYTES) as publisher:
        idle_bytes = memory_bytes("self", "VmRSS")
        values = (0.02 * rng.standard_normal(_TENSOR_VALUES, "f4")).astype(ml_dtypes.bfloat16)
        weights = {f"w{n}": np.roll(values, n) for n in range(parameters // _TENSOR_VALUES)}
        for _ in range(_RELEASES):
            started_at = time.monotonic()
            receipt = publisher.publish(weights)
            times.append(time.monotonic() - started_at)
            digests.append(receipt.digest)
            moves = rng.integers(-3, 4, _TENSOR_VALUES, "i2") * (rng.random(_TENSOR_VALUES) < share)
            for number, array in enumerate(weights.values()):
                bits = array.view("i2")
                bits += np.roll(moves, 7 * number) * (bits & 0x7FFF > 3)
        peak_bytes = memory_bytes("self", "VmHWM") - idle_bytes
    print(json.dumps([peak_bytes, float(np.median(times[1:])), receipt.patch_bytes, digests]))


class _Asker:
    """Speaks for a robot, without the memory that a real one would take."""

    def __init__(self, folder: Path, port: int) -> None:
        self._device = device = load_device(folder)
        self._wire = Wire(device.fleet, "default", device.signing_key, Random())
        self._topics, self._inbox = Topics(device.fleet.id, "default"), SimpleQueue()
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.on_message = lambda _client, _data, message: self._inbox.put(message.payload)
        self._client.connect("127.0.0.1", port)
        self._client.subscribe(self._topics.to_device(device.name))
        self._client.loop_start()

    def fetch_from(self, base: bytes, version: int) -> None:
        certificate = self._device.certificate
        offer = self._ask(
            Status(certificate, b"run", base, b"", True, 1, b"", NEWEST_FORMAT), Offer
        )
        transfer = offer.transfer
        self._client.subscribe(self._topics.chunk(transfer.id, 0))
        self._ask(
            Fetch(certificate, transfer.id, transfer.base, version, (0,), NEWEST_FORMAT), Chunk
        )

    def close(self) -> None:
        self._client.disconnect()

    def _ask(self, request: Status | Fetch, kind: type) -> Offer | Chunk:
        self._client.publish(self._topics.from_device(self._device.name), self._wire.seal(request))
        try:
            while not issubclass(kind_of(payload := self._inbox.get(timeout=600)), kind):
                pass
        except Empty:
            raise rig.CheckFailed("serve does not answer") from None
        return self._wire.open_from_publisher(payload)[1]


def measure(parameters: int, share: float) -> tuple[list[str], int]:
    with ExitStack() as stack:
        enter = stack.enter_context
        site, broker = enter(new_site()), enter(LocalBroker("mosquitto"))
        command = [*EDGE_PULSE, "serve", "--fleet", site.fleet, "--broker", broker.url]
        pid = enter(rig.start(command, site.folder)).process.pid
        rig.wait_for(lambda: is_served(site.fleet, "default"), "serve to start")
        idle_bytes = memory_bytes(pid, "VmRSS")
        call = f"train({str(site.fleet)!r}, {broker.url!r}, {parameters}, {share})"
        code = f"from benchmarks.publisher_memory import train; {call}"
        output = subprocess.check_output([sys.executable, "-c", code], cwd=rig.ROOT)
        trainer_bytes, publish_s, patch_bytes, digests = json.loads(output)
        asker = enter(closing(_Asker(site.device, broker.port)))
        for base in ("", digests[-2], digests[-3], digests[0]):
            asker.fetch_from(bytes.fromhex(base), _RELEASES)
        serve_bytes = memory_bytes(pid, "VmHWM") - idle_bytes
    peaks = (f"{peak / (2 * parameters):.2f}" for peak in (trainer_bytes, serve_bytes))
    row = [f"{share:.0%}", f"{patch_bytes / 1e6:,.0f} MB", f"{publish_s:.1f} s", *peaks]
    return row, max(trainer_bytes, serve_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=450, help="of parameters; a multiple of 5")
    parameters = parser.parse_args().millions * 10**6
    rows, peaks = zip(*(measure(parameters, share) for share in (0.01, 1)), strict=True)
    header = ["weights moved", "patch", "publish", "trainer, with its own weights", "serve"]
    print(tables.table(header, list(rows)))
    is_within = max(peaks) <= MOST_COPIES * 2 * parameters + SLACK_BYTES
    rig.require(is_within, f"a process held over {MOST_COPIES} copies of the model")


if __name__ == "__main__":
    rig.run(main)
