"""Calls as jobs make them: new lengths, fresh tensors, counts, late peers and other allocators."""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from rig import flags, job
from rig.report import Reading, show_readings

import clique_client as clique

Step = Callable[[], object]
_COUNT = 1024  # float32s
_LATE_SECONDS = 0.3
_TURNS = 7


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_mps(parser)
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


class Bench:
    def __init__(self, comm: clique.Communicator, device: str) -> None:
        self.comm, self.device = comm, device

    def values(self, count: int, rank: int | None = None) -> torch.Tensor:
        seed = torch.Generator().manual_seed(self.comm.rank if rank is None else rank)
        return torch.randint(1000, (count,), generator=seed).float().to(self.device)

    def check(self, x: torch.Tensor) -> None:
        """That an all-reduce in this memory is right."""
        x.copy_(self.values(len(x)))
        want = sum(self.values(len(x), rank) for rank in range(self.comm.size))
        if not torch.equal(self.comm.all_reduce(x), want):
            raise SystemExit(f"rank {self.comm.rank}: a wrong sum")

    def settle(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.comm.barrier()

    def times(self, steps: list[Step], calls: int, queued: bool = False) -> list[float]:
        """Each step's µs on the slowest rank, in turns: until its work has ended, or is queued."""
        samples = np.zeros((_TURNS + 1, len(steps)))
        for turn, (index, step) in itertools.product(range(_TURNS + 1), enumerate(steps)):
            self.settle()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            if self.device == "cuda" and not queued:
                torch.cuda.synchronize()
            samples[turn, index] = (time.perf_counter() - start) / calls * 1e6
        self.settle()
        return self.comm.all_reduce(np.median(samples[1:], axis=0), "max").tolist()

    def ratio(self, name: str, steps: list[Step], calls: int, limit: float) -> Reading:
        varied, plain = self.times(steps, calls)
        return Reading(name, varied / plain, "x", limit, f"{varied:.1f} over {plain:.1f} µs")

    def changing_calls(self) -> list[Reading]:
        """The arrays and counts are made beforehand, except where they are the subject."""
        comm, size, calls = self.comm, self.comm.size, 200
        total = (_TURNS + 1) * calls
        whole = self.values(size * (_COUNT + total))
        x, out = whole[:_COUNT], torch.empty_like(whole)
        lengths = random.Random(0).sample(range(_COUNT - total // 2, _COUNT + total // 2), total)
        views, same = iter([whole[:n] for n in lengths]), iter([x] * total)
        new_lengths = [lambda it=it: comm.all_reduce(next(it), "max") for it in (views, same)]
        fresh = [
            lambda: comm.all_reduce(x.clone(), "max"),
            lambda: (x.clone(), comm.all_reduce(x, "max")),
        ]
        pieces, results = whole[: size * _COUNT], out[: size * _COUNT]
        shifts = ([_COUNT + n // 2, *[_COUNT] * (size - 2), _COUNT - n // 2] for n in lengths)
        uneven = iter(
            [(sent, [sent[comm.rank]] * size, out[: size * sent[comm.rank]]) for sent in shifts]
        )

        def with_counts() -> None:
            sent, received, target = next(uneven)
            comm.all_to_all(pieces, out=target, send_counts=sent, recv_counts=received)

        counts = [with_counts, lambda: comm.all_to_all(pieces, out=results)]
        readings = [
            self.ratio("new lengths, over a repeated call", new_lengths, calls, 1.5),
            self.ratio("fresh tensors, over a repeated call", fresh, calls, 1.5),
            self.ratio("new counts, over a repeated all_to_all", counts, calls, 1.5),
        ]
        self.check(whole[: lengths[0]])
        return readings

    def queued_on_the_host(self) -> Reading:
        x = self.values(_COUNT)
        with clique.init(size=1) as alone:
            (each,) = self.times([lambda: alone.all_reduce(x, async_op=True).wait()], 200)
        return Reading("async_op and wait, in a clique of one", each, "µs", 20, "")

    def late_peer(self) -> Reading:
        x, samples = self.values(_COUNT), []
        for _ in range(3):
            self.settle()
            time.sleep(_LATE_SECONDS * (self.comm.rank > 0))
            start = time.perf_counter()
            self.comm.all_reduce(x, "max")
            samples.append((time.perf_counter() - start) * 1e3)
        self.check(x)
        name = f"host time of a call whose peers are {_LATE_SECONDS} s late"
        return Reading(name, statistics.median(samples), "ms", 1, "")

    def message(self, x: torch.Tensor) -> Step:
        """From each even rank to the next."""
        comm = self.comm
        peer, call = comm.rank ^ 1, comm.recv if comm.rank % 2 else comm.send
        return lambda: peer < comm.size and call(x, peer)

    def check_message(self, x: torch.Tensor) -> None:
        if not torch.equal(x, self.values(len(x), self.comm.rank & ~1)):
            raise SystemExit(f"rank {self.comm.rank}: a wrong message")

    def messages(self) -> Reading:
        x = self.values(_COUNT)
        (each,) = self.times([self.message(x)], 50, queued=True)
        self.check_message(x)
        return Reading("host time of a send or recv", each, "µs", 15, "")

    def warm_up(self, x: torch.Tensor) -> None:
        """Until the peers have mapped its memory, for a second at most."""
        for _ in range(200):
            before = self.comm.stats()["staged_calls"]
            self.comm.all_reduce(x, "max")
            if not self.comm.all_reduce(np.array([self.comm.stats()["staged_calls"] - before]))[0]:
                return
            time.sleep(0.005)

    def allocators(self, staged_limit: float) -> list[Reading]:
        import cupy

        counts = {"4 KiB": 1 << 10, "1 MiB": 1 << 18, "64 MiB": 1 << 24}
        plain = {name: self.values(count) for name, count in counts.items()}
        with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
            staged = torch.as_tensor(cupy.ones(counts["64 MiB"], "float32"), device="cuda")
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        with torch.cuda.stream(torch.cuda.Stream()):  # whose memory is in new segments
            expandable = {name: self.values(count) for name, count in counts.items()}
        self.settle()
        for x in expandable.values():
            self.warm_up(x)
        rows = [(f"expandable segments, {n}", expandable[n], plain[n], 1.15) for n in counts]
        rows.append(("staged, 64 MiB", staged, plain["64 MiB"], staged_limit))
        readings = []
        for name, *arrays, limit in rows:
            steps = [functools.partial(self.comm.all_reduce, x, "max") for x in arrays]
            readings.append(self.ratio(f"{name}, over a plain tensor", steps, 10, limit))
            self.check(arrays[0])
        x = expandable["64 MiB"].copy_(self.values(counts["64 MiB"]))
        steps = [self.message(x), self.message(plain["64 MiB"])]
        name = "expandable segments, a send of 64 MiB, over a plain tensor"
        readings.append(self.ratio(name, steps, 10, 1.15))
        self.check_message(x)
        return readings


def _rank() -> int:
    options = _options()
    with clique.init(timeout=60.0) as comm:
        bench = Bench(comm, options.device)
        readings = bench.changing_calls()
        if options.device == "cpu":
            readings.append(bench.queued_on_the_host())
        else:
            readings += [bench.late_peer(), bench.messages()]
            readings += bench.allocators(3.3 if options.mps else 6)
        if comm.rank == 0:
            title = (
                f"Jobs' calls on {options.device}{' under MPS' * options.mps}; {comm.size} ranks"
            )
            show_readings(title, readings, options.json)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)
