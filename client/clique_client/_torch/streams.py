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

from clique_client._arrays.torch import stream_finder
from clique_client._runtime import cuda_driver
from clique_client._torch.untraced import untraced
from clique_kernels._host import Marker

T = TypeVar("T")


class SideStream:
    def __init__(self, device: int, priority: int) -> None:
        self.device = device
        self.stream = stream = torch.cuda.Stream(device, priority=priority)
        self.handle: int = stream.cuda_stream
        self.current = stream_finder()
        self.is_time_sliced = False  # with the ranks that its calls wait for
        self.devices = [stream.device]
        self._identity = (stream.stream_id, device, stream.device_type)
        self.mark: Callable[[int], Marker] = cuda_driver().runtime(device).native().mark

    @functools.cached_property
    def for_callbacks(self) -> "SideStream":
        """Peers do not wait for their work, and so it must not hold up later calls."""
        callbacks = SideStream(self.device, 0)
        callbacks.is_time_sliced, callbacks.for_callbacks = self.is_time_sliced, callbacks
        return callbacks

    def hold_current(self, until: Marker) -> int:
        """Returns the stream that it has held."""
        until.hold(stream := self.current(self.device))
        return stream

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


@untraced
class InUse:
    """Tensors that a side stream works on. Once the caller's stream has waited for that one, torch
    may give their memory to others at once. If nobody waits, torch is told to wait itself."""

    __slots__ = ("caller", "side", "tensors")

    def __init__(self, tensors: Sequence[Tensor], side: SideStream, caller: int | None) -> None:
        self.tensors, self.side, self.caller = tensors, side, caller

    def __del__(self) -> None:
        for tensor in self.tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else [tensor]:
                with contextlib.suppress(RuntimeError):  # it has no memory, or none on a GPU
                    part.record_stream(self.side.stream)


@untraced
class StreamFuture(torch.futures.Future):  # type: ignore[misc]
    """Done at once, as NCCL's are: its value is ready at `end`, in the side stream."""

    def __init__(self, value: object, in_use: InUse, end: Marker) -> None:
        side = in_use.side
        torch._C.Future.__init__(self, side.devices)
        side.run(torch._C.Future.set_result, self, value)
        self._value, self._side, self._in_use, self._end = value, side, in_use, end
        # DDP waits in C++, by the event, when the backward pass ends. This comes just before.
        if side.is_time_sliced and torch._C._current_graph_task_id() >= 0:
            hold = functools.partial(side.hold_current, end)
            torch.autograd.Variable._execution_engine.queue_callback(hold)

    def wait(self) -> Any:
        if self._side.hold_current(self._end) != self._in_use.caller:
            return torch._C.Future.wait(self)  # which tells the allocator of this other stream
        self._in_use.tensors = ()
        return self._value

    def then(self, callback: Callable[[Any], object]) -> Any:
        callbacks = self._side.for_callbacks
        callbacks.run(self.wait)
        try:
            value = callbacks.run(callback, self)
        except Exception as error:
            return _failed(error)
        return StreamFuture(value, InUse((), callbacks, None), callbacks.mark(callbacks.handle))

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
