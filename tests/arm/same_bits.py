"""This machine against .arm/python, for `make test-arm`. Its name keeps it out of `make test`."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from codec.make_golden import cases as golden_cases
from edge_pulse import Publisher
from edge_pulse.bundle.policy import Elu, Linear, PolicyDescription
from edge_pulse.codec import EMPTY, TensorSet, encode
from edge_pulse.codec.dtypes import BY_DTYPE
from edge_pulse_sims.processes import start_command
from support.blocks import DTYPES, LARGE, SMALL, random_block
from support.paths import ROOT

ARM_PYTHON = ROOT / ".arm/python"
FLOATS = [np.dtype(dtype) for dtype in (ml_dtypes.bfloat16, "f2", "f4", "f8")]


def cases():
    """Made here only, since NumPy's random floats need not be the same on two processors."""
    yield from golden_cases()
    rng = np.random.default_rng(0)
    for seed in range(60):
        old, new, columns, bits = random_block(seed, SMALL if seed % 4 else LARGE)
        layouts = (BY_DTYPE[np.dtype(dtype)] for dtype in DTYPES)
        dtype = next(x.dtype for x in layouts if (x.word, x.mantissa_bits) == (old.dtype, bits))
        yield f"block {seed}", *({"w": w.view(dtype).reshape(-1, columns)} for w in (old, new))
    for dtype in FLOATS:
        old = rng.normal(0, 0.05, (256, 256))
        for step in (1e-6, 1e-4, 1e-2):
            new = old + step * rng.normal(size=old.shape)
            yield f"{dtype} moved by {step:.0e}", {"w": old.astype(dtype)}, {"w": new.astype(dtype)}
        # Processors differ most in NaNs, subnormals and casts that overflow.
        noise = rng.integers(0, 256, (2, 4096 * dtype.itemsize), np.uint8).view(dtype)
        yield f"{dtype} of random bits", {"w": noise[0]}, {"w": noise[1]}
        limits = ml_dtypes.finfo(dtype)
        odd = [np.nan, -np.nan, np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal]
        grid = (np.rint(np.stack([old, new]) * 100) / 128).astype(dtype)
        yield f"{dtype} on a grid", {"w": grid[0].copy()}, {"w": grid[1].copy()}
        grid[0, 0, :7], grid[1, 0, 3:10] = odd, odd
        yield f"{dtype} on a grid with odd values", {"w": grid[0]}, {"w": grid[1]}


CASES = {name: (TensorSet(old), TensorSet(new)) for name, old, new in cases()}


@pytest.fixture(scope="module")
def made_on_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    for name, (old, new) in CASES.items():
        (folder / f"{name}.base").write_bytes(encode(EMPTY, old))
        (folder / f"{name}.patch").write_bytes(encode(old, new))
    job = [ARM_PYTHON, ROOT / "tests/arm/codec_job.py", folder]
    assert subprocess.check_output(job, text=True) == "aarch64 neon\n"
    return lambda name: (folder / name).read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_arm_decodes_the_same_bits_and_encodes_the_same_bytes(name, made_on_arm):
    new = CASES[name][1]
    assert made_on_arm(f"{name}.decoded") == b"".join(new[key].tobytes() for key in sorted(new))
    assert made_on_arm(f"{name}.base-again") == made_on_arm(f"{name}.base")
    assert made_on_arm(f"{name}.patch-again") == made_on_arm(f"{name}.patch")


@pytest.fixture
def start_agent(enroll, broker, tmp_path):
    agents = []

    def start(name, python, *options):
        words = ["agent", "--identity", enroll(name), "--broker", broker.url, *options]
        program = [python, "-m", "edge_pulse"]
        agents.append(start_command(tmp_path / f"{name}.log", *words, program=program))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()


def test_an_arm_agent_holds_the_bits_that_were_published(start_agent, fleet, broker, tmp_path):
    rng, agent = np.random.default_rng(0), start_agent("arm", ARM_PYTHON)
    master = rng.normal(0, 0.05, (256, 256))
    with Publisher(fleet, broker.url) as publisher:
        for step in [0, *[1e-6, 1e-4, 1e-2] * 3]:
            master += step * rng.normal(size=master.shape)
            weights = {dtype.name: master.astype(dtype) for dtype in FLOATS}
            version = publisher.publish(weights).version
            agent.wait_for("activated", version=version)
            held = deserialize((tmp_path / "arm/current/model.safetensors").read_bytes())
            assert {name: bytes(tensor["data"]) for name, tensor in held} == {
                name: array.tobytes() for name, array in weights.items()
            }
    assert [event["kind"] for event in agent.events("received")] == ["snapshot", *["patch"] * 9]
    assert agent.stop() == 0


def test_an_arm_agent_drives_as_this_machines_does(
    start_agent, fleet, broker, tmp_path, monkeypatch
):
    """To rounding error only: each processor's BLAS adds in its own order."""
    monkeypatch.chdir(ROOT / "tests/device/robots")
    agents = {}
    for name, python in {"arm": ARM_PYTHON, "host": sys.executable}.items():
        monkeypatch.setenv("TRACE_FOLDER", str(tmp_path / name))
        agents[name] = start_agent(name, python, "--robot", "traced:still")

    def next_action(name, version):
        agents[name].wait_for("activated", version=version)
        trace = tmp_path / name / "calls.jsonl"

        def steps():
            return [line for line in trace.read_text().split("\n")[:-1] if '"step"' in line]

        seen = len(steps())
        agents[name].wait(lambda: len(steps()) > seen + 1)
        return json.loads(steps()[-1])["action"]

    rng = np.random.default_rng(0)
    weights = {"a": rng.normal(0, 0.2, (128, 17)), "b": rng.normal(0, 0.1, (6, 128))}
    files = {"policy.json": PolicyDescription(17, 6, (Linear("a"), Elu(), Linear("b"))).to_json()}
    with Publisher(fleet, broker.url) as publisher:
        for _ in range(3):
            weights = {
                k: (w + rng.normal(0, 1e-3, w.shape)).astype("f4") for k, w in weights.items()
            }
            version = publisher.publish(weights, files=files).version
            on_arm, here = (np.array(next_action(name, version)) for name in agents)
            print(f"the actions differ by at most {abs(on_arm - here).max():.1e}")
            assert here.any() and np.allclose(on_arm, here, rtol=0, atol=1e-5)
    assert [agent.stop() for agent in agents.values()] == [0, 0]
