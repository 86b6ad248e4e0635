"""The methods of timing. All write new input first, and check the result of the last call."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

import clique_client as clique
from rig.contenders import Case
from rig.data import Data


@dataclasses.dataclass(frozen=True)
class Samples:
    """One rank's microseconds a call, and the elements that came out wrong."""

    times: list[float]
    wrong: int


Sampler = Callable[[int], Samples]
"""Takes that many samples, and returns with no work in flight."""


class Method(Protocol):
    """Readies a case for timing. It may capture calls, but makes none."""

    def __call__(self, case: Case) -> Sampler: ...


@dataclasses.dataclass(frozen=True)
class HostCalls:
    """A sample is one call: refill, meet at a barrier, then start the clock."""

    comm: clique.Communicator
    data: Data

    def __call__(self, case: Case) -> Sampler:
        count, call, clock = len(case.x), case.call, time.perf_counter_ns

        def sample(samples: int) -> Samples:
            times = []
            for _ in range(samples):
                np.copyto(case.x, self.data.advance(count))
                self.comm.barrier()
                start = clock()
                call()
                end = clock()
                times.append((end - start) / 1e3)
            return Samples(
                times, _count_wrong(case.result, self.data.expected(count, case.collective))
            )

        return sample


@dataclasses.dataclass(frozen=True)
class GpuSteps:
    """A step is a kernel that writes new input, then the call. Both are inside the time."""

    comm: clique.Communicator
    data: Data

    def __call__(self, case: Case) -> Sampler:
        import torch

        count = len(case.x)
        # Time-sliced ranks take turns at being last, so single steps alternate between short and
        # long. A sample is the mean of one full rotation.
        steps = self.comm.size

        def sample(samples: int) -> Samples:
            marks = _events(samples + 1)
            marks[0].record()
            for mark in marks[1:]:
                for _ in range(steps):
                    # Arithmetic, because a plain copy may go to a copy engine instead.
                    torch.mul(self.data.advance(count), 1, out=case.x)
                    case.call()
                mark.record()
            _finish(self.comm)
            times = [_microseconds(*span) / steps for span in itertools.pairwise(marks)]
            return Samples(
                times, _count_wrong(case.result, self.data.expected(count, case.collective))
            )

        return sample


@dataclasses.dataclass(frozen=True)
class GpuBursts:
    """A sample is the mean of `calls` calls back to back. The refill comes before the clock."""

    comm: clique.Communicator
    data: Data
    calls: int
    graph: bool

    def __call__(self, case: Case) -> Sampler:
        count = len(case.x)

        def eager() -> None:
            for _ in range(self.calls):
                case.call()

        burst = _captured(eager) if self.graph else eager

        def sample(samples: int) -> Samples:
            spans = list(zip(_events(samples), _events(samples), strict=True))
            for start, end in spans:
                case.x.copy_(self.data.advance(count))
                start.record()
                burst()
                end.record()
            _finish(self.comm)
            times = [_microseconds(*span) / self.calls for span in spans]
            return Samples(times, _count_wrong(case.result, self._expected(case)))

        return sample

    def _expected(self, case: Case) -> Any:
        expected = self.data.expected(len(case.x))
        # In place, every call after the first adds up the ranks' copies of the last result.
        for _ in range(self.calls - 1 if case.result is case.x else 0):
            total = expected
            for _ in range(self.comm.size - 1):
                total = total + expected
            expected = total
        return expected


def use_gpu() -> str:
    """Move this rank to a stream of its own on GPU 0, and return the GPU's name."""
    import torch

    torch.cuda.set_device(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return str(torch.cuda.get_device_name(0))


def _captured(calls: Callable[[], None]) -> Callable[[], None]:
    import torch

    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        calls()
    finally:
        graph.capture_end()
    replay: Callable[[], None] = graph.replay
    return replay


def _events(count: int) -> list[Any]:
    import torch

    return [torch.cuda.Event(enable_timing=True) for _ in range(count)]


def _microseconds(start: Any, end: Any) -> float:
    return float(start.elapsed_time(end)) * 1e3


def _finish(comm: clique.Communicator) -> None:
    import torch

    torch.cuda.current_stream().synchronize()
    comm.synchronize()


def _count_wrong(result: Any, expected: Any) -> int:
    return 0 if expected is None else int((result != expected).sum().item())
