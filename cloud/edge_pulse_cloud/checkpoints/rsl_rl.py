"""Finds the actor in a checkpoint of rsl_rl, versions 1 to 6."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from edge_pulse.bundle.policy import Clip, First, Linear, PolicyDescription, Standardize, Step
from edge_pulse.codec.dtypes import Array
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import (
    Actor,
    Contents,
    Tensors,
    step_metadata,
    without_wrappers,
)
from edge_pulse_cloud.checkpoints.isaac_lab import Settings, read_settings
from edge_pulse_cloud.checkpoints.layers import (
    ACTIVATION_NAMES,
    CannotRunError,
    activation_steps,
    cells_in,
    chained,
    linears_in,
    sizes_of,
    tensors_named_by,
)
from edge_pulse_cloud.checkpoints.roles import training_roles
from edge_pulse_cloud.checkpoints.torch_files import TorchFile

_EPSILON = 1e-2  # of EmpiricalNormalization, which does not save it
_NOISE = re.compile(r"(log_)?std|distribution\.(log_)?std_param")
_TRAINING_ONLY = re.compile(
    r"(teacher|privileged|rnd|memory_[ct]|discriminator|amp|infos|return_normalizer)[._]"
)
_SINCE_VERSION_2 = re.compile(r"log_std|(actor_)?obs_norm|rnd_state_dict")
_PLAIN_MODELS = (
    None,
    "ActorCritic",
    "ActorCriticRecurrent",
    "StudentTeacher",
    "StudentTeacherRecurrent",
    "MLPModel",
    "RNNModel",
)
_STATE_DEPENDENT = "HeteroscedasticGaussianDistribution"


@dataclass(frozen=True)
class Layout:
    key: str
    mlp: str
    rnn: str  # before the MLP, if the actor is recurrent
    normalisers: tuple[str, ...]

    @property
    def sections(self) -> tuple[str, ...]:
        """Where Isaac Lab's settings may describe the actor."""
        return self.key.removesuffix("_state_dict"), "policy", "actor"


