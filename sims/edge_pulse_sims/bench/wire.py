"""Replays a trace under the budget through Mosquitto, and counts the bytes on a device's link."""

import time
from statistics import fmean

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse_cloud.estimate.baselines import dense_float32_bytes, same_bits
from edge_pulse_sims.bench.plan import MAX_ERROR, Plan
from edge_pulse_sims.bench.results import Wire
from edge_pulse_sims.bench.traces import Trace
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import CLEAR
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.sites import new_site

_DELIVERY_TIMEOUT_S = 60.0


def measure(task: str, trace: Trace, plan: Plan) -> Wire:
    count = len(trace.policies) - plan.settling_updates
    if count < 1:
        raise EdgePulseError(
            f"the trace of {task} is too short; record at least {plan.settling_updates + 2} updates"
        )
    releases = trace.under_budget(MAX_ERROR).releases
    patch_bytes, totals = [], []
    with (
        new_site(encrypt=True) as site,
        LocalBroker("mosquitto") as broker,
        FaultyLink("127.0.0.1", broker.port, CLEAR) as link,
        Publisher(site.fleet, broker.url) as publisher,
        Subscriber(site.device, link.url) as subscriber,
    ):
        for update, weights in enumerate(releases, start=plan.skipped_updates + 1):
            ends_s = time.monotonic() + plan.release_interval_s
            metadata = {"task": task, "step": update * plan.rollout_steps}
            receipt = publisher.publish(weights, metadata=metadata)
            held = subscriber.wait(receipt.version - 1, _DELIVERY_TIMEOUT_S)
            if not same_bits(held.weights, weights):
                raise EdgePulseError(f"release {held.version} arrived changed; this is a bug")
            time.sleep(max(ends_s - time.monotonic(), 0))
            patch_bytes.append(receipt.patch_bytes)
            totals.append((link.bytes_down, link.bytes_up))
    down, up = ((b - a) / count for a, b in zip(totals[-count - 1], totals[-1], strict=True))
    return Wire(fmean(patch_bytes[-count:]), down, up, dense_float32_bytes(releases[0]))
