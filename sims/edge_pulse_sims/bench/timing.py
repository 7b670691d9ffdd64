"""The formats that are compared, and the bytes, CPU time and peak memory that each takes."""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import TypeVar

import msgspec
import torch

from edge_pulse import EdgePulseError, apply_patch, encode_patch
from edge_pulse_cloud.estimate import baselines
from edge_pulse_cloud.estimate.baselines import (
    Weights,
    changed_values,
    dense_float32_bytes,
    same_bits,
)
from edge_pulse_sims.bench.plan import BUDGET_LABEL, MAX_ERROR, OURS, Plan
from edge_pulse_sims.bench.results import Cost, Usage, Workload
from edge_pulse_sims.bench.traces import Trace, new_learner

_TIMED_UPDATES = 5
_Result = TypeVar("_Result")
# A child's peak memory starts from its parent's, so a bare interpreter stands in between.
_LAUNCHER = """
import os, sys
if not (pid := os.fork()):
    os.execv(sys.argv[1], sys.argv[1:])
_, status, usage = os.wait4(pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class _Functions:
    encode: Callable[[Weights, Weights], bytes]
    apply: Callable[[Weights, bytes], Weights]

    def round_trip(self, old: Weights, new: Weights, with_memory: bool) -> tuple[Weights, Cost]:
        patch, encoding = _metered(lambda: self.encode(old, new), with_memory)
        result, applying = _metered(lambda: self.apply(old, patch), with_memory)
        return result, Cost(len(patch), encoding, applying)


@dataclass(frozen=True)
class _PatchFrom:
    """The zstd program, on files that hold the tensors end to end."""

    program: str

    def round_trip(self, old: Weights, new: Weights, with_memory: bool) -> tuple[Weights, Cost]:
        with tempfile.TemporaryDirectory(prefix="edge-pulse-bench-") as scratch:
            Path(scratch, "old").write_bytes(baselines.dense_patch(old, old))
            Path(scratch, "new").write_bytes(baselines.dense_patch(old, new))
            level = f"-{baselines.ZSTD_LEVEL}"
            encoding = self._run(scratch, level, "--single-thread", "new", "-o", "patch")
            applying = self._run(scratch, "-d", "--long=31", "patch", "-o", "result")
            result = baselines.apply_dense_patch(old, Path(scratch, "result").read_bytes())
            return result, Cost(Path(scratch, "patch").stat().st_size, encoding, applying)

    def _run(self, folder: str, *arguments: str) -> Usage:
        launcher = [sys.executable, "-I", "-S", "-c", _LAUNCHER]
        command = [*launcher, self.program, "-q", "--patch-from=old", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise EdgePulseError(f"zstd failed; it must be 1.4.5 or newer: {done.stderr.strip()}")
        cpu_s, peak_bytes = done.stdout.split()
        return Usage(float(cpu_s), int(peak_bytes))


_Format = _Functions | _PatchFrom


def find_formats() -> dict[str, _Format]:
    program = shutil.which("zstd")
    if program is None:
        raise EdgePulseError("zstd is not on PATH; install it, such as with: apt install zstd")
    return {
        OURS: _Functions(encode_patch, apply_patch),
        "dense": _Functions(baselines.dense_patch, baselines.apply_dense_patch),
        "dense + zstd": _Functions(baselines.dense_zstd_patch, baselines.apply_dense_zstd_patch),
        "paper's format": _Functions(baselines.pulse_patch, baselines.apply_pulse_patch),
        "XOR + zstd": _Functions(baselines.xor_patch, baselines.apply_xor_patch),
        "XOR planes": _Functions(baselines.xor_planes_patch, baselines.apply_xor_planes_patch),
        "zstd --patch-from": _PatchFrom(str(Path(program).absolute())),
    }


def measure_robot(task: str, trace: Trace, plan: Plan) -> list[Workload]:
    settled = plan.settling_updates
    workloads = [
        measure(task, precision, trace.at_precision(precision)[settled - 1 :])
        for precision in ("exact", "bf16", "fp16")
    ]
    budgeted = trace.under_budget(MAX_ERROR)
    under_budget = msgspec.structs.replace(
        measure(task, BUDGET_LABEL, budgeted.releases[settled - 1 :]),
        budget_cpu_s=fmean(budgeted.cpu_s[settled:]),
        update_cpu_s=_update_cpu_s(task, trace, plan),
    )
    return [*workloads, under_budget]


def measure(
    name: str, precision: str, releases: list[Weights], labels: Collection[str] = ()
) -> Workload:
    """`labels` names the formats to measure, if not all."""
    values = sum(tensor.size for tensor in releases[0].values())
    changed = fmean(changed_values(old, new) for old, new in pairwise(releases))
    formats = find_formats()
    costs = {label: _cost(label, formats[label], releases) for label in labels or formats}
    return Workload(
        name, precision, values, changed / values, dense_float32_bytes(releases[0]), costs
    )


def _update_cpu_s(task: str, trace: Trace, plan: Plan) -> float:
    """The fastest of a few, so that a busy machine cannot make the budget's share look small."""
    times_s = []
    with new_learner(task, plan) as learner:
        for policy in trace.policies[-_TIMED_UPDATES:]:
            learner.actor.load_state_dict({k: torch.tensor(v) for k, v in policy.items()})
            started_s = time.process_time()
            learner.update()
            times_s.append(time.process_time() - started_s)
    return min(times_s)


def _cost(label: str, form: _Format, releases: list[Weights]) -> Cost:
    def checked(old: Weights, new: Weights, with_memory: bool = False) -> Cost:
        result, cost = form.round_trip(old, new, with_memory)
        if not same_bits(result, new):
            raise EdgePulseError(f"{label} did not give back the same bits; this is a bug")
        return cost

    costs = [checked(old, new) for old, new in pairwise(releases)]
    # Apart from the timed runs, as it first hands free pages back, which slows what follows.
    memory = checked(releases[-2], releases[-1], with_memory=True)
    return Cost(
        fmean(cost.patch_bytes for cost in costs),
        _typical([cost.encode for cost in costs], memory.encode.peak_bytes),
        _typical([cost.apply for cost in costs], memory.apply.peak_bytes),
    )


def _typical(usages: list[Usage], peak_bytes: int | None) -> Usage:
    wall_s = median(usage.wall_s or usage.cpu_s for usage in usages)
    return Usage(median(usage.cpu_s for usage in usages), peak_bytes, wall_s)


def _metered(call: Callable[[], _Result], with_memory: bool) -> tuple[_Result, Usage]:
    before = _reset_peak_bytes() if with_memory else None
    cpu_s, wall_s = time.process_time(), time.perf_counter()
    result = call()
    cpu_s, wall_s = time.process_time() - cpu_s, time.perf_counter() - wall_s
    return result, Usage(cpu_s, None if before is None else max(_peak_bytes() - before, 0), wall_s)


def _reset_peak_bytes() -> int | None:
    """Resident memory, since tracemalloc misses the compressors' own. Needs Linux and glibc."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or freed pages would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak_bytes()


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
