"""Finds the actor in a checkpoint of rsl_rl, versions 1 to 5."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge_pulse.bundle.policy import First, Linear, PolicyDescription, Standardize, Step
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import (
    Actor,
    Contents,
    Tensors,
    step_metadata,
    without_wrappers,
)
from edge_pulse_cloud.checkpoints.layers import (
    ACTIVATION_NAMES,
    CannotRunError,
    activation_steps,
    chained,
    linears_in,
    sizes_of,
    tensors_named_by,
)
from edge_pulse_cloud.checkpoints.selection import training_role
from edge_pulse_cloud.checkpoints.torch_files import TorchFile

_EPSILON = 1e-2  # of EmpiricalNormalization, which does not save it
_NOISE = re.compile(r"(log_)?std|distribution\.(log_)?std_param")
_TRAINING_ONLY = re.compile(r"(teacher|privileged|rnd|memory_[ct]|discriminator|amp|infos)[._]")
_RECURRENT = re.compile(r"(memory_[as]|rnn)\.")
_ACTIVATION = re.compile(r"""^ *activation: *["']?(\w+)""", re.MULTILINE)
_MAX_CONFIGURATION_BYTES = 2**20


@dataclass(frozen=True)
class Layout:
    key: str
    mlp: str
    normalisers: tuple[str, ...]


# Version 1 has no normaliser, 2 keeps it beside the model and 3 inside it. From 4 on, the actor is
# a model of its own. A student is the actor that distillation trains.
_LAYOUTS = (
    Layout("model_state_dict", "actor", ("actor_obs_normalizer", "obs_norm_state_dict")),
    Layout("model_state_dict", "student", ("student_obs_normalizer", "obs_norm_state_dict")),
    Layout("actor_state_dict", "mlp", ("obs_normalizer",)),
    Layout("student_state_dict", "mlp", ("obs_normalizer",)),
)


def layout_of(root: Any) -> Layout | None:
    for layout in _LAYOUTS:
        model = root.get(layout.key) if isinstance(root, dict) else None
        if isinstance(model, dict):
            names = [without_wrappers(name) for name in model if isinstance(name, str)]
            is_from_rsl_rl = "iter" in root or any(map(_NOISE.fullmatch, names))
            if is_from_rsl_rl and f"{layout.mlp}.0.weight" in names:
                return layout
    return None


def read_rsl_rl(file: TorchFile, layout: Layout, path: Path, activation: str | None) -> Contents:
    tensors = Tensors(path)
    file.add_to(tensors, unwrap=layout.key)
    weights = {
        name: tensors[name]
        for name in tensors
        if not training_role(name, tensors) and not _TRAINING_ONLY.match(name)
    }
    activation, notes = _activation_for(path, activation)
    try:
        description = _describe(weights, layout, _modules(file.root[layout.key]), path, activation)
    except CannotRunError as reason:
        actor = Actor(weights, None, str(reason))
    else:
        needed = tensors_named_by(description.steps)
        actor = Actor({name: weights[name] for name in needed}, description)
    metadata = step_metadata(file.root.get("iter"))
    return Contents("an rsl_rl checkpoint", tensors, actor, metadata, notes, ("activation",))


def _activation_for(path: Path, given: str | None) -> tuple[str | None, tuple[str, ...]]:
    """Isaac Lab saves the run's configuration beside its checkpoints."""
    configuration = path.parent / "params" / "agent.yaml"
    if not configuration.is_file():
        return given, ()
    with configuration.open(encoding="utf-8-sig", errors="replace") as file:
        named = set(_ACTIVATION.findall(file.read(_MAX_CONFIGURATION_BYTES)))
    if len(named) != 1:
        return given, ()
    name = named.pop()
    try:
        steps = activation_steps(name)
    except CannotRunError:
        return given, ()
    if given and activation_steps(given) != steps:
        raise EdgePulseError(
            f"{configuration} says that the run used {name}, not {given}; leave out --activation, "
            "or move the checkpoint away if it is of another run"
        )
    return name, (f"activation {name} from {configuration}",)


def _modules(state_dict: Any) -> set[str] | None:
    """The names of all submodules, even those without tensors, if the file kept them."""
    state = getattr(state_dict, "state", None)
    if not isinstance(state, dict) or "_metadata" not in state:
        return None
    return {without_wrappers(name) for name in state["_metadata"] if isinstance(name, str)}


def _describe(
    weights: Mapping[str, Array],
    layout: Layout,
    modules: set[str] | None,
    path: Path,
    activation: str | None,
) -> PolicyDescription:
    if any(map(_RECURRENT.match, weights)):
        raise CannotRunError("it is recurrent")
    layers = linears_in(weights, layout.mlp)
    used = tensors_named_by(layers)
    normaliser = next((name for name in layout.normalisers if f"{name}._mean" in weights), None)
    for name in weights:
        is_statistic = normaliser and name.startswith(f"{normaliser}.")
        if name not in used and not is_statistic and not _NOISE.fullmatch(name):
            raise CannotRunError(f"{name!r} is no part of a plain MLP")
    sizes = sizes_of(weights, layers)
    before: list[Step] = []
    if normaliser:
        mean, std = f"{normaliser}._mean", f"{normaliser}._std"
        if weights[mean].size != sizes[0]:
            raise CannotRunError("its normaliser and its first layer differ in size")
        before = [Standardize(mean, std, _EPSILON)]
    actions = _action_size(weights, layout, modules, layers)
    if activation is None:
        raise EdgePulseError(
            f"{path} does not say which activation it used; pass --activation with the one in the "
            f"run's configuration ({ACTIVATION_NAMES})"
        )
    after = [First(actions)] if actions != sizes[-1] else []
    steps = (*before, *chained(layers, activation_steps(activation)), *after)
    return PolicyDescription(sizes[0], actions, steps)


def _action_size(
    weights: Mapping[str, Array], layout: Layout, modules: set[str] | None, layers: list[Linear]
) -> int:
    outputs = len(weights[layers[-1].weight])
    has_noise = any(map(_NOISE.fullmatch, weights))
    if modules is None and not has_noise:
        raise CannotRunError("it does not show whether its last layer gives actions or noise too")
    if f"{layout.mlp}.{2 * len(layers) - 1}" not in (modules or ()):
        return outputs
    if has_noise or outputs % 2:
        raise CannotRunError("a module that the file does not name follows its last layer")
    # The last layer is unflattened into two rows. Until version 3 the first is always the mean.
    if layout.key != "model_state_dict":
        raise CannotRunError("it does not say whether its outputs are a Gaussian's or a Beta's")
    return outputs // 2
