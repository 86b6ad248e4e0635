"""What each form of a torch.distributed call costs.

On the GPU: its host time beside NCCL's, and what it adds to a blocking call between kernels. On
the host: all_to_all_single beside all_reduce.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from jobs import Bench, Step
from rig import flags, job
from rig.groups import clique_group, nccl_group
from rig.report import Reading, show_readings
from torch.distributed import _functional_collectives as functional

import clique_client as clique

_COUNT = 1 << 14  # float32s
_BLOCKING, _BLOCKING_US = "blocking all_reduce", 15
_BURSTS, _CALLS = 3, 32
_HALF_A_SLICE_US = 1000
_MAX = dist.ReduceOp.MAX  # so that repeating a call changes nothing


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_mps(parser)
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
        os.environ["CLIQUE_REPLACE"] = "gloo"  # as under --share-gpus, but NCCL stays a peer
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


class Forms:
    """Each form's call, and the tensors that it writes."""

    def __init__(self, bench: Bench, group: Any, count: int) -> None:
        rank, size = bench.comm.rank, bench.comm.size
        everyone = torch.stack([bench.values(size * count, each) for each in range(size)])
        everyone = everyone.view(size, size, count)
        pieces = [piece.clone() for piece in everyone[rank]]
        x, whole, taken = pieces[0].clone(), everyone[rank].flatten(), pieces[0].clone()
        gathered, swapped = ([torch.zeros_like(x) for _ in pieces] for _ in range(2))
        exchanged = torch.zeros_like(whole)
        messages = [
            dist.P2POp(dist.isend, pieces[0], (rank + 1) % size, group),
            dist.P2POp(dist.irecv, taken, (rank - 1) % size, group),
        ]

        def start() -> Any:
            return dist.all_reduce(x, _MAX, group, async_op=True)

        self.calls: dict[str, Step] = {
            _BLOCKING: lambda: dist.all_reduce(x, _MAX, group),
            "async and wait": lambda: start().wait(),
            "get_future": lambda: start().get_future().wait(),
            "then": lambda: start().get_future().then(lambda done: done.value()).wait(),
            "wait_all": lambda: torch.futures.wait_all([start().get_future()]),
            "async, then blocking": lambda: (start(), dist.all_reduce(x, _MAX, group)),
            "functional": lambda: functional.wait_tensor(functional.all_reduce(x, "max", group)),
            "all_gather of a list": lambda: dist.all_gather(gathered, pieces[0], group),
            "all_to_all of lists": lambda: dist.all_to_all(swapped, pieces, group),
            "all_to_all_single": lambda: dist.all_to_all_single(exchanged, whole, group=group),
            "batch_isend_irecv": lambda: [w.wait() for w in dist.batch_isend_irecv(messages)],
        }
        self.is_right: Callable[[], bool] = lambda: (
            torch.equal(x, everyone[:, 0].amax(0))
            and torch.equal(torch.stack(gathered), everyone[:, 0])
            and torch.equal(torch.stack(swapped), everyone[:, rank])
            and torch.equal(exchanged, everyone[:, rank].flatten())
            and torch.equal(taken, everyone[rank - 1, 0])
        )

    def check(self) -> None:
        for call in self.calls.values():
            call()
        if not self.is_right():
            raise SystemExit(f"rank {dist.get_rank()}: a wrong result")


def _to_queue(bench: Bench, steps: list[Step]) -> list[float]:
    """The slowest rank's median µs for one of each step, over bursts that they make in turns."""
    samples = np.zeros((len(steps), _BURSTS, _CALLS))
    for burst, (index, step) in itertools.product(range(_BURSTS), enumerate(steps)):
        bench.settle()
        for call in range(_CALLS):
            start = time.perf_counter()
            step()
            samples[index, burst, call] = time.perf_counter() - start
    return bench.comm.all_reduce(np.median(samples, axis=(1, 2)) * 1e6, "max").tolist()


def _host_times(bench: Bench, ours: Forms, nccl: Forms) -> list[Reading]:
    readings = []
    for name, call in ours.calls.items():
        own, peer = _to_queue(bench, [call, nccl.calls[name]])
        limit = _BLOCKING_US if name == _BLOCKING else round(peer, 1)
        readings.append(Reading(f"host time: {name}", own, "µs", limit, f"NCCL {peer:.1f} µs"))
    return readings


def _between_kernels(bench: Bench, ours: Forms) -> list[Reading]:
    """Without MPS, a stream that waits in the wrong way adds a time slice of 2 ms."""
    other = bench.values(_COUNT)
    steps: list[Step] = [lambda call=call: (call(), other.neg_()) for call in ours.calls.values()]
    times = dict(zip(ours.calls, bench.times(steps, 8), strict=True))
    blocking = times.pop(_BLOCKING)
    return [
        Reading(f"added: {name}", us - blocking, "µs", _HALF_A_SLICE_US, f"to {blocking:.0f} µs")
        for name, us in times.items()
    ]


def _rank() -> int:
    options = _options()
    with clique.init(timeout=60.0) as comm:
        bench, group = Bench(comm, options.device), clique_group(comm)
        if options.device == "cpu":
            (ours := Forms(bench, group, 16)).check()
            steps = [ours.calls["all_to_all_single"], ours.calls[_BLOCKING]]
            readings = [bench.ratio("all_to_all_single, over all_reduce", steps, 500, 2)]
        else:
            torch.cuda.set_device(0)
            ours, nccl = (Forms(bench, each, _COUNT) for each in (group, nccl_group(comm)))
            ours.check()
            readings = _between_kernels(bench, ours) + _host_times(bench, ours, nccl)
        ours.check()
        bench.settle()
        if comm.rank == 0:
            place = f"{options.device}{' under MPS' * options.mps}"
            show_readings(f"torch's calls on {place}; {comm.size} ranks", readings, options.json)
        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)
