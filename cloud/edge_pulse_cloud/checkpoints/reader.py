"""Reads a checkpoint into the parts of a release."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edge_pulse import Publisher, Receipt
from edge_pulse.bundle.gates import Gates
from edge_pulse.bundle.policy import POLICY_FILE, Gru, Linear, Lstm, PolicyDescription
from edge_pulse.catalogue.provenance import guessed
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import MAX_TENSORS
from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import Actor, NotACheckpointError, reading
from edge_pulse_cloud.checkpoints.folder_checks import checked_files
from edge_pulse_cloud.checkpoints.folders import read_files
from edge_pulse_cloud.checkpoints.formats import open_contents
from edge_pulse_cloud.checkpoints.layers import sizes_of
from edge_pulse_cloud.checkpoints.options import ReadOptions
from edge_pulse_cloud.checkpoints.selection import select, taken_note

_DEFAULTS = ReadOptions()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The arguments of `Publisher.publish`, and notes on what was taken, left out and why."""

    weights: dict[str, Array]
    files: dict[str, bytes]
    metadata: dict[str, Any]
    gates: Gates | None
    notes: list[str]
    source: dict[str, object] = field(default_factory=dict)  # what is known of its provenance

    def publish_to(self, publisher: Publisher) -> Receipt:
        return publisher.publish(
            self.weights,
            files=self.files,
            metadata=self.metadata,
            gates=self.gates,
            provenance=guessed(self.source) | publisher.provenance,  # the user's word comes first
        )

    def with_source(self, **facts: object) -> "Checkpoint":
        return replace(self, source={**self.source, **facts})


def read_checkpoint(path: Path, options: ReadOptions = _DEFAULTS) -> Checkpoint:
    path = Path(path).expanduser()
    if options.files:
        files = read_files(path)
        size = sum(map(len, files.values()))
        count = "1 file" if len(files) == 1 else f"{len(files)} files"
        note = f"took {count} with {size:,} bytes from {path}"
        gates = _gates(options, None)
        files = checked_files(path, files, options, gates)
        return Checkpoint({}, files, {}, gates, [note], _source_of(path, None))

    with reading(path), ExitStack() as open_files:
        contents = open_contents(path, options, open_files)
        if not contents.tensors:
            raise NotACheckpointError(f"{path} holds no tensors; to ship it as it is, pass --files")
        names, left_out = select(contents, options)
        if not names:
            raise EdgePulseError(
                f"nothing of {path} is left to ship ({'; '.join(left_out)}); pass --include"
            )
        if len(names) > MAX_TENSORS:
            raise EdgePulseError(
                f"{path} has {len(names)} tensors to ship, and the most is {MAX_TENSORS}; "
                "leave some out with --exclude, or join small ones"
            )
        own = contents.actor.weights if contents.actor else {}
        weights = {name: own[name] if name in own else contents.tensors[name] for name in names}
    description, verdict = _verdict(contents.actor, weights)
    notes = [f"{path} is {contents.kind}", *contents.notes]
    notes += [
        f"--{option} does not apply to it, and was not used"
        for option in ("activation", "normalizer")
        if getattr(options, option) and option not in contents.options_used
    ]
    notes += [taken_note(weights, contents), *left_out, verdict]
    files = {POLICY_FILE: description.to_json()} if description else {}
    gates, source = _gates(options, description), _source_of(path, contents.trainer)
    return Checkpoint(weights, files, contents.metadata, gates, notes, source)


def _source_of(path: Path, trainer: str | None) -> dict[str, object]:
    """No whole path, since the dashboard has no login. rsl_rl names a run's folder after it."""
    path = Path(os.path.abspath(path))  # noqa: PTH100, as `resolve` would follow links
    name = f"{path.parent.name}/{path.name}" if path.name == "pretrained_model" else path.name
    return {
        "file": name,
        "trainer": trainer,
        "run": path.parent.name if trainer == "rsl_rl" else None,
    }


def _verdict(
    actor: Actor | None, weights: dict[str, Array]
) -> tuple[PolicyDescription | None, str]:
    plain = f"plain tensors, without the {POLICY_FILE} that `agent --robot` needs, because"
    if actor is None:
        return None, f"{plain} the file does not say how to run them"
    if actor.description is None:
        return None, f"{plain} {actor.reason}; an ONNX export can be shipped with --files"
    if missing := [name for name in actor.weights if name not in weights]:
        return None, f"{plain} {missing[0]!r} is excluded"
    description = actor.description
    layers = [step for step in description.steps if isinstance(step, Linear | Lstm | Gru)]
    sizes = "-".join(map(str, sizes_of(weights, layers)))
    steps = ", ".join(str(step.__struct_config__.tag) for step in description.steps)
    return description, f"{POLICY_FILE} runs it as {sizes}: {steps}"


def _gates(options: ReadOptions, policy: PolicyDescription | None) -> Gates | None:
    if options.robot_id is None and options.joints is None and options.probes is None:
        return None
    if policy and options.joints and len(options.joints) != policy.action_size:
        raise EdgePulseError(
            f"--joints names {len(options.joints)} joints and the policy gives "
            f"{policy.action_size} actions; name one joint for each action"
        )
    observations, actions = _probes(options.probes, policy) if options.probes else (None, None)
    return Gates(options.robot_id, options.joints, observations, actions, options.probe_tolerance)


def _probes(path: Path, policy: PolicyDescription | None) -> tuple[Array, Array]:
    remedy = "write it with np.savez(file, observations=..., actions=...), one pair to a row"
    try:
        with reading(path), ExitStack() as open_files:
            arrays = open_contents(path.expanduser(), _DEFAULTS, open_files).tensors
            if "observations" not in arrays or "actions" not in arrays:
                raise NotACheckpointError
            observations, actions = arrays["observations"], arrays["actions"]
    except NotACheckpointError:
        raise EdgePulseError(f"{path} holds no probes; {remedy}") from None
    sizes = observations.shape[-1:] + actions.shape[-1:]
    if policy and sizes != (policy.observation_size, policy.action_size):
        raise EdgePulseError(
            f"the probes in {path} have shapes {observations.shape} and {actions.shape}, and the "
            f"policy turns {policy.observation_size} values into {policy.action_size}; {remedy}"
        )
    return observations, actions
