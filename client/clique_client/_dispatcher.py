"""Takes a rank's calls to the right engine, in order, and turns failures into exceptions."""

import contextlib
import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from clique_client import _arrays, _codec, _process, _repeats, _verdict
from clique_client._calls import Call, Who
from clique_client._courier import Courier
from clique_client._errors import CliqueError
from clique_client._gpu.counters import GpuCounters
from clique_client._host_engine import HostEngine
from clique_client._repeats import Arguments, Describe
from clique_client._runtime import cuda_driver
from clique_client._runtime.host import HOST
from clique_client._session import Session
from clique_client._symmetric import SymmetricHeap
from clique_client._work import Work
from clique_kernels._host import Form, GpuRecipe, Halted, HostRecipe, Marker, Member, Shortcuts
from clique_proto.layout import Collective, Report, State

if TYPE_CHECKING:
    from clique_client._gpu.engine import GpuEngine

T = TypeVar("T")
CLOSED = "the communicator is closed"
FORKED = "the communicator belongs to the process that this one was forked from"

# A forked child must not free its parent's CUDA objects, so it keeps them.
_inherited: list[object] = []


class Dispatcher:
    def __init__(self, session: Session, on_fork: Callable[[], None]) -> None:
        self.session = session
        self.who = Who(session.rank, session.size)
        self.gpu: GpuEngine | None = None
        self.heap = SymmetricHeap(session)
        self.raised: CliqueError | None = None
        self._member = session.member
        self._on_fork = on_fork
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._courier = Courier(session, functools.partial(_abort, self._member))
        self._stream: int | None = None  # on the host, for calls with async_op
        self._last_queued: Future[None] | None = None
        self._closing = False
        self._repeats = _repeats.Repeats()
        _process.present.add(self)

    def start(self) -> None:
        """The clique's first call."""
        self.host = self.control(Call(Collective.INIT), lambda _: HostEngine(self.session))
        self.session.usage.shared_bytes = self.host.shared_bytes

    def shortcuts(self) -> Shortcuts:
        return Shortcuts(self._member, self._repeats.native, self._resume)

    def call(self, describe: Describe, arguments: Arguments, stream: object, async_op: bool) -> Any:
        """Check and run a collective."""
        current_stream = self._repeats.current_stream(describe, arguments) if async_op else None
        if current_stream or not async_op:
            try:
                result = self._repeats.run(describe, arguments, stream, self._resume)
            except Halted:
                raise self.failure() from None
            if result is not NotImplemented:
                if not (current_stream and self.gpu):
                    return result
                handle = current_stream() if stream is None else _arrays.stream_handle(stream)
                return self._work_until(self.gpu.mark(handle), current_stream, result)
        with self.refusing():
            call = describe(self.who, *arguments)
        result = self.submit(call, stream, async_op)
        self._repeats.learn(describe, arguments, call, self._write_recipe)
        return result

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        """Run a collective that has passed its checks."""
        if call.device is not None:
            with self.refusing():
                gpu, handle = self.gpu_for(call), _stream_for(call, stream)
            end = self._perform_next(gpu.run, call, handle, async_op)
            return self._work_until(end, call.current_stream, call.result) if end else call.result
        if stream is not None:
            with self.refusing():
                _stream_for(call, stream)
        if async_op:
            return Work(functools.partial(self._await, self._queue(call).result), call.result)
        self._perform_next(self.host.run, call)
        return call.result

    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        """Run a send or recv that has passed its checks. These take no number and no turn."""
        handle = _stream_for(call, stream)
        if call.device is None and not async_op:
            self._guard(self.host.transfer, call)
            return call.result
        if call.device is None:
            errand = self.host.errand(call)
        else:
            errand = self.gpu_for(call).errand(call, handle)
        self.session.posted += 1
        if not async_op:
            self._guard(self._courier.deliver, call, errand)(handle)
            return call.result
        delivery = self._guard(self._courier.start, call, errand)

        def finish() -> None:
            if follow := self._guard(self._courier.wait, delivery):
                follow(call.current_stream())

        return Work(functools.partial(self._await, finish), call.result)

    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """A call that moves no arrays: `run(number)` takes steps under its signature."""

        def begin_and_run(number: int) -> T:
            self._member.begin(call.signature(number))
            result = run(number)
            if self.gpu and call.collective is Collective.FREE:
                self.gpu.forget_regions()
            return result

        return self._perform_next(begin_and_run)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """A refused call takes its number, so a peer that made it is not paired with the next."""
        self.check()
        try:
            yield
        except Exception:
            self._member.skip(self._member.take())
            raise

    def gpu_for(self, call: Call) -> "GpuEngine":
        assert call.device is not None
        if self.gpu is None:
            runtime = cuda_driver().runtime(call.device)
            from clique_client._gpu.engine import GpuEngine

            with self._lock:
                self.gpu = self.gpu or GpuEngine(
                    self.session, runtime, self.heap, self.host.windows, self._courier.idle
                )
        self.gpu.check(call)
        return self.gpu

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
        if self._last_queued:
            wait([self._last_queued])
        self._guard(self._courier.drain)
        if self.gpu:
            self.gpu.synchronize()
        self.check()

    def stats(self) -> dict[str, Any]:
        member = self._member
        counters = dataclasses.asdict(self.gpu.counters() if self.gpu else GpuCounters())
        counters["calls"] = member.next_call() - self.session.first_count - 1
        counters["messages"] = member.messages + self.session.posted
        counters["bytes"] += member.host_bytes
        counters["symmetric_calls"] += member.symmetric_calls
        counters["shared_bytes"] += self.host.shared_bytes
        counters["symmetric_bytes"] = self.heap.nbytes()
        return counters | _codec.stats(member.tally, self.gpu.encoded() if self.gpu else None)

    def close(self) -> None:
        """Never waits: what is still queued runs on, and the rank leaves after it."""
        with self._lock:
            if self._closing:
                return
            self._closing = True
            if not self._courier.idle() or (self._last_queued and not self._last_queued.done()):
                self._enqueue(self._drain_and_stop)
            else:
                self._stop_calling()
            if self._stream is not None:
                HOST.destroy_stream(self._stream)

    def close_at_exit(self, uncaught: BaseException | None) -> None:
        # A process that is ending on Ctrl-C or an error must not wait for a peer first.
        interrupted = isinstance(uncaught, KeyboardInterrupt) and self.gpu and self.gpu.busy()
        if uncaught is not None and (interrupted or not self._idle()):
            _abort(self._member, uncaught)
        self.close()

    def finish_at_exit(self) -> None:
        if self._last_queued:
            wait([self._last_queued])
        if self.gpu:
            self.gpu.drain_at_exit()
        self._member.set_state(State.LEFT)

    def disown(self) -> None:
        self.session.disown()
        self._on_fork()
        if self.gpu:
            _inherited.append(self.gpu)

    def _resume(
        self,
        request: tuple[Describe, Arguments, int],
        number: int,
        lengths: list[int],
        declarations: bytes | None,
    ) -> None:
        """Finish a call that a recipe has begun."""
        describe, arguments, stream = request
        assert self.gpu
        call = describe(self.who, *arguments)
        self._guard(self.gpu.run, number, call, stream, False, (lengths, declarations))

    def _write_recipe(self, call: Call, form: Form) -> HostRecipe | GpuRecipe | None:
        if call.device is None:
            return HostRecipe(self._member, form)
        return self.gpu.write_recipe(call, form) if self.gpu else None

    def _work_until(self, end: Marker, current_stream: Callable[[], int], result: T) -> Work[T]:
        def follow() -> None:
            self.check()
            end.hold(current_stream())

        return Work(functools.partial(self._await, follow), result)

    def _idle(self) -> bool:
        return self._member.idle() and self._courier.idle()

    def _drain_and_stop(self) -> None:
        with contextlib.suppress(Halted):
            self._courier.drain()
        self._stop_calling()

    def _stop_calling(self) -> None:
        self._member.set_state(State.CLOSING)
        if self.gpu:
            self.gpu.close(self._leave)
        else:
            self._leave()

    def _leave(self) -> None:
        self.session.leave()
        _process.present.discard(self)

    def _enqueue(self, function: Callable[[], object]) -> Future[None]:
        if self._stream is None:
            self._stream = HOST.create_stream()
        self._last_queued = HOST.launch(function, self._stream)
        return self._last_queued

    def _queue(self, call: Call) -> Future[None]:
        def number_and_enqueue() -> Future[None]:
            number = self._member.take()
            return self._enqueue(lambda: self._perform(number, self.host.run, call))

        with self._lock:
            if self._closing:
                raise CliqueError(CLOSED)
            return self._guard(number_and_enqueue)

    def _await(self, finish: Callable[[], object]) -> None:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)
        try:
            finish()
        except Halted:
            raise self.failure() from None

    def _perform_next(self, run: Callable[..., T], *arguments: object) -> T:
        # Guarded twice: a signal's handler may raise just after `take`.
        return self._guard(lambda: self._perform(self._member.take(), run, *arguments))

    def _perform(self, number: int, run: Callable[..., T], *arguments: object) -> T:
        try:
            return self._guard(run, number, *arguments)
        finally:
            self._member.finish(number)

    def _guard(self, run: Callable[..., T], *arguments: object) -> T:
        try:
            return run(*arguments)
        except Halted:
            raise self.failure() from None
        except BaseException as error:
            if not (self._closing and isinstance(error, CliqueError)):
                _abort(self._member, error)
            raise


def _abort(member: Member, error: BaseException) -> None:
    """The call is half made, so no later one could be paired."""
    reason = f"{type(error).__name__} in the middle of a call: {error}"
    member.abort(reason.encode(errors="replace").decode().removesuffix(": "))


def _stream_for(call: Call, stream: object) -> int:
    if call.device is not None:
        return call.current_stream() if stream is None else _arrays.stream_handle(stream)
    if stream is not None:
        raise ValueError("stream= is for GPU arrays, and this call is on the host")
    return 0
