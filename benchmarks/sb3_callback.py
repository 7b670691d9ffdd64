"""Bytes per release through the Stable-Baselines3 callback, on one PPO run with SB3's defaults."""

from statistics import fmean

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from edge_pulse import Publisher, encode_patch
from edge_pulse.bundle.release import pack
from edge_pulse_cloud.sb3 import PublishCallback
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.sites import new_site

UPDATES = 16
SETTINGS = {"exact": {}, "bf16": {"precision": "bf16"}, "budget": {"action_error": 0.01}}


def patch_bytes(releases, with_probes=True, with_statistics=True):
    packed = [
        pack(
            {k: v for k, v in each.weights.items() if with_statistics or "obs_" not in k},
            {k: v for k, v in each.files.items() if with_probes or k != "gates.json"},
            each.metadata,
        )
        for each in releases
    ]
    return fmean(map(len, map(encode_patch, packed, packed[1:])))


def main():
    with new_site(devices=0) as site, LocalBroker() as broker:
        model = PPO("MlpPolicy", VecNormalize(make_vec_env("HalfCheetah-v5", seed=0)), seed=0)
        callbacks = [
            PublishCallback(site.fleet, broker.url, channel, every_s=3600, **options)
            for channel, options in SETTINGS.items()
        ]
        releases = {channel: [] for channel in SETTINGS}
        for _ in range(UPDATES):  # one update, and so one release, for each call
            model.learn(model.n_steps, callback=callbacks, reset_num_timesteps=False)
            for channel, found in releases.items():
                with Publisher(site.fleet, broker.url, channel) as publisher:
                    found.append(publisher.latest)
    for channel, found in releases.items():
        whole = patch_bytes(found)
        print(
            f"{channel}: {whole:.0f} bytes per patch, of which probes "
            f"{whole - patch_bytes(found, with_probes=False):.0f} and statistics "
            f"{whole - patch_bytes(found, with_statistics=False):.0f}; "
            f"dense {sum(tensor.nbytes for tensor in found[-1].weights.values())}"
        )
    errors = [release.metadata["action_error"] for release in releases["budget"]]
    print(f"action error under the budget: mean {fmean(errors):.4f}, most {max(errors):.4f}")


if __name__ == "__main__":
    main()
