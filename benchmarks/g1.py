"""Unitree's walking G1 policy, and successors made from it.

POLICY is a folder with deploy/pre_train/g1/motion.pt and deploy/deploy_mujoco/configs/g1.yaml from
github.com/unitreerobotics/unitree_rl_gym, and SCENE is its
resources/robots/g1_description/scene.xml.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch

from benchmarks import rig

Files = dict[str, bytes]
MODEL, SETTINGS = "motion.pt", "g1.yaml"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=__doc__)
    parser.add_argument("policy", type=Path, metavar="POLICY")
    parser.add_argument("scene", type=Path, metavar="SCENE")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def read(folder: Path) -> Files:
    for name in MODEL, SETTINGS:
        rig.require((folder / name).is_file(), f"{folder} has no {name}; see --help")
    return {name: (folder / name).read_bytes() for name in (MODEL, SETTINGS)}


def successor(
    files: Files,
    rng: np.random.Generator,
    noise: float,
    is_permuted: bool = False,
    inputs: np.ndarray | None = None,
) -> Files:
    """Each tensor gets Gaussian noise of `noise` times its own standard deviation.

    Permuting the LSTM's units keeps the function, and changes what each part of the state means.
    With `inputs`, it takes `observation[inputs]` for an observation.
    """
    module = torch.jit.load(io.BytesIO(files[MODEL]))  # type: ignore[no-untyped-call]
    weights = {name: tensor.detach().numpy() for name, tensor in module.named_parameters()}
    for array in weights.values():
        array += noise * array.std() * rng.standard_normal(array.shape, np.float32)
    if is_permuted:
        order = rng.permutation(weights["memory.weight_hh_l0"].shape[1])
        by_gate = np.concatenate([order + gate * len(order) for gate in range(4)])
        for name, array in weights.items():
            if name.startswith("memory."):
                array[:] = array[by_gate]
            if name in ("memory.weight_hh_l0", "actor.0.weight"):
                array[:] = array[:, order]
    if inputs is not None:
        weights["memory.weight_ih_l0"][:] = weights["memory.weight_ih_l0"][:, inputs]
    saved = io.BytesIO()
    torch.jit.save(module, saved)  # type: ignore[no-untyped-call]
    return files | {MODEL: saved.getvalue()}
