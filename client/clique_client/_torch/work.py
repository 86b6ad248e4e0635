"""The handles that the backend's calls return, one for each way in which a call may be running."""

import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.errors import CliqueError
from clique_client._core.threads import Task, in_a_thread
from clique_client._torch.untraced import untraced
from clique_kernels._host import Marker

_POLL_SECONDS = 1e-3
_timeouts: dict[Communicator, list[float]] = {}  # the usual one, then those in force
_timeouts_lock = threading.Lock()


@contextlib.contextmanager
def timing_out_after(comm: Communicator, seconds: float) -> Iterator[None]:
    """A background call's block and its waiter's may end in either order."""
    with _timeouts_lock:
        usual, comm.timeout = comm.timeout, seconds
        stack = _timeouts.setdefault(comm, [usual])
        stack.append(seconds)
    try:
        yield
    finally:
        with _timeouts_lock:
            del stack[stack.index(seconds, 1)]
            if len(stack) == 1:
                del _timeouts[comm]
            comm.timeout = stack[-1]


@untraced
class Finished(dist.Work):  # type: ignore[misc]
    """A call that has ended or, on the GPU, is queued on the stream of its caller."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        if self.is_completed():
            try:
                self.wait()
            except Exception as error:
                return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.tensors)

    def get_future(self) -> Any:
        future = self._new_future()
        future.set_result(list(self.tensors))
        return future

    def _new_future(self) -> Any:
        """On the GPU, it orders whoever waits for it after the stream on which it is set."""
        devices = {tensor.device for tensor in self.tensors if tensor.is_cuda}
        return torch.futures.Future(devices=list(devices))

    def _future_after(self, done: Task[None], finish: Callable[[], object]) -> Any:
        tensors, start = list(self.tensors), self._new_future()

        def outcome(_: object) -> list[Tensor]:
            finish()
            return tensors

        # Only a callback can really fail a future. To C++, as in DDP, `set_exception` sets a value.
        future = start.then(outcome)
        done.then(lambda: start.set_result(tensors))
        return future


class InUse:
    """Tensors that a side stream works on. Once the caller's stream has waited for that one, torch
    may give their memory to others at once. If nobody waits, torch is told to wait itself."""

    def __init__(self, tensors: Sequence[Tensor], stream: Any) -> None:
        self.tensors, self.stream = tensors, stream

    def __del__(self) -> None:
        for tensor in self.tensors:
            with contextlib.suppress(RuntimeError):  # it has no memory, or none on a GPU
                tensor.record_stream(self.stream)


@untraced
class OnStream(Finished):
    """A call that is queued on a side stream."""

    def __init__(
        self, tensors: Sequence[Tensor], comm: Communicator, in_use: InUse, end: Marker
    ) -> None:
        super().__init__(tensors)
        self._comm = comm
        self._in_use = in_use
        self._stream = in_use.stream
        self._end = end
        self._event = self._stream.record_event()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """As with NCCL, it blocks only if it is given a timeout."""
        if timeout:
            with timing_out_after(self._comm, timeout.total_seconds()):
                while not self._event.query():
                    time.sleep(_POLL_SECONDS)
        self._comm._raise_if_failed()
        self._end.hold(torch.cuda.current_stream(self._stream.device).cuda_stream)
        self._in_use.tensors = ()
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def get_future(self) -> Any:
        with torch.cuda.stream(self._stream):
            return super().get_future()


@untraced
class InBackground(Finished):
    """A call that another thread is making. That thread waits for its GPU work, if it has any."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        comm: Communicator,
        done: Task[None],
        on_raise: Callable[[], None],
    ) -> None:
        super().__init__(tensors)
        self._on_raise = on_raise
        self._comm = comm
        self._done = done

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and not self._done.wait(timeout.total_seconds()):
            # The clique's own timeout ends the call, so that every rank learns who was late.
            with timing_out_after(self._comm, timeout.total_seconds()):
                self._done.wait()
        try:
            self._done.result()
        except CliqueError:
            self._on_raise()
            raise
        return True

    def is_completed(self) -> bool:
        return self._done.done

    def get_future(self) -> Any:
        return self._future_after(self._done, self.wait)


@untraced
class Awaited(Finished):
    """Sends and receives, or several calls as one. They go on by themselves, but tell nobody of
    their end: the first question about it starts a thread that waits."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        comm: Communicator,
        waits: Sequence[Callable[[], object]],
        source: int | None = None,
    ) -> None:
        super().__init__(tensors)
        self._comm = comm
        self._waits = waits
        self._source = source
        self._done: Task[None] | None = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            with timing_out_after(self._comm, timeout.total_seconds()):
                return self.wait()
        for wait in self._waits:
            wait()
        return True

    def is_completed(self) -> bool:
        return self._watch().done

    def get_future(self) -> Any:
        return self._future_after(done := self._watch(), done.result)

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only a recv has a source rank")
        return self._source

    _source_rank = source_rank

    def _watch(self) -> Task[None]:
        self._done = self._done or in_a_thread(self._wait_to_the_end, "clique-wait")
        return self._done

    def _wait_to_the_end(self) -> None:
        process_state.ending.add(threading.current_thread())
        if device := next((tensor.device for tensor in self.tensors if tensor.is_cuda), None):
            torch.cuda.set_device(device)  # or this new thread would make a context on GPU 0
            with torch.cuda.stream(stream := torch.cuda.Stream(device)):
                self.wait()
            stream.synchronize()
        self.wait()
