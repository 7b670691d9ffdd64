"""Publishes a run's rsl_rl checkpoints under a budget, with one `edge-pulse publish` for each.

They go through Mosquitto, as checkpoints and then as ONNX, and the agent's runtime runs what a
device received. A checkpoint holds no observations, so these are drawn from a normal distribution.
Fails if the device's actions are further off than the budget, on observations that it has not seen.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import torch

from edge_pulse import Release, Subscriber
from edge_pulse_device.policies import load_policy
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.sites import new_site

SAMPLES, UNSEEN, DELIVERY_TIMEOUT_S = 4096, 2000, 60.0


def exported(checkpoint: Path, template: Path) -> bytes:
    """The run's ONNX export, with this checkpoint's weights in it."""
    weights = torch.load(checkpoint, map_location="cpu", weights_only=True)["model_state_dict"]
    model = onnx.load(template)
    for tensor in model.graph.initializer:
        tensor.raw_data = weights[tensor.name].numpy().tobytes()
    return model.SerializeToString()


def actions_of(release: Release, observations: np.ndarray) -> np.ndarray:
    policy = load_policy(release)
    return np.array([np.array(policy(row)) for row in observations])


def rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array).mean()))


def publish_all(args: argparse.Namespace, is_onnx: bool) -> float:
    """Return the largest of the releases' errors."""
    size = onnx.load(args.onnx).graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    drawn = np.random.default_rng(0).normal(0, args.spread, (SAMPLES + UNSEEN, size))
    seen, unseen = np.split(drawn.astype(np.float32), [SAMPLES])
    errors = []
    with (
        new_site(encrypt=True) as site,
        LocalBroker("mosquitto") as broker,
        Subscriber(site.device, broker.url) as subscriber,
    ):
        np.save(site.folder / "seen.npy", seen)
        options = ["--action-error", args.action_error, "--observations", site.folder / "seen.npy"]
        options += ["--fleet", site.fleet, "--broker", broker.url]
        for version, checkpoint in enumerate(args.checkpoints):
            model, export = exported(checkpoint, args.onnx), site.folder / "policy.onnx"
            export.write_bytes(model)
            source = [export] if is_onnx else [checkpoint, "--activation", args.activation]
            command = [sys.executable, "-m", "edge_pulse", "publish", *source, *options]
            started_s = time.monotonic()
            subprocess.run(list(map(str, command)), check=True)
            took_s = time.monotonic() - started_s
            wanted = actions_of(Release(0, "", {}, {export.name: model}, {}), unseen)
            misses = actions_of(subscriber.wait(version, DELIVERY_TIMEOUT_S), unseen) - wanted
            errors.append(rms(misses))
            print(
                f"{checkpoint.name}{' as ONNX' * is_onnx}: on the device, error {errors[-1]:.4f}, "
                f"largest {np.abs(misses).max():.3f}, actions {rms(wanted):.2f}; {took_s:.1f} s\n",
                flush=True,
            )
    return max(errors)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="+", type=Path, help="in the order of training")
    parser.add_argument("--onnx", type=Path, required=True, help="an export of one of them")
    parser.add_argument("--activation", default="elu")
    parser.add_argument("--action-error", type=float, default=0.01)
    parser.add_argument("--spread", type=float, default=1.0, help="of the observations")
    args = parser.parse_args()
    is_within = max(publish_all(args, is_onnx) for is_onnx in (False, True)) <= args.action_error
    print("PASS" if is_within else "FAIL")
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
