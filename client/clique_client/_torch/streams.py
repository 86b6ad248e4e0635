"""The streams on which asynchronous CUDA calls and their callbacks run, and futures for them.

Streams wait for each other at Clique's markers. torch would use events alone, and a stream that
waits for an event keeps its time slice from the rank whose turn it is (`gpu/markers.h`).
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from clique_client._arrays.torch import current_stream
from clique_client._runtime import cuda_driver
from clique_client._torch.untraced import untraced
from clique_kernels._host import Marker

T = TypeVar("T")


class SideStream:
    def __init__(self, device: int, priority: int) -> None:
        self.device = device
        self.stream = stream = torch.cuda.Stream(device, priority=priority)
        self.handle: int = stream.cuda_stream
        self.is_time_sliced = False  # with the ranks that its calls wait for
        self._identity = (stream.stream_id, device, stream.device_type)
        self._mark = cuda_driver().runtime(device).native().mark

    @functools.cached_property
    def for_callbacks(self) -> "SideStream":
        """Peers do not wait for their work, and so it must not hold up later calls."""
        callbacks = SideStream(self.device, 0)
        callbacks.is_time_sliced, callbacks.for_callbacks = self.is_time_sliced, callbacks
        return callbacks

    def end(self) -> Marker:
        return self._mark(self.handle)

    def end_of_current(self) -> Marker:
        return self._mark(current_stream(self.device))

    def hold_current(self, until: Marker) -> None:
        until.hold(current_stream(self.device))

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        """With this as the current stream. `torch.cuda.stream` takes as long as a collective."""
        cuda = torch._C
        device, before = cuda._cuda_getDevice(), cuda._cuda_getCurrentStream(self.device)
        try:
            cuda._cuda_setStream(*self._identity)
            return function(*arguments)
        finally:
            cuda._cuda_setStream(*before)
            if device != self.device:
                cuda._cuda_maybeExchangeDevice(device)


class InUse:
    """Tensors that a side stream works on. Once the caller's stream has waited for that one, torch
    may give their memory to others at once. If nobody waits, torch is told to wait itself."""

    __slots__ = ("stream", "tensors")

    def __init__(self, tensors: Sequence[Tensor], side: SideStream) -> None:
        self.tensors, self.stream = tensors, side.stream

    def leave_to_torch(self) -> None:
        tensors, self.tensors = self.tensors, ()
        for tensor in tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else [tensor]:
                with contextlib.suppress(RuntimeError):  # it has no memory, or none on a GPU
                    part.record_stream(self.stream)

    __del__ = leave_to_torch


@untraced
class StreamFuture(torch.futures.Future):  # type: ignore[misc]
    """Done at once, as NCCL's are: its value is ready at the present end of a side stream."""

    def __init__(self, side: SideStream, value: object, end: Marker | None = None) -> None:
        torch._C.Future.__init__(self, [side.stream.device])
        side.run(self.set_result, value)
        self._side, self._end = side, end or side.end()
        # DDP waits in C++, by the event, when the backward pass ends. This comes just before.
        if side.is_time_sliced and torch._C._current_graph_task_id() >= 0:
            hold = functools.partial(side.hold_current, self._end)
            torch.autograd.Variable._execution_engine.queue_callback(hold)

    def wait(self) -> Any:
        self._side.hold_current(self._end)
        return torch._C.Future.wait(self)

    def then(self, callback: Callable[[Any], object]) -> Any:
        callbacks = self._side.for_callbacks
        callbacks.run(self.wait)
        try:
            value = callbacks.run(callback, self)
        except Exception as error:
            return _failed(error)
        return StreamFuture(callbacks, value)

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        callbacks = self._side.for_callbacks
        callbacks.run(self.wait)
        (done := torch.futures.Future()).set_result(None)  # which logs a callback's error
        done.add_done_callback(lambda _: callbacks.run(callback, self))


def _failed(error: Exception) -> Any:
    """Only a callback can really fail a future. To C++, as in DDP, `set_exception` sets a value."""

    def fail(_: object) -> None:
        raise error

    (done := torch.futures.Future()).set_result(None)
    return done.then(fail)
