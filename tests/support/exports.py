"""Real exports of a small policy, as the files of a release."""

import warnings
import zipfile
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

OBSERVATIONS = 11


def consecutive_policies():
    """Yield one 64-64 policy twice, with some training in between."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Linear(OBSERVATIONS, 64), nn.Linear(64, 64), nn.Linear(64, 3)
        inputs, targets = torch.randn(64, OBSERVATIONS), torch.randn(64, 3)
    policy = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]).eval()
    yield policy
    optimiser = torch.optim.Adam(policy.parameters(), 3e-4)
    for _ in range(10):
        optimiser.zero_grad()
        (policy(inputs) - targets).square().mean().backward()
        optimiser.step()
    yield policy


def _onnx(**options):
    # With three axes, the older exporter transposes the weights and names them onnx::MatMul_N.
    example = (torch.zeros(1, 1, OBSERVATIONS),)
    return lambda policy, path: torch.onnx.export(policy, example, path, verbose=False, **options)


def _nested_zip(policy, path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("policy.pth", "w") as entry:
        torch.save(policy.state_dict(), entry)


EXPORTERS = {
    "onnx": _onnx(dynamo=False),
    "onnx_external": _onnx(dynamo=True, external_data=True),
    "torchscript": lambda policy, path: torch.jit.script(policy).save(path),
    "checkpoint": lambda policy, path: torch.save(policy.state_dict(), path),
    "nested_zip": _nested_zip,
    "safetensors": lambda policy, path: safetensors.torch.save_file(policy.state_dict(), path),
}


def exported(kind, policy, path: Path):
    path.parent.mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        EXPORTERS[kind](policy, str(path))
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}
