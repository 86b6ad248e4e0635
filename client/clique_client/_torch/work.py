"""The handles that the backend's calls return, one for each way in which a call may be running."""

import contextlib
import ctypes
import datetime
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.errors import CliqueError
from clique_client._core.threads import Task, in_a_thread
from clique_client._torch.streams import InUse, StreamFuture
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

    _orphans: deque["Finished"] = deque()  # noqa: RUF012
    _is_registered = _has_served = False
    _HEADER_BYTES = object.__basicsize__
    _pointer_at, _count_at = ctypes.c_size_t.from_address, ctypes.c_uint32.from_address

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        dist.Work.__init__(self)
        self.tensors = tensors

    def __del__(self) -> None:
        """C++ that keeps a work does not keep its Python half, without which its `wait` never
        returns. So that half lives on, until a later one finds that C++ has let it go."""
        if self._is_held_by_cpp():
            if self._has_served:  # a CUDA graph's pool must know of every tensor that lives
                self._let_tensors_go()
            orphans = self._orphans
            orphans.append(self)
            try:
                for _ in range(2):
                    if (oldest := orphans.popleft())._is_held_by_cpp():
                        orphans.append(oldest)
            except IndexError:  # other threads have taken them
                pass

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._wait(timeout)
        self._has_served = True
        if self._is_registered:
            self._is_registered = False
            for tensor in self.tensors:  # the only way out of the registry
                torch.ops._c10d_functional.wait_tensor(tensor)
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
        self._has_served = True
        if not self._is_for_the_fp16_hook():
            return self._future()
        # That hook needs a list of C++'s own. Only `fork` makes such a future, which knows nothing
        # of streams, so the call must have ended.
        (tensor,) = self.result()
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).synchronize()
        return torch._C.fork(lambda: [tensor])

    def register(self) -> None:
        """So that compiled code, which has only the tensors, can wait for it."""
        self._is_registered = True
        for tensor in self.tensors:
            torch._C._distributed_c10d._register_work(tensor, self)

    def _wait(self, timeout: datetime.timedelta | None) -> None:
        pass

    def _future(self) -> Any:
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

    def _let_tensors_go(self) -> None:
        self.tensors = ()

    def _is_for_the_fp16_hook(self) -> bool:
        """DDP's built-in one asks from C++, about a float16 copy. A bucket itself has views."""
        if len(self.tensors) != 1 or (tensor := self.tensors[0]).dtype is not torch.float16:
            return False
        if tensor.is_sparse or not self._is_held_by_cpp():
            return False
        storage = tensor.untyped_storage()
        return bool(torch._C._storage_Use_Count(storage._cdata) == 2)  # the tensor, and `storage`

    def _is_held_by_cpp(self) -> bool:
        """torch has no call for this. pybind11 puts the C++ object's address after the Python
        header, and that object has its reference count after its table of virtual functions."""
        address = self._pointer_at(id(self) + self._HEADER_BYTES).value
        return bool(address) and self._count_at(address + 8).value > 1


@untraced
class OnStream(Finished):
    """A call that is queued on a side stream."""

    def __init__(
        self, tensors: Sequence[Tensor], comm: Communicator, in_use: InUse, end: Marker
    ) -> None:
        dist.Work.__init__(self)
        self.tensors, self._comm, self._in_use, self._end = tensors, comm, in_use, end

    def is_completed(self) -> bool:
        return self._end.done()

    def block_current_stream(self) -> None:
        self.wait()

    def _wait(self, timeout: datetime.timedelta | None) -> None:
        """As with NCCL, it blocks only if it is given a timeout."""
        if timeout:
            with timing_out_after(self._comm, timeout.total_seconds()):
                while not self._end.done():
                    time.sleep(_POLL_SECONDS)
        self._comm._raise_if_failed()
        self._in_use.side.hold_current(self._end)
        self._in_use.tensors = ()

    def _future(self) -> Any:
        return StreamFuture(list(self.tensors), self._in_use, self._end)

    def _let_tensors_go(self) -> None:
        self.tensors, self._in_use = (), InUse((), self._in_use.side, None)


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

    def is_completed(self) -> bool:
        return self._done.done

    def _wait(self, timeout: datetime.timedelta | None) -> None:
        if timeout and not self._done.wait(timeout.total_seconds()):
            # The clique's own timeout ends the call, so that every rank learns who was late.
            with timing_out_after(self._comm, timeout.total_seconds()):
                self._done.wait()
        try:
            self._done.result()
        except CliqueError:
            self._on_raise()
            raise

    def _future(self) -> Any:
        return self._future_after(self._done, self.wait)


@untraced
class Awaited(Finished):
    """Sends and receives, or several calls as one. They go on by themselves, but tell nobody of
    their end: the first question about it starts a thread that waits."""

    _done: Task[None] | None = None
    _has_ended = False

    def __init__(
        self, tensors: Sequence[Tensor], comm: Communicator, waits: Sequence[Callable[[], object]]
    ) -> None:
        dist.Work.__init__(self)
        self.tensors, self._comm, self._waits = tensors, comm, waits

    def is_completed(self) -> bool:
        if self._has_ended and not any(tensor.is_cuda for tensor in self.tensors):
            return True
        return self._watch().done

    def _wait(self, timeout: datetime.timedelta | None) -> None:
        if timeout:
            with timing_out_after(self._comm, timeout.total_seconds()):
                return self._wait(None)
        for wait in self._waits:
            wait()
        self._has_ended = True

    def _future(self) -> Any:
        return self._future_after(done := self._watch(), done.result)

    def _let_tensors_go(self) -> None:
        self.tensors = ()
        if self._has_ended:
            self._waits = ()

    def _watch(self) -> Task[None]:
        self._done = self._done or in_a_thread(self._wait_to_the_end, "clique-wait")
        return self._done

    def _wait_to_the_end(self) -> None:
        process_state.join_at_exit()
        if device := next((tensor.device for tensor in self.tensors if tensor.is_cuda), None):
            torch.cuda.set_device(device)  # or this new thread would make a context on GPU 0
            with torch.cuda.stream(stream := torch.cuda.Stream(device)):
                self._wait(None)
            stream.synchronize()
        self._wait(None)


@untraced
class Received(Awaited):
    """With no `source`, its one wait tells which rank that was."""

    source: int | None = None

    def source_rank(self) -> Any:
        return self._waits[0]() if self.source is None else self.source

    _source_rank = source_rank
