"""Reads the zip that Stable-Baselines3's `model.save` writes, and its VecNormalize file."""

import base64
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_pulse.codec.dtypes import Array
from edge_pulse.containers.pickles import Name, Record, Unpickler
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.archives import Archive
from edge_pulse_cloud.checkpoints.contents import (
    Contents,
    IncompleteError,
    Tensors,
    reading,
    step_metadata,
)
from edge_pulse_cloud.checkpoints.layers import activation_steps
from edge_pulse_cloud.checkpoints.options import NO_NORMALIZER, ReadOptions
from edge_pulse_cloud.checkpoints.pickled_arrays import array_of, is_array, number_of
from edge_pulse_cloud.checkpoints.sb3_policy import FLATTEN, Normaliser, Sb3Policy, actor_of
from edge_pulse_cloud.checkpoints.torch_files import read_torch_bytes

_POLICY = "policy.pth"
_TORCH_ACTIVATIONS = "torch.nn.modules."

_MAX_BYTES = 256 * 2**20
_NAMED = re.compile("vec_?norm", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*)_(\d+)_steps")
_REMEDY = f"name it with --normalizer FILE, or pass --normalizer {NO_NORMALIZER} to do without"
_GOAL_NOTE = "it is goal-conditioned (HER): give it the observation, followed by the desired goal"
_HARMLESS_MISFIT = 0.1  # RMS, in standard deviations
_MOST_COUNT_RATIO = 1.1


@dataclass(frozen=True)
class Traces:
    """What a model's zip shows of its normaliser."""

    was_normalised: bool | None  # None if it does not show
    steps: int | None
    last_observation: tuple[Array, Array] | None  # raw, and as the policy saw it; off-policy only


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
    notes = (note, _GOAL_NOTE) if policy.has_goal and actor.description else (note,)
    used = ("activation", "normalizer")
    return Contents(
        "a Stable-Baselines3 model", tensors, actor, metadata, notes, used, "Stable-Baselines3"
    )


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
        observation_keys=_observation_keys(data),
    )


def _observation_keys(data: dict[str, Any]) -> tuple[str, ...]:
    space = _field(data, "observation_space")
    parts = space.fields.get("spaces") if isinstance(space, Record) else None
    if isinstance(parts, dict):
        return tuple(key for key in parts if isinstance(key, str))
    # SB3 1.0's HER shows the model a Box, and saves its own settings with it.
    return ("observation", "desired_goal") if "goal_selection_strategy" in data else ()


def _box(space: Any) -> dict[str, Any] | None:
    """By its fields, since an environment may have a subclass of its own."""
    return (
        space.fields if isinstance(space, Record) and {"low", "high"} <= {*space.fields} else None
    )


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


def normaliser_for(
    model: Path, given: Path | str | None, traces: Traces
) -> tuple[Normaliser | None, str]:
    """The normaliser, if observations were normalised, and a note on where it came from."""
    if given == NO_NORMALIZER:
        return None, "no normaliser, as asked"
    if given is None and traces.was_normalised is False:
        return None, "no normaliser: the model trained without VecNormalize"
    path = Path(given).expanduser() if given else find_normaliser(model)
    if path is None and traces.was_normalised:
        raise IncompleteError(
            f"{model} trained under VecNormalize, and its statistics are not beside it; {_REMEDY}, "
            "as is right if it normalised only rewards"
        )
    if path is None and (other := _of_another_checkpoint(model)):
        raise IncompleteError(
            f"{model} has no normaliser of its own, though its run seems to use one ({other}); "
            f"{_REMEDY}"
        )
    if path is None:
        return None, "no VecNormalize file lies beside it; if there is one, pass --normalizer FILE"
    with reading(path):
        normaliser, count = _read(path)
    if normaliser is None:
        return None, f"no normaliser: {path} has norm_obs off"
    if not given and not _NUMBERED.fullmatch(path.stem) and _is_worse_than_none(normaliser, traces):
        raise IncompleteError(
            f"{path} does not fit the last observation in {model}, so it seems to be another "
            f"run's; if the model has a normaliser, {_REMEDY}"
        )
    note, steps = f"normaliser from {path}", traces.steps
    if steps and count and max(count / steps, steps / count) > _MOST_COUNT_RATIO:
        note += (
            f"; warning: it has seen {count:,.0f} observations and the model {steps:,}, so unless "
            "it was frozen they were not saved together, and actions may differ from the model's"
        )
    return normaliser, note


