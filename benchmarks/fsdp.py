"""FSDP2 steps on one GPU, beside the same with torch's `fake` backend, which moves nothing."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from rig import flags, job
from rig.allocators import each_allocator, release
from rig.groups import clique_group
from rig.report import Reading, show_readings
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)

import clique_client as clique
from clique_client._torch import events

_LAYERS, _BATCH = 12, (8, 512)
_WIDTHS = {"85 M": 768, "604 M": 2048}  # the host sets the pace of one, and the GPU of the other
_STEPS, _TURNS = 3, 5
_LEAD_CYCLES = 400_000_000  # for which the GPU is busy, so that the host runs ahead
_MIB = 1 << 20


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_mps(parser)
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    job.require_gpu()
    os.environ["CLIQUE_REPLACE"] = "nccl"  # as under --share-gpus
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


def _trainer(width: int, group: Any, is_real: bool) -> Callable[[], torch.Tensor]:
    """Gives a function that makes a step, of which the first two have been made and checked."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        sizes = (width, width // 64, 4 * width, 0.0)
        layers = (
            torch.nn.TransformerEncoderLayer(*sizes, batch_first=True, norm_first=True)
            for _ in range(_LAYERS)
        )
        model, x = torch.nn.Sequential(*layers), torch.randn(*_BATCH, width)

    def forward() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(x).float().square().mean()

    want, mesh = float(forward().detach()), DeviceMesh.from_group(group, "cuda")
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        # The floor must not pay for Clique's markers in torch's events.
        with nullcontext() if is_real else mock.patch.dict(events.markers, clear=True):
            (loss := forward()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    first, second = float(step()), float(step())
    if is_real and not (abs(first / want - 1) < 1e-3 and second < first):
        raise SystemExit(f"rank {group.rank()}: losses of {first} and {second}, from {want}")
    return step


def _peak_bytes(comm: clique.Communicator, step: Callable[[], object]) -> int:
    """That torch reserves while the host runs ahead."""
    release(comm)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(_LEAD_CYCLES)
    for _ in range(_STEPS):
        step()
    torch.cuda.synchronize()
    return int(comm.all_reduce(np.array([torch.cuda.max_memory_reserved()]), "max")[0])


def _milliseconds(comm: clique.Communicator, steps: list[Callable[[], Any]]) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(_TURNS + 1):
        for samples, step in zip(times, steps, strict=True):
            comm.barrier()
            start = time.perf_counter()
            for _ in range(_STEPS):
                step()
            torch.cuda.synchronize()
            comm.barrier()
            samples.append((time.perf_counter() - start) / _STEPS * 1e3)
    return comm.all_reduce(np.array([statistics.median(ms[1:]) for ms in times]), "max").tolist()


def _readings(comm: clique.Communicator, name: str, width: int, groups: Any) -> list[Reading]:
    ours, fake = groups
    peak, least = (_peak_bytes(comm, _trainer(width, each, each is ours)) for each in groups)
    release(comm)
    real, floor = _milliseconds(comm, [_trainer(width, ours, True), _trainer(width, fake, False)])
    own = ours._comm.stats()["device_bytes"] // _MIB
    memory = f"{peak // _MIB} over {least // _MIB} MiB, and Clique's own {own}"
    return [
        Reading(f"{name}: torch's peak memory", peak / least, "x", 1.05, memory),
        Reading(f"{name}: a step", real / floor, "x", 1.03, f"{real:.1f} over {floor:.1f} ms"),
    ]


def _rank() -> int:
    options, readings = _options(), []
    torch.cuda.set_device(0)
    with clique.init(timeout=120.0) as comm:
        groups = clique_group(comm), dist.new_group(backend="fake")
        for allocator in each_allocator(comm):
            for size, width in _WIDTHS.items():
                readings += _readings(comm, f"{size} parameters, {allocator}", width, groups)
        dist.destroy_process_group()
    if comm.rank == 0:
        title = f"FSDP2 over the fake backend{' under MPS' * options.mps}; {comm.size} ranks"
        show_readings(title, readings, options.json)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)