# Version 1 has no normaliser, 2 keeps it beside the model and 3 inside it. From 4 on, the actor is
# a model of its own. A student is the actor that distillation trains.
_LAYOUTS = (
    Layout(
        "model_state_dict", "actor", "memory_a.rnn", ("actor_obs_normalizer", "obs_norm_state_dict")
    ),
    Layout(
        "model_state_dict",
        "student",
        "memory_s.rnn",
        ("student_obs_normalizer", "obs_norm_state_dict"),
    ),
    Layout("actor_state_dict", "mlp", "rnn.rnn", ("obs_normalizer",)),
    Layout("student_state_dict", "mlp", "rnn.rnn", ("obs_normalizer",)),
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
    roles, modules = training_roles(tensors), _modules(file.root[layout.key])
    weights = {n: tensors[n] for n in tensors if n not in roles and not _TRAINING_ONLY.match(n)}
    settings = read_settings(path, layout.sections)
    names = [*tensors, *(modules or ())]
    may_be_version_1 = layout is _LAYOUTS[0] and not any(map(_SINCE_VERSION_2.match, names))
    activation_of = partial(_activation, path, activation, settings, may_be_version_1)
    actor = _actor(weights, layout, modules, settings, activation_of)
    metadata, notes = step_metadata(file.root.get("iter")), _notes_on(settings, actor)
    return Contents(
        "an rsl_rl checkpoint", tensors, actor, metadata, notes, ("activation",), "rsl_rl"
    )


def live_actor(weights: dict[str, Array], classes: dict[str, str], limit: float | None) -> Actor:
    """Of a model of rsl_rl 4 or later in this process. `classes` are those of its modules."""
    settings = Settings(clip_actions=limit, distribution_class=classes.get("distribution"))
    activation = partial(activation_steps, classes["mlp.1"])
    return _actor(weights, _LAYOUTS[2], set(classes), settings, activation)


def _actor(
    weights: dict[str, Array],
    layout: Layout,
    modules: set[str] | None,
    settings: Settings,
    activation: Callable[[], tuple[Step, ...]],
) -> Actor:
    try:
        description = _describe(weights, layout, modules, settings, activation)
    except CannotRunError as reason:
        return Actor(weights, None, str(reason))
    return Actor({name: weights[name] for name in tensors_named_by(description.steps)}, description)


def _notes_on(settings: Settings, actor: Actor) -> tuple[str, ...]:
    notes = [f"activation {settings.activation} from {settings.path}"] * bool(settings.activation)
    if settings.clip_actions:
        rest = "" if actor.description else "; your runtime must apply it"
        notes.append(f"clip_actions {settings.clip_actions:g} from {settings.path}{rest}")
    if actor.description and _short(settings.model_class) not in _PLAIN_MODELS:
        notes.append(
            f"warning: the run used the class {settings.model_class}; if that does more than "
            "rsl_rl's own, actions will differ, so check them with --probes"
        )
    return tuple(notes)


def _short(class_name: str | None) -> str | None:
    return class_name and re.split("[.:]", class_name)[-1]


def _activation(
    path: Path, given: str | None, settings: Settings, may_be_version_1: bool
) -> tuple[Step, ...]:
    def meanings(name: str) -> set[tuple[Step, ...]]:
        is_ambiguous = may_be_version_1 and re.sub("[-_ ]", "", name.lower()) == "crelu"
        return {activation_steps(name), activation_steps("relu" if is_ambiguous else name)}

    try:
        stated = meanings(settings.activation) if settings.activation else set()
    except CannotRunError as unknown:  # a fork's own name, for which the option may stand in
        if given is None:
            raise EdgePulseError(
                f"in {settings.path}, {unknown}; if it equals one of them, pass --activation, "
                "and else ship an ONNX export with --files"
            ) from None
        stated = set()
    if not (given or stated):
        raise EdgePulseError(
            f"{path} does not say which activation it used; pass --activation with the one in the "
            f"run's configuration ({ACTIVATION_NAMES})"
        )
    possible = meanings(given) & (stated or meanings(given)) if given else stated
    if not possible:
        raise EdgePulseError(
            f"{settings.path} says that the run used {settings.activation}, not {given}; leave out "
            "--activation, or move the checkpoint away if it is of another run"
        )
    if len(possible) > 1:
        raise EdgePulseError(
            f"crelu means ReLU in rsl_rl 1 and CELU from 2.2 on, and {path} does not show which "
            "saved it; pass --activation relu for rsl_rl 1 (legged_gym), or else --activation celu"
        )
    return possible.pop()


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
    settings: Settings,
    activation: Callable[[], tuple[Step, ...]],  # asked for only if the actor can be run
) -> PolicyDescription:
    distribution = _short(settings.distribution_class)
    if distribution not in (None, "GaussianDistribution", _STATE_DEPENDENT):
        raise CannotRunError(f"its actions pass through a {distribution}")
    cells, layers = cells_in(weights, layout.rnn), linears_in(weights, layout.mlp)
    used = tensors_named_by([*cells, *layers])
    normaliser = next((name for name in layout.normalisers if f"{name}._mean" in weights), None)
    for name in weights:
        is_statistic = normaliser and name.startswith(f"{normaliser}.")
        if name not in used and not is_statistic and not _NOISE.fullmatch(name):
            raise CannotRunError(f"{name!r} is no part of a plain MLP, LSTM or GRU")
    sizes = sizes_of(weights, [*cells, *layers])
    before: list[Step] = []
    if normaliser:
        mean, std = f"{normaliser}._mean", f"{normaliser}._std"
        if weights[mean].size != sizes[0]:
            raise CannotRunError("its normaliser and its first layer differ in size")
        before = [Standardize(mean, std, _EPSILON)]
    elif settings.is_normalised:
        raise EdgePulseError(
            f"{settings.path} says that the run normalised its observations, and the checkpoint "
            "holds no normaliser; use the one that rsl_rl saved, or move it away if it is of "
            "another run"
        )
    actions = _action_size(weights, layout, modules, layers, distribution)
    after: list[Step] = [First(actions)] if actions != sizes[-1] else []
    if limit := settings.clip_actions:  # as RslRlVecEnvWrapper.step does
        after.append(Clip(-limit, limit))
    steps = (*before, *cells, *chained(layers, activation()), *after)
    return PolicyDescription(sizes[0], actions, steps)


def _action_size(
    weights: Mapping[str, Array],
    layout: Layout,
    modules: set[str] | None,
    layers: list[Linear],
    distribution: str | None,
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
    if layout.key != "model_state_dict" and distribution != _STATE_DEPENDENT:
        raise CannotRunError("it does not say whether its outputs are a Gaussian's or a Beta's")
    return outputs // 2
