"""FSDP2 steps on one GPU, beside the same with torch's `fake` backend, which moves nothing."""

import argparse
import gc
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from rig import flags, job
from rig.groups import clique_group
from rig.report import Reading, show_readings
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import clique_client as clique

_LAYERS, _WIDTH, _TOKENS = 12, 2048, 4096
_STEPS, _TURNS = 3, 5
_LEAD_CYCLES = 400_000_000  # for which the GPU is busy, so that the host runs ahead
_MIB = 1 << 20


class Measured(NamedTuple):
    milliseconds: float  # a step
    reserved: int  # by torch, at the peak
    beside: int  # by the communicator


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_mps(parser)
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


def _model() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return torch.nn.Sequential(
            *(
                torch.nn.TransformerEncoderLayer(_WIDTH, 16, 4 * _WIDTH, 0.0, norm_first=True)
                for _ in range(_LAYERS)
            )
        )


def _loss(model: Any, x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return model(x).float().square().mean()


def _measure(comm: clique.Communicator, group: Any, is_real: bool) -> Measured:
    model, x = _model(), torch.randn(_TOKENS // 8, 8, _WIDTH, device="cuda")
    want = float(_loss(model, x).detach())
    for layer in (*model, model):
        fully_shard(layer, mesh=DeviceMesh.from_group(group, "cuda"))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        (loss := _loss(model, x)).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    first, second = float(step()), float(step())
    if is_real and not (abs(first / want - 1) < 1e-3 and second < first):
        raise SystemExit(f"rank {comm.rank}: losses of {first} and {second}, from {want}")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for turn in range(_TURNS + 1):
        torch.cuda.synchronize()
        comm.barrier()
        torch.cuda._sleep(_LEAD_CYCLES * (turn == 0))
        start = time.perf_counter()
        for _ in range(_STEPS):
            step()
        torch.cuda.synchronize()
        comm.barrier()
        times.append((time.perf_counter() - start) / _STEPS * 1e3)
    beside = group._comm.stats()["device_bytes"] if is_real else 0
    figures = np.array([statistics.median(times[1:]), torch.cuda.max_memory_reserved(), beside])
    milliseconds, reserved, beside = comm.all_reduce(figures, "max")
    return Measured(milliseconds, int(reserved), int(beside))


def _rank() -> int:
    options = _options()
    torch.cuda.set_device(0)
    with clique.init(timeout=120.0) as comm:
        dist.init_process_group("fake", rank=comm.rank, world_size=comm.size, store=FakeStore())
        floor = _measure(comm, dist.group.WORLD, False)
        dist.destroy_process_group()
        gc.collect()
        real = _measure(comm, clique_group(comm), True)
        dist.destroy_process_group()
    memory = (
        f"{real.reserved // _MIB} over {floor.reserved // _MIB} MiB, "
        f"and Clique's own {real.beside // _MIB}"
    )
    speed = f"{real.milliseconds:.1f} over {floor.milliseconds:.1f} ms"
    readings = [
        Reading("torch's peak memory", real.reserved / floor.reserved, "x", 1.05, memory),
        Reading("a step", real.milliseconds / floor.milliseconds, "x", 1.03, speed),
    ]
    if comm.rank == 0:
        title = f"FSDP2 over the fake backend{' under MPS' * options.mps}; {comm.size} ranks"
        show_readings(title, readings, options.json)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)
