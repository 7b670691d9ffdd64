"""Times WeightBroadcast beside a loop of dist.broadcast, between two ranks on gloo and loopback.

The source takes one Adam step on a regression task before each call.
docs/results/distributed.md shows how to run it on a slow link.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn

from edge_pulse_cloud.broadcast import Sent, WeightBroadcast

WIDTH, LAYERS, WARM_UP_STEPS, CALLS = 1024, 4, 20, 5
CASES = [("exact", torch.float32, 3e-4), ("bf16", torch.bfloat16, 3e-6)]


def timed(call: Callable[[], Sent | None]) -> tuple[float, Sent | None]:
    dist.barrier()
    started_s = time.perf_counter()
    result = call()
    dist.barrier()
    return time.perf_counter() - started_s, result


def dense(model: nn.Module, dtype: torch.dtype) -> None:
    for tensor in model.state_dict().values():
        sent = tensor.to(dtype)
        dist.broadcast(sent, 0)
        if dist.get_rank():
            tensor.copy_(sent)


def measure(precision: str, dtype: torch.dtype, learning_rate: float) -> str:
    torch.manual_seed(0)
    layers = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    model = nn.Sequential(*(module for layer in layers for module in layer))
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)

    def step() -> None:
        if dist.get_rank() == 0:
            inputs = torch.randn(64, WIDTH)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.mse_loss(model(inputs), inputs.sin()))
            optimizer.step()

    for _ in range(WARM_UP_STEPS):
        step()
    sync = WeightBroadcast(precision=precision)
    sync(model)
    ours_s, dense_s, sizes = [], [], []
    for _ in range(CALLS):
        step()
        seconds, sent = timed(partial(sync, model))
        ours_s.append(seconds)
        sizes.append(sent.sent_bytes if sent else 0)
        dense_s.append(timed(partial(dense, model, dtype))[0])
    dense_bytes = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
    return (
        f"{precision}, learning rate {learning_rate:g}: "
        f"patch {statistics.median(sizes) / 1e6:.2f} MB in {statistics.median(ours_s):.3f} s, "
        f"dense {dense_bytes / 1e6:.2f} MB in {statistics.median(dense_s):.3f} s"
    )


def run_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for case in CASES:
        line = measure(*case)
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        spawn(run_rank, (scratch,), nprocs=2)  # type: ignore[no-untyped-call]