def _is_worse_than_none(normaliser: Normaliser, traces: Traces) -> bool:
    mean, var = normaliser.mean, normaliser.var
    if not (traces.last_observation and isinstance(mean, np.ndarray)):
        return False
    raw, seen = traces.last_observation
    if not raw.size or not raw.shape[1:] == mean.shape == np.shape(var):  # type: ignore[arg-type]
        return False
    with np.errstate(all="ignore"):
        scaled = (raw - mean) / np.sqrt(np.asarray(var) + normaliser.epsilon)
        misfit, misfit_without = (
            np.sqrt(np.mean(np.square(guess - seen)))
            for guess in (np.clip(scaled, -normaliser.clip, normaliser.clip), raw)
        )
    return bool(misfit > max(misfit_without, _HARMLESS_MISFIT))


def _of_another_checkpoint(model: Path) -> Path | None:
    """A normaliser that shows the run to have one. EvalCallback often saves in a subfolder."""
    near = sorted(model.parent.glob("*_vecnormalize_*_steps.pkl"))
    if model.stem == "best_model":
        near += sorted(filter(_is_normaliser, model.resolve().parent.parent.glob("*.pkl")))
    return near[0] if near else None


def find_normaliser(model: Path) -> Path | None:
    folder = model.parent
    beside = sorted(path for path in folder.glob("*.pkl") if _is_normaliser(path))
    if numbered := _NUMBERED.fullmatch(model.stem):  # CheckpointCallback's names
        start = f"{numbered[1]}_vecnormalize_"
        own = folder / f"{start}{numbered[2]}_steps.pkl"
        if own in beside:
            return own
        if any(path.name.startswith(start) for path in beside):
            raise IncompleteError(f"{model} is incomplete without {own.name}; {_REMEDY}")
    beside = [path for path in beside if not _NUMBERED.fullmatch(path.stem)]
    # RL Zoo keeps it in a folder named after the task. One with a model in it is another run.
    below = sorted(folder.glob("*/vecnormalize.pkl"))
    for candidates in (
        [path for path in below if path.parent.name == model.stem],
        [path for path in beside if _owner(path) == model.stem],
        [path for path in beside if not (folder / f"{_owner(path)}.zip").exists()],
        [path for path in below if _is_unclaimed(path.parent)],
    ):
        if len(candidates) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in candidates[:5])
            raise EdgePulseError(f"the normaliser of {model} may be any of {names}; {_REMEDY}")
        if candidates:
            return candidates[0]
    return None


def _owner(path: Path) -> str:
    return re.sub(r"[-_.]?vec_?norm[a-z]*[-_.]?", "", path.stem, flags=re.IGNORECASE)


def _is_unclaimed(folder: Path) -> bool:
    if (folder / "config.yml").exists():  # RL Zoo's, which also serves best_model.zip
        return True
    return not any(folder.glob("*.zip")) and not (folder.parent / f"{folder.name}.zip").exists()


def _is_normaliser(path: Path) -> bool:
    if not path.is_file():
        return False
    if _NAMED.search(path.name):  # even if nothing is written yet
        return True
    try:
        with path.open("rb") as file:
            return b"VecNormalize" in file.read(128)
    except OSError:
        return False


def _read(path: Path) -> tuple[Normaliser | None, float]:
    """Also returns how many observations it has seen, or 0 if that is unknown."""
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise EdgePulseError(f"{path} is not a file of at most {_MAX_BYTES} bytes; check the path")
    wrapper = Unpickler(path.read_bytes()).load()
    if not isinstance(wrapper, Record) or "norm_obs" not in wrapper.fields:
        raise EdgePulseError(f"{path} was not written by VecNormalize.save; pass one that was")
    fields = wrapper.fields
    if not fields["norm_obs"]:
        return None, 0
    statistics = fields["obs_rms"]
    mean, var = (
        {key: array_of(each.fields[name]) for key, each in statistics.items()}
        if isinstance(statistics, dict)
        else array_of(statistics.fields[name])
        for name in ("mean", "var")
    )
    count = 0 if isinstance(statistics, dict) else number_of(statistics.fields.get("count", 0))
    epsilon, clip = number_of(fields["epsilon"]), number_of(fields["clip_obs"])
    return Normaliser(mean, var, epsilon, clip), float(count)
