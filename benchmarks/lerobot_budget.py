"""Bytes, error, time and memory of the action budget on LeRobot's policies, at their default sizes.

Each learns to reach for a red square, with its default optimiser at the full rate. It needs
`pip install lerobot==0.6.1 diffusers`, best in an environment of its own. Diffusion takes 10 GB.
"""

import argparse
import resource
import time
from statistics import fmean

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy
from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy
from torch import Tensor, nn

from edge_pulse import encode_patch
from edge_pulse.budget import ActionBudget

MAX_ERROR = 0.01
SIDE, SQUARE, JOINTS = 64, 12, 6
BATCH, SAMPLES, UNSEEN, DENOISING_STEPS = 8, 64, 32, 4
IMAGE, STATE = "observation.images.top", "observation.state"
FEATURES = {
    "input_features": {
        IMAGE: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)),
        STATE: PolicyFeature(FeatureType.STATE, (JOINTS,)),
    },
    "output_features": {"action": PolicyFeature(FeatureType.ACTION, (JOINTS,))},
    "pretrained_backbone_weights": None,
    "device": "cpu",
}


def demonstrations(count: int, horizon: int) -> dict[str, Tensor]:
    """The joints move in a line from where they are to a pose that the square's place gives."""
    images = nn.functional.interpolate(0.5 * torch.randn(count, 3, 8, 8), SIDE, mode="bilinear")
    corners = torch.randint(SIDE - SQUARE + 1, (count, 2))
    for image, (y, x) in zip(images, corners, strict=True):
        image[:, y : y + SQUARE, x : x + SQUARE] = torch.tensor([2.0, -2.0, -2.0])[:, None, None]
    goals = (2 * corners / (SIDE - SQUARE) - 1).repeat(1, JOINTS // 2)
    joints = 2 * torch.rand(count, JOINTS) - 1
    actions = joints[:, None].lerp(goals[:, None], torch.linspace(0, 1, horizon)[:, None])
    padding = torch.zeros(count, horizon, dtype=torch.bool)
    return {IMAGE: images, STATE: joints, "action": actions, "action_is_pad": padding}


class Act:
    def __init__(self) -> None:
        self.policy = ACTPolicy(ACTConfig(**FEATURES))
        self.act = self.policy.predict_action_chunk

    def batch(self, count: int) -> dict[str, Tensor]:
        return demonstrations(count, self.policy.config.chunk_size)


class Diffusion:
    def __init__(self) -> None:
        config = DiffusionConfig(**FEATURES, num_inference_steps=DENOISING_STEPS)
        self.policy = DiffusionPolicy(config)

    def act(self, batch: dict[str, Tensor]) -> Tensor:
        """Its `predict_action_chunk` reads the queues of `select_action`, and not its argument."""
        inputs = {STATE: batch[STATE], "observation.images": batch[IMAGE][:, :, None]}
        return self.policy.diffusion.generate_actions(inputs)

    def batch(self, count: int) -> dict[str, Tensor]:
        batch = demonstrations(count, self.policy.config.horizon)
        frames = self.policy.config.n_obs_steps
        return batch | {key: torch.stack([batch[key]] * frames, dim=1) for key in (IMAGE, STATE)}


def observations(case: Act | Diffusion, count: int) -> dict[str, Tensor]:
    batch = case.batch(count)
    return {key: batch[key] for key in (IMAGE, STATE)}


@torch.no_grad()
def actions_with(case: Act | Diffusion, weights: dict[str, Tensor], inputs) -> Tensor:
    """The noise is the same each time. The weights are swapped in, to save a second model."""
    tensors = case.policy.eval().state_dict(keep_vars=True)
    own = {name: tensor.data for name, tensor in tensors.items()}
    for name, tensor in weights.items():
        tensors[name].data = tensor.to(own[name].dtype)
    with torch.random.fork_rng([]):
        torch.manual_seed(12345)
        actions = case.act(inputs)
    for name, tensor in own.items():
        tensors[name].data = tensor
    return actions


def rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt())


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", choices=["act", "diffusion"])
    parser.add_argument("--first-steps", type=int, default=40)
    parser.add_argument("--steps", type=int, default=5, help="between releases")
    parser.add_argument("--releases", type=int, default=10)
    parser.add_argument("--settling", type=int, default=4, help="releases left out of the means")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = Act() if args.policy == "act" else Diffusion()
    policy, budget = case.policy, ActionBudget(MAX_ERROR)
    preset = policy.config.get_optimizer_preset()
    optimiser = preset.build(policy.get_optim_params())
    dense = sum(tensor.nbytes for tensor in policy.state_dict().values())
    print(f"{sum(p.numel() for p in policy.parameters()):,} parameters, {preset}", flush=True)

    def train(steps: int) -> float:
        for _ in range(steps):
            loss = policy.train()(case.batch(BATCH))[0]
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), preset.grad_clip_norm)
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()

    train(args.first_steps)
    training_gb, held, cast, rows = peak_gb(), {}, {}, []
    for release in range(args.releases):
        start = time.process_time()
        loss = train(args.steps)
        trained = time.process_time()
        rounded = budget(policy, observations(case, SAMPLES), act=case.act)
        budgeted = time.process_time()
        row = {"bytes": len(encode_patch(held, rounded)) if held else 0}
        row["encoding_s"], row["budget_s"] = time.process_time() - budgeted, budgeted - trained
        row["step_s"] = (trained - start) / args.steps

        unseen = observations(case, UNSEEN)
        wanted = actions_with(case, {}, unseen)
        row["stale_error"] = rms(actions_with(case, held, unseen) - wanted)  # had nothing been sent
        held = rounded
        row["error"] = rms(actions_with(case, held, unseen) - wanted)
        fresh = {name: tensor.bfloat16() for name, tensor in policy.state_dict().items()}
        row["bf16_bytes"], cast = len(encode_patch(cast, fresh)) if cast else 0, fresh
        row["bf16_error"] = rms(actions_with(case, cast, unseen) - wanted)
        rows.append(row)
        shown = row | {"own_error": budget.error, "action_rms": rms(wanted), "loss": loss}
        figures = ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
        print(f"release {release}: {figures}, peak {peak_gb():.1f} GB", flush=True)

    mean = {name: fmean(row[name] for row in rows[args.settling :]) for name in rows[0]}
    print(
        f"budget: {mean['bytes']:,.0f} bytes, {dense / mean['bytes']:.0f}x smaller than float32; "
        f"error mean {mean['error']:.4f}, most {max(row['error'] for row in rows):.4f}, "
        f"and {mean['stale_error']:.4f} for the release before\n"
        f"BF16 cast: {dense / mean['bf16_bytes']:.1f}x; error mean {mean['bf16_error']:.4f}\n"
        f"CPU time: {mean['budget_s']:.1f} s, or {mean['budget_s'] / mean['step_s']:.1f} training "
        f"steps, and {mean['encoding_s']:.1f} s to encode\n"
        f"peak memory: {peak_gb():.1f} GB, and {training_gb:.1f} GB before the first release"
    )
    for cost in budget.costs[:5]:
        print(f"{cost.name}: about {cost.bytes:,} bytes, {cost.reason}")


if __name__ == "__main__":
    main()
