"""Where a sweep's arrays live, and how calls on them are timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from clique_client import Communicator
from clique_client._cli.bench.data import Array

Action = Callable[[], object]

_GPU_BATCHES = 5


class Device(Protocol):
    """The arrays that it takes and gives are those of its own library."""

    name: str

    def upload(self, values: Array) -> Any:
        """A new array with those values."""

    def download(self, array: Any) -> Array:
        """An array's values, once the work queued on it is done."""

    def copy(self, target: Any, source: Any) -> None:
        """Overwrite `target`, in order with the calls."""

    def repeated(self, call: Action, times: int) -> Action:
        """Something that makes the call that many times, in the way that is being measured."""

    def time(self, call: Action, refill: Action, iterations: int) -> float:
        """This rank's median microseconds a call. `refill` writes new input, and is not timed."""


class Host:
    """NumPy arrays, each call timed alone."""

    name = "the CPU"

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def upload(self, values: Array) -> Array:
        return values.copy()

    def download(self, array: Array) -> Array:
        return array

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source)

    def repeated(self, call: Action, times: int) -> Action:
        return _loop(call, times)

    def time(self, call: Action, refill: Action, iterations: int) -> float:
        clock = time.perf_counter_ns
        samples = []
        for _ in range(iterations):
            # Data that never changes stays in the peers' caches, and would flatter the result.
            refill()
            self._comm.barrier()
            start = clock()
            call()
            samples.append(clock() - start)
        return statistics.median(samples) / 1e3


class Cuda:
    """CuPy arrays on one stream, calls timed back to back between events."""

    def __init__(self, comm: Communicator, *, graph: bool) -> None:
        import cupy

        self._cupy = cupy
        self._comm = comm
        self._graph = graph
        gpus = cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device(comm.rank % gpus).use()
        # The default stream cannot be captured.
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        model = cupy.cuda.runtime.getDeviceProperties(comm.rank % gpus)["name"].decode()
        self.name = f"{min(gpus, comm.size)} x {model}"

    def upload(self, values: Array) -> Any:
        array = self._cupy.empty(values.shape, values.dtype)
        array.set(values)
        self._finish()
        return array

    def download(self, array: Any) -> Array:
        self._finish()
        values: Array = array.get()
        return values

    def copy(self, target: Any, source: Any) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self._stream)

    def repeated(self, call: Action, times: int) -> Action:
        calls = _loop(call, times)
        if not self._graph:
            return calls
        self._stream.begin_capture()
        try:
            calls()
        finally:
            graph = self._stream.end_capture()
        launch: Action = graph.launch
        return launch

    def time(self, call: Action, refill: Action, iterations: int) -> float:
        batch = self.repeated(call, iterations)
        cuda = self._cupy.cuda
        spans = [(cuda.Event(), cuda.Event()) for _ in range(_GPU_BATCHES)]
        # An untimed batch uploads the graph, and lines up the ranks' streams.
        batch()
        for start, end in spans:
            refill()
            start.record(self._stream)
            batch()
            end.record(self._stream)
        self._finish()
        milliseconds: float = statistics.median(cuda.get_elapsed_time(*span) for span in spans)
        return milliseconds * 1e3 / iterations

    def _finish(self) -> None:
        self._stream.synchronize()
        self._comm.synchronize()


def _loop(call: Action, times: int) -> Action:
    def calls() -> None:
        for _ in range(times):
            call()

    return calls
