"""Finds a policy's linear and convolution layers, and views each as one matrix."""

from dataclasses import dataclass
from functools import cached_property

import torch
from blake3 import blake3
from torch import Tensor, nn

from edge_pulse.budget.curvature import LAYER_TYPES


@dataclass
class Layer:
    module: nn.Module
    parameters: dict[str, Tensor]  # the weight, and then the bias if it has a row for each of it

    @cached_property
    def matrix(self) -> Tensor:
        parts = [p.detach().float().cpu().reshape(len(p), -1) for p in self.parameters.values()]
        return torch.cat(parts, dim=1)

    @cached_property
    def fingerprint(self) -> str:
        return blake3(self.matrix.numpy().view("u1").data).hexdigest(16)

    @property
    def is_trainable(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters.values())

    def tensors_of(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split a matrix like `self.matrix` into tensors like the layer's own."""
        parts = torch.split(matrix, [p[0].numel() for p in self.parameters.values()], dim=1)
        return {
            name: part.reshape(like.shape).to(like).contiguous()
            for (name, like), part in zip(self.parameters.items(), parts, strict=True)
        }


def find_layers(policy: nn.Module) -> dict[str, Layer]:
    """Return the layers by their weight's name. One that computes its parameters is left out."""
    names = {id(parameter): name for name, parameter in policy.named_parameters()}
    layers = {}
    for module in policy.modules():
        own = dict(module.named_parameters(recurse=False))
        if not isinstance(module, LAYER_TYPES) or "weight" not in own:
            continue
        parts = [own["weight"]]
        if "bias" in own and not getattr(module, "transposed", False):
            parts.append(own["bias"])
        elif "bias" not in own and getattr(module, "bias", None) is not None:
            continue
        if all(id(part) in names and part.numel() and part.is_floating_point() for part in parts):
            # Popping the names gives a weight that two layers share to the first alone.
            parameters: dict[str, Tensor] = {names.pop(id(part)): part for part in parts}
            layers[next(iter(parameters))] = Layer(module, parameters)
    return layers
