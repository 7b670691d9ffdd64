"""From a checkpoint to the torch module that acts as a robot would, and from new weights back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from torch import Tensor

from edge_pulse.bundle.policy import (
    POLICY_FILE,
    PolicyDescription,
    onnx_files,
    parse_description,
    torchscript_files,
)
from edge_pulse.errors import EdgePulseError
from edge_pulse.extras import require_extra
from edge_pulse_cloud.checkpoints import Checkpoint
from edge_pulse_cloud.rounding.steps import StepsModel

if TYPE_CHECKING:
    from edge_pulse_cloud.rounding.onnx_files import OnnxModel

Model: TypeAlias = "StepsModel | OnnxModel"
_REMEDY = "export the policy to ONNX, or leave out --action-error"


def model_of(checkpoint: Checkpoint) -> Model:
    files = checkpoint.files
    description = parse_description(files[POLICY_FILE]) if POLICY_FILE in files else None
    if checkpoint.weights:
        if isinstance(description, PolicyDescription):
            return StepsModel(description, checkpoint.weights)
        verdict = checkpoint.notes[-1].partition(";")[0]
        raise EdgePulseError(f"--action-error must run the policy, and it is {verdict}; {_REMEDY}")
    if isinstance(description, PolicyDescription) or not onnx_files(files):
        raise EdgePulseError(
            f"among files, --action-error rounds only an ONNX model that robots run; {_REMEDY}"
        )
    if programs := torchscript_files(files):
        # It would cost its whole patch, and robots that run it would act otherwise.
        raise EdgePulseError(
            f"{programs[0]} is TorchScript, which --action-error cannot round; publish the ONNX "
            "model without it"
        )
    require_extra("cloud,onnx", "onnx", "onnxruntime")
    from edge_pulse_cloud.rounding.onnx_files import OnnxModel

    return OnnxModel(files, description.action_output if description else None)


def with_weights(checkpoint: Checkpoint, model: Model, weights: Mapping[str, Tensor]) -> Checkpoint:
    if not isinstance(model, StepsModel):
        return replace(checkpoint, files=model.files_with(weights))
    # What is rounded ships in float32, in which robots compute. The rest stays as it was.
    rounded = {
        name: tensor.numpy()
        for name, tensor in weights.items()
        if not np.array_equal(tensor.numpy(), checkpoint.weights[name].astype(np.float32))
    }
    return replace(checkpoint, weights=checkpoint.weights | rounded)
