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

_HEAD_START_CYCLES = 600_000


@dataclasses.dataclass(frozen=True)
class Samples:
    """One rank's microseconds a call, and the elements that came out wrong."""

    times: list[float]
    wrong: int
    host_times: list[float] = dataclasses.field(default_factory=list)  # to queue a GPU call


Sampler = Callable[[int], Samples]
"""Takes that many samples, and returns with no work in flight."""


class Method(Protocol):
    """Readies a case for timing. It may capture calls, but makes none. None if it does not suit."""

    def __call__(self, case: Case) -> Sampler | None: ...


@dataclasses.dataclass(frozen=True)
class HostCalls:
    """A sample is one call: refill, meet at a barrier, then start the clock."""

    comm: clique.Communicator
    data: Data

    def __call__(self, case: Case) -> Sampler:
        count, call, clock = len(case.x), case.call, time.perf_counter_ns
        data = self.data.of(case.collective)

        def sample(samples: int) -> Samples:
            times = []
            for _ in range(samples):
                np.copyto(case.x, data.advance(count))
                self.comm.barrier()
                start = clock()
                call()
                end = clock()
                self.comm.barrier()  # or the next refill takes a core from a rank that is timed
                times.append((end - start) / 1e3)
            return Samples(times, _count_wrong(case.result, data.expected(count, case.collective)))

        return sample


@dataclasses.dataclass(frozen=True)
class GpuSteps:
    """A step is a kernel that writes new input, then the call. Both are inside the time."""

    comm: clique.Communicator
    data: Data

    def __call__(self, case: Case) -> Sampler:
        import torch

        count, data = len(case.x), self.data.of(case.collective)
        # Time-sliced ranks take turns at being last, so single steps alternate between short and
        # long. A sample is the mean of one full rotation.
        steps = self.comm.size

        def sample(samples: int) -> Samples:
            marks = _events(samples + 1)
            marks[0].record()
            for mark in marks[1:]:
                for _ in range(steps):
                    # Arithmetic, because a plain copy may go to a copy engine instead.
                    torch.mul(data.advance(count), 1, out=case.x)
                    case.call()
                mark.record()
            _finish(self.comm)
            times = [_microseconds(*span) / steps for span in itertools.pairwise(marks)]
            return Samples(times, _count_wrong(case.result, data.expected(count, case.collective)))

        return sample


@dataclasses.dataclass(frozen=True)
class GpuBursts:
    """A sample is the mean of `calls` calls back to back. The refill comes before the clock."""

    comm: clique.Communicator
    data: Data
    calls: int
    graph: bool

    def __call__(self, case: Case) -> Sampler | None:
        if case.through_sockets and self.graph:
            return None
        count, data = len(case.x), self.data.of(case.collective)
        calls, call = min(self.calls, 2) if case.through_sockets else self.calls, case.call

        def eager() -> None:
            for _ in range(calls):
                call()

        burst = captured(eager) if self.graph else eager

        def sample(samples: int) -> Samples:
            spans = list(zip(_events(samples), _events(samples), strict=True))
            host_times = []
            for start, end in spans:
                case.x.copy_(data.advance(count))
                if self.graph:
                    self._line_up()
                start.record()
                began = time.perf_counter()
                burst()
                host_times.append((time.perf_counter() - began) * 1e6 / calls)
                end.record()
            _finish(self.comm)
            times = [_microseconds(*span) / calls for span in spans]
            wrong = _count_wrong(case.result, self._expected(case, data, calls))
            return Samples(times, wrong, [] if self.graph else host_times)

        return sample

    def _line_up(self) -> None:
        """Lets the host get ahead of the GPU, and starts all ranks' clocks together. Or else the
        time would have the graph's launch in it, and the wait for the last rank's."""
        import torch

        torch.cuda._sleep(_HEAD_START_CYCLES)
        self.comm.barrier(device="cuda")

    def _expected(self, case: Case, data: Data, calls: int) -> Any:
        expected = data.expected(len(case.x), case.collective)
        if expected is None or case.result is not case.x or "reduce" not in case.collective:
            return expected
        if case.collective == "reduce":
            return None if calls > 1 else expected  # the root's input changes with each call
        # In place, every call after the first adds up the ranks' copies of the last result.
        for _ in range(calls - 1):
            total = expected.float()
            for _ in range(self.comm.size - 1):
                total = total + expected
            expected = total.to(expected.dtype)
        return expected


def use_gpu(device: int = 0) -> str:
    """Move this rank to a stream of its own on a GPU, and return the GPU's name."""
    import torch

    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return str(torch.cuda.get_device_name(device))


def captured(calls: Callable[[], object]) -> Callable[[], None]:
    """Replays what `calls` queues on the current stream."""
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
