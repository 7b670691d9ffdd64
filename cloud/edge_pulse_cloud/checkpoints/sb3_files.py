"""Reads the zip that Stable-Baselines3's `model.save` writes."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_pulse.containers.pickles import Name, Record, Unpickler
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.archives import Archive
from edge_pulse_cloud.checkpoints.contents import Contents, Tensors, step_metadata
from edge_pulse_cloud.checkpoints.layers import activation_steps
from edge_pulse_cloud.checkpoints.options import ReadOptions
from edge_pulse_cloud.checkpoints.pickled_arrays import array_of, is_array, number_of
from edge_pulse_cloud.checkpoints.sb3_policy import FLATTEN, Sb3Policy, actor_of
from edge_pulse_cloud.checkpoints.torch_files import read_torch_bytes
from edge_pulse_cloud.checkpoints.vec_normalize import Traces, normaliser_for

_POLICY = "policy.pth"
_TORCH_ACTIVATIONS = "torch.nn.modules."


def is_sb3(archive: Archive) -> bool:
    return "data" in archive.names and _POLICY in archive.names


def read_sb3(archive: Archive, path: Path, options: ReadOptions) -> Contents:
    data = json.loads(archive.read("data"))
    tensors = Tensors(path)
    read_torch_bytes(archive.read(_POLICY), path).add_to(tensors)
    policy = _with_activation(_policy_in(data), options.activation, path)
    normaliser, note = normaliser_for(path, options.normalizer, _traces_in(data))
    actor = actor_of(tensors, policy, normaliser)
    for name in archive.names:
        if name.endswith(".pth") and name != _POLICY:
            read_torch_bytes(archive.read(name), path).add_to(tensors, name.removesuffix("pth"))
    metadata = step_metadata(data.get("num_timesteps"))
    used = ("activation", "normalizer")
    return Contents("a Stable-Baselines3 model", tensors, actor, metadata, (note,), used)


def _field(data: dict[str, Any], key: str) -> Any:
    """SB3 keeps whatever is not JSON as a cloudpickle."""
    value = data.get(key)
    if isinstance(value, dict) and ":serialized:" in value:
        return Unpickler(base64.b64decode(value[":serialized:"])).load()
    return value


def _policy_in(data: dict[str, Any]) -> Sb3Policy:
    settings = _field(data, "policy_kwargs") or {}
    observations = _box(_field(data, "observation_space"))
    actions = _box(_field(data, "action_space"))
    activation, extractor = settings.get("activation_fn"), settings.get("features_extractor_class")
    return Sb3Policy(
        policy_class=_class_name(_field(data, "policy_class")),
        observation_shape=array_of(observations["low"]).shape if observations else None,
        action_limits=(array_of(actions["low"]), array_of(actions["high"])) if actions else None,
        activation=_class_name(activation) if activation else None,
        extractor=_class_name(extractor) if extractor else FLATTEN,
        squash_output=bool(settings.get("squash_output")),
        clip_mean=number_of(settings.get("clip_mean", Sb3Policy.clip_mean)),
    )


def _box(space: Any) -> dict[str, Any] | None:
    return space.fields if isinstance(space, Record) and space.name.endswith(".Box") else None


def _class_name(value: Any) -> str:
    return value.text if isinstance(value, Name) else "<defined by the training script>"


def _with_activation(policy: Sb3Policy, given: str | None, path: Path) -> Sb3Policy:
    """`--activation` stands in for a custom class, and never overrules one of torch's."""
    if given is None:
        return policy
    if policy.activation and not policy.activation.startswith(_TORCH_ACTIVATIONS):
        return replace(policy, activation=given)
    if activation_steps(policy.activation_name) != activation_steps(given):
        raise EdgePulseError(
            f"{path} was trained with {policy.activation_name}, not {given}; leave out --activation"
        )
    return policy


def _traces_in(data: dict[str, Any]) -> Traces:
    seen, raw = _field(data, "_last_obs"), _field(data, "_last_original_obs")
    steps = step_metadata(data.get("num_timesteps")).get("step")
    if "buffer_size" not in data:  # On-policy models keep a raw observation only under it.
        return Traces(True if raw is not None else False if seen is not None else None, steps, None)
    # Off-policy models keep the same observation twice under it, and else two consecutive ones.
    space = _box(_field(data, "observation_space"))
    if not (space and is_array(seen) and is_array(raw)):
        return Traces(None, steps, None)
    seen, raw, low, high = map(array_of, (seen, raw, space["low"], space["high"]))
    if not (seen.shape == raw.shape and raw.shape[1:] == low.shape):
        return Traces(True if seen.dtype != raw.dtype else None, steps, None)
    is_seen_inside, is_raw_inside = (((low <= x) & (x <= high)).all() for x in (seen, raw))
    was_normalised = seen.dtype != raw.dtype or (is_raw_inside and not is_seen_inside)
    return Traces(True if was_normalised else None, steps, (raw, seen))
