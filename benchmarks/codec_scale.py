"""Time and extra peak memory of the codec at 64M and 640M parameters. Needs Linux and 5 GB.

    python -m benchmarks.codec_scale

It fails unless CPU time per parameter is about flat, and extra memory stays within one copy of the
changed tensors plus 128 MB. `apply_patch` promises a result that shares nothing with its base, so
it is also allowed its copies of the unchanged tensors. `decode`, which devices use, is not.
"""

import ctypes
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from edge_pulse import apply_patch, encode_patch
from edge_pulse.codec import TensorSet, decode

MOST_SPARE_BYTES = 128e6
MOST_GROWTH = 1.5  # in CPU time per parameter, over the first case
REPEATS = 3
LAYER = (2000, 2000)

Weights = dict[str, np.ndarray]


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    extra_bytes: int


def update(layers: int, dtype: type, step: float) -> tuple[Weights, Weights]:
    """Gaussian weights moved by Gaussian steps. Each layer is another rotation of the first."""
    rng = np.random.default_rng(0)
    master = 0.03 * rng.standard_normal(LAYER, np.float32)
    moved = master + step * rng.standard_normal(LAYER, np.float32)
    old, new = master.astype(dtype), moved.astype(dtype)
    shifts = {f"layer{layer}": 7919 * layer for layer in range(layers)}
    return (
        {name: np.roll(old, shift) for name, shift in shifts.items()},
        {name: np.roll(new, shift) for name, shift in shifts.items()},
    )


def cases() -> Iterator[tuple[str, bool, Weights, Weights]]:
    """Yield a title, whether its time per parameter must match the first's, and the update."""
    old, new = update(16, ml_dtypes.bfloat16, 3e-7)
    yield "64M BF16, sparse", True, old, new
    yield "64M BF16, sparse, one tensor", True, as_one(old), as_one(new)
    frozen = {name: old[name].copy() for name in list(old)[1:]}
    yield "64M BF16, 15 of 16 frozen", False, old, new | frozen
    yield "64M float32, dense", False, *update(16, np.float32, 3e-4)
    yield "640M BF16, sparse", True, *update(160, ml_dtypes.bfloat16, 3e-7)


def as_one(weights: Weights) -> Weights:
    return {"all": np.concatenate(list(weights.values()))}


def memory_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(work: Callable[[], object]) -> Cost:
    """Return the least times, and the most that the resident set grew, result included."""
    costs = []
    for _ in range(REPEATS):
        ctypes.CDLL(None).malloc_trim(0)  # or reuse of freed memory would go uncounted
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        resident, wall, cpu = memory_bytes("VmRSS"), time.perf_counter(), time.process_time()
        work()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        costs.append((wall, cpu, memory_bytes("VmHWM") - resident))
    walls, cpus, extras = zip(*costs, strict=True)
    return Cost(min(walls), min(cpus), max(extras))


def run_case(old: Weights, new: Weights) -> Iterator[tuple[str, Cost, float]]:
    """Yield each call's name, its cost and the extra bytes that it is allowed."""
    patch, base, target = encode_patch(old, new), TensorSet(old), TensorSet(new)
    if decode(base, patch) != target:
        sys.exit("FAILED: a patch did not reproduce the new weights")
    changed_bytes = sum(new[name].nbytes for name in new if not target.keeps(name, base))
    allowed = changed_bytes + MOST_SPARE_BYTES
    yield "encode_patch", measure(lambda: encode_patch(old, new)), allowed
    yield "apply_patch", measure(lambda: apply_patch(old, patch)), target.nbytes + MOST_SPARE_BYTES
    yield "decode", measure(lambda: decode(base, patch)), allowed


def main() -> None:
    print("| update | call | wall s | CPU s | CPU ns a parameter | extra MB | allowed MB |")
    print("| --- " * 7 + "|")
    first_ns: dict[str, float] = {}
    failures = []
    for title, must_match, old, new in cases():
        parameters = sum(array.size for array in new.values())
        for call, cost, allowed_bytes in run_case(old, new):
            each_ns = 1e9 * cost.cpu_s / parameters
            print(
                f"| {title} | `{call}` | {cost.wall_s:.2f} | {cost.cpu_s:.2f} | {each_ns:.1f} "
                f"| {cost.extra_bytes / 1e6:.0f} | {allowed_bytes / 1e6:.0f} |",
                flush=True,
            )
            if cost.extra_bytes > allowed_bytes:
                failures.append(f"{title}: {call} takes too much memory")
            if must_match and each_ns > MOST_GROWTH * first_ns.setdefault(call, each_ns):
                failures.append(f"{title}: {call} takes too long for each parameter")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    if failures:
        sys.exit("FAILED: " + "; ".join(failures))


if __name__ == "__main__":
    main()
