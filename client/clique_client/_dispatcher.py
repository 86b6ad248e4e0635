"""Takes a rank's calls to the right engine, in order, and turns failures into exceptions."""

import atexit
import copy
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from clique_client import _arrays, _verdict
from clique_client._calls import Call
from clique_client._errors import CliqueError
from clique_client._gpu.counters import GpuCounters
from clique_client._host_engine import HostEngine
from clique_client._runtime import cuda_driver
from clique_client._runtime.worker import Worker
from clique_client._session import Session
from clique_client._work import Work
from clique_kernels._host import Halted
from clique_proto.layout import Collective, Report, State

if TYPE_CHECKING:
    from clique_client._gpu.engine import GpuEngine

T = TypeVar("T")
CLOSED = "the communicator is closed"
FORKED = "the communicator belongs to the process that this one was forked from"

# Every dispatcher that has not finished leaving, with what to tell its communicator after a fork.
_present: dict["Dispatcher", Callable[[], None]] = {}


class Dispatcher:
    def __init__(self, session: Session, on_fork: Callable[[], None]) -> None:
        self.session = session
        self.gpu: GpuEngine | None = None
        self.raised: CliqueError | None = None
        self._member = session.member
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        self._last_async: Future[None] | None = None
        self._closing = False
        _present[self] = on_fork
        try:
            self.host = self._perform_next(self._start_host)
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        """Run a call that has passed its checks."""
        if call.device is not None:
            return self._submit_to_gpu(call, stream, async_op)
        if stream is not None:
            raise self.refuse(ValueError("stream= is for GPU arrays, and this call is on the host"))
        if async_op:
            return Work(functools.partial(_await, self._queue(call), os.getpid()), call.result)
        self._perform_next(self.host.run, call)
        return call.result

    def refuse(self, error: Exception) -> Exception:
        """A refused call takes its number, so a peer that made it is not paired with the next."""
        self._member.skip(self._member.take())
        return error

    def check(self) -> None:
        if self._member.halted():
            raise self.failure()

    def failure(self) -> CliqueError:
        if not self.raised:
            report = self._member.verdict()
            if report is None:
                return CliqueError(CLOSED)
            by_ticket = self.gpu.signature_of if self.gpu else lambda _: None
            self.raised = _verdict.to_error(Report.from_buffer_copy(report), by_ticket)
        return copy.copy(self.raised)  # the original would collect tracebacks, and their arrays

    def synchronize(self) -> None:
        if self._last_async:
            wait([self._last_async])
        if self.gpu:
            self.gpu.synchronize()
        self.check()

    def stats(self) -> dict[str, int]:
        counters = dataclasses.asdict(self.gpu.counters() if self.gpu else GpuCounters())
        counters["calls"] = self._member.next_call() - self.session.first_count - 1
        counters["bytes"] += self._member.host_bytes
        counters["shared_bytes"] += self.host.shared_bytes
        return counters

    def close(self) -> None:
        """Never waits: what is still queued runs on, and the rank leaves after it."""
        with self._lock:
            if self._closing:
                return
            self._closing = True
            queued = self._last_async and not self._last_async.done()
            if self._worker and queued:
                self._worker.submit(self._stop_calling)
            else:
                self._stop_calling()
            if self._worker:
                self._worker.stop()

    def _stop_calling(self) -> None:
        self._member.set_state(State.CLOSING)
        if self.gpu:
            self.gpu.close(self._leave)
        else:
            self._leave()

    def _leave(self) -> None:
        self.session.leave()
        del _present[self]

    def _start_host(self, number: int) -> HostEngine:
        self._member.begin(number, Collective.INIT, 0, 0, 0, 0, False, 0, 0)
        return HostEngine(self.session)

    def _queue(self, call: Call) -> Future[None]:
        with self._lock:
            if self._closing:
                raise CliqueError(CLOSED)
            try:
                self._worker = self._worker or Worker()
                number = self._member.take()
                future = self._worker.submit(lambda: self._perform(number, self.host.run, call))
                self._last_async = future
            except BaseException as error:
                self._abort(error)
                raise
        return future

    def _submit_to_gpu(self, call: Call, stream: object, async_op: bool) -> Any:
        assert call.device is not None
        try:
            gpu = self.gpu or self._start_gpu(call.device)
            gpu.check(call)
            handle = call.current_stream() if stream is None else _arrays.stream_handle(stream)
        except Exception as error:
            raise self.refuse(error) from error.__cause__
        order_current_stream = self._perform_next(gpu.run, call, handle, async_op)
        if not order_current_stream:
            return call.result

        def finish() -> None:
            self.check()
            order_current_stream()

        return Work(finish, call.result)

    def _start_gpu(self, device: int) -> "GpuEngine":
        driver = cuda_driver()
        from clique_client._gpu.engine import GpuEngine

        with self._lock:
            self.gpu = self.gpu or GpuEngine(self.session, driver.runtime(device))
            return self.gpu

    def _perform_next(self, run: Callable[..., T], *arguments: object) -> T:
        try:
            return self._perform(self._member.take(), run, *arguments)
        except CliqueError:
            raise
        except BaseException as error:
            # A signal's handler may raise just after `take`, and later calls would wait for good.
            self._abort(error)
            raise

    def _perform(self, number: int, run: Callable[..., T], *arguments: object) -> T:
        try:
            return run(number, *arguments)
        except Halted:
            raise self.failure() from None
        except BaseException as error:
            self._abort(error)
            raise
        finally:
            self._member.finish(number)

    def _abort(self, error: BaseException) -> None:
        """The call is half made, so no later one could be paired."""
        reason = f"{type(error).__name__} in the middle of a call: {error}"
        self._member.abort(reason.encode(errors="replace").decode().removesuffix(": "))


def _await(future: Future[None], pid: int) -> None:
    if os.getpid() != pid:
        raise CliqueError(FORKED)
    future.result()


@atexit.register
def _leave_all() -> None:
    """Peers may need this process's queued work, so it lives until that is done or has failed."""
    uncaught = getattr(sys, "last_value", None)
    for dispatcher in list(_present):
        # A process that is ending on Ctrl-C or an error must not wait for a peer first.
        if uncaught is not None and not dispatcher._member.idle():
            dispatcher._abort(uncaught)
        dispatcher.close()
    for dispatcher in list(_present):
        if dispatcher._last_async:
            wait([dispatcher._last_async])
        if dispatcher.gpu:
            dispatcher.gpu.drain_at_exit()
        if dispatcher in _present:
            dispatcher.session.member.set_state(State.LEFT)


def _disown_all() -> None:
    for dispatcher, on_fork in _present.items():
        dispatcher.session.disown()
        on_fork()
        if dispatcher.gpu:
            _inherited.append(dispatcher.gpu)
    _present.clear()


# A child must not free its parent's CUDA objects, so it keeps them.
_inherited: list[object] = []
os.register_at_fork(after_in_child=_disown_all)
