"""The engine of a clique on one node. It owns the rank's host and GPU engines, runs what the
extension leaves to Python, and raises failures."""

import contextlib
import copy
import dataclasses
import functools
import os
import struct
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.symmetric_heap import SymmetricHeap
from clique_client._calls import checks, codec_options, failure_report, torn_inputs
from clique_client._calls.call import Call
from clique_client._core import process_state
from clique_client._core.dtypes import NumpyType
from clique_client._core.errors import (
    CLOSED,
    FORKED,
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    PeerLostError,
)
from clique_client._core.limits import explained
from clique_client._core.threads import Worker
from clique_client._core.work import Pending, Work
from clique_client._engine import forming, growth
from clique_client._engine.base import CommEngine, Own, Owner, abort_reason
from clique_client._gpu.counters import GpuCounters
from clique_client._runtime import cuda_driver
from clique_client._shm.engine import HostEngine
from clique_client._shm.p2p_progress import P2pProgress
from clique_kernels import _host
from clique_kernels._host import Finishing, Halted, Member
from clique_proto.layout import Collective, Failure, Report, State

if TYPE_CHECKING:
    from clique_client._gpu.engine import GpuEngine
    from clique_client._gpu.p2p import GpuP2p

T = TypeVar("T")
_NONE_LOST = 2**64  # above the number of any call

# A forked child must not free its parent's CUDA objects, so it keeps them.
_inherited: list[object] = []


class Dispatcher(CommEngine):
    def __init__(self, session: Session) -> None:
        super().__init__(session.rank, session.size, session.member)
        self.session = session
        self.joined = session.membership.joined
        self.gpu: GpuEngine | None = None
        self.heap = SymmetricHeap(session)
        self.drops_unmatched_calls_at_exit = True
        self._member = session.member
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._p2p = P2pProgress(session, functools.partial(_abort, self._member))
        self._worker = Worker()  # for collectives on the host with async_op
        self._first_lost = _NONE_LOST  # of those that did not finish, as no later one can
        self._closing = self._closed = False
        process_state.present.add(self)

    @property
    def timeout(self) -> float:
        return self.session.timeout

    def set_timeout(self, seconds: float) -> None:
        self.session.set_timeout(seconds)

    def start(self) -> None:
        self.host = self.control(Call(Collective.INIT), lambda _: HostEngine(self.session))
        self.session.usage.shared_bytes = self.host.shared_bytes

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        """A collective that is strided on the host, or brings its own procedure."""
        handle = self.check_call(call, stream, async_op)
        if call.device is not None:
            self._perform_next(self.gpu_for(call).run, call, handle)
            if not async_op:
                return call.result
            return self.work_after(handle, lambda _: call.current_stream(), call.result)
        if async_op:
            return self.enqueue(lambda number: self.host.run(number, call), call.result)
        self._perform_next(self.host.run, call)
        return call.result

    def enqueue(self, run: Callable[[int], object], result: T) -> Work[T]:
        """Has the worker make a collective on the host. A thread that waits for it never makes it
        instead, because Ctrl-C could then cut it in half."""
        with self._lock:
            if self._closing:
                raise CliqueError(CLOSED)
            try:
                number = self._member.take()
                wait = self._worker.push(functools.partial(self._perform_queued, number, run))
            except BaseException as error:
                self.give_up(error)
                raise
        return Work(result, self._await, self._finish_queued, wait, number)

    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        """A send or recv on the host that is queued or strided."""
        self.check_call(call, stream, async_op)
        if not async_op:
            self._guard(self.host.transfer, call)
            return call.result
        self.session.posted += 1
        request = self._guard(self._p2p.start, call, self.host.p2p_op(call))
        return Work(call.result, self._await, self._guard, self._p2p.wait, request)

    def recv_from_any(self, call: Call) -> Work[int]:
        self.check_call(call, None, True)
        self.session.posted += 1
        request = self._guard(self._p2p.start, call, self.host.p2p_op(call))
        return Pending(lambda: self._await(self._guard, self._p2p.wait, request))

    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """`run` takes steps under the call's signature."""

        def begin_and_run(number: int) -> T:
            self._member.begin(call.signature(number))
            result = run(number)
            if self.gpu and call.collective is Collective.FREE:
                self.gpu.forget_region(call.digest)
            return result

        return self._perform_next(begin_and_run)

    def share_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        packing = struct.Struct(f"{len(numbers)}q")
        return [packing.unpack(raw) for raw in self.session.exchange(packing.pack(*numbers))]

    def mismatch(self, call: Call, number: int, culprit: int, text: str) -> NoReturn:
        self._member.fail(Failure.MISMATCH, 1 << culprit, call.signature(number), text)
        raise Halted

    def join_team(self, call: Call, number: int, members: list[int], own: Own[Owner]) -> Owner:
        session = self.session
        name = f"team {members[0]} of call {number} of {session.clique:016x}".encode()
        place = Place(name, members.index(self.rank), len(members))
        daemon = session.membership.lease.daemon
        try:
            return forming.join_clique(Dispatcher, own, place, self.timeout, session.check, daemon)
        except CollectiveTimeoutError as error:
            culprits = sum(1 << members[rank] for rank in error.ranks)
            self._member.fail(Failure.TIMEOUT, culprits, call.signature(number), "")
            raise Halted from None
        except (PeerLostError, AbortedError):
            session.exchange(b"")  # the culprit will not come
            raise

    def shrink(self, own: Own[Owner], leave: Callable[[], None]) -> Owner:
        return forming.shrink(Dispatcher, own, self.session, leave)

    def grow(self, own: Own[Owner], leave: Callable[[], None]) -> Owner | None:
        return growth.grow(Dispatcher, own, self, self.session, leave)

    def empty(self, call: Call, shape: tuple[int, ...], dtype: NumpyType) -> Any:
        heap = self.heap
        allocate = heap.allocate_on_host if call.device is None else self.gpu_for(call).allocate
        region = self.control(call, lambda number: heap.add(allocate(number, call.sends[0])))
        return region if isinstance(region, CliqueError) else heap.array(region, shape, dtype)

    def peer(self, x: object, rank: int) -> Any:
        return self.heap.peer(x, rank)

    def free(self, view: View) -> None:
        region = self.heap.region_of(view)
        call = Call(Collective.FREE, region.device, digest=region.id)
        self.control(call, lambda _: self.heap.drop(region))

    def refuse(self, error: BaseException) -> None:
        if self._goes_on_after(error):
            self._member.skip(self._member.take())

    def refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        if not self._goes_on_after(error):
            return
        if address is None:
            self._member.refuse_unaddressed()
            return
        call = Call(kind, root=address[0], tag=address[1])
        self._guard(self._p2p.start, call, self.host.refusal(call))

    def abort(self, reason: str) -> None:
        self._told = True
        self._member.abort(reason)

    def check_call(self, call: Call, stream: object, async_op: bool) -> int:
        """The last checks. Returns the call's stream."""
        handle = stream_for(call, stream)
        if _host.any_torn():
            if call.device is None:
                torn_inputs.check(call, async_op)
            else:
                self.gpu_for(call).check_torn(call, handle, async_op)
        return handle

    def gpu_for(self, call: Call) -> "GpuEngine":
        """Raises if the call must be refused."""
        assert call.device is not None
        gpu = self.gpu_on(call.device)
        for view in (call.source, call.target):
            if view and view.strides is not None:
                checks.axes(view)
        return gpu

    def gpu_on(self, device: int) -> "GpuEngine":
        if self.gpu is None:
            runtime = cuda_driver().runtime(device)
            from clique_client._gpu.engine import GpuEngine

            with self._lock:
                self.gpu = self.gpu or GpuEngine(self.session, runtime, self.heap, self.host)
        if device != self.gpu.device:
            raise ValueError(
                f"this rank's communicator is on cuda:{self.gpu.device}, "
                f"and the call on cuda:{device}"
            )
        return self.gpu

    def work_after(self, stream: int, current_stream: Callable[[int], int], result: T) -> Work[T]:
        """For the GPU collective that this thread has just queued."""
        assert self.gpu
        gpu, end, number = self.gpu, self.gpu.mark(stream), _host.last_number()

        def follow() -> None:
            if self._member.halted() and gpu.aftermath.has_failed(number):
                raise Halted
            end.hold(current_stream(gpu.device))

        return Work(result, self._await, follow)

    def message_work(
        self,
        p2p: "GpuP2p",
        op: _host.P2pOp,
        captured_on: int | None,
        current_stream: Callable[[int], int],
        result: T,
    ) -> Work[T]:
        """For the GPU send or recv that this thread has just queued."""
        assert self.gpu
        device = self.gpu.device
        # A replay shuts the gate again, and a wait on another stream must come after that.
        shut = None if captured_on is None else self.gpu.mark(captured_on)

        def finish() -> None:
            stream = current_stream(device)
            if shut:
                shut.hold(stream)
            p2p.queue.finish(op, stream)

        return Work(result, self._await, finish)

    def give_up(self, error: BaseException) -> None:
        """In the middle of a call."""
        if not (isinstance(error, Halted) or (self._closing and isinstance(error, CliqueError))):
            _abort(self._member, explained(error))

    def tell(self, error: BaseException) -> None:
        self._told |= self._member.halted()
        super().tell(error)

    def check(self) -> None:
        if self._member.halted():
            raise self.failure()

    def failure(self) -> CliqueError:
        if not self.raised:
            if not (error := self._reported_error()):
                return CliqueError(CLOSED)
            self._worker.drain()
            if self.gpu:
                self.gpu.wait_for_messages()
                self.gpu.aftermath.mark_torn_inputs()
            self.raised = error
            self._note_told()
        error = copy.copy(self.raised)  # the original would collect tracebacks, and their arrays
        if self._member.tore or (self.gpu and self.gpu.aftermath.tore):
            error.args = (f"{error}{torn_inputs.NOTE}",)
        return error

    def synchronize(self) -> None:
        """A failure that comes after the last queued call has finished is the next call's. Raised
        here, it would invite the program to make that one again, on its own result."""
        was_sound = not self._member.halted()
        self._worker.drain()
        self._guard(self._p2p.drain)
        if self.gpu:
            self.gpu.synchronize(Finishing.ALL)
        if (
            not was_sound
            or self.has_failed_calls()
            or (self.gpu and self.gpu.has_lost_any_message())
        ):
            self.check()

    def raise_what_has_failed(self) -> None:
        """Waits for the GPU's queued calls, and for nothing else."""
        if self.gpu and not self._told:
            self.gpu.synchronize()
        super().raise_what_has_failed()

    def has_failed_calls(self) -> bool:
        return self._member.halted() and (
            self._has_lost_host_calls() or bool(self.gpu and self.gpu.has_failed_calls())
        )

    def explain(self, view: View, collective: Collective) -> str:
        if view.device is not None:
            known = self.gpu and self.gpu.explain(collective, view)
            path = known or "undecided until a GPU call has placed the ranks"
            return f"cuda:{view.device}: {path}"
        symmetric = view.strides is None and self.heap.find(view) is not None
        path = f"the host: {self.host.plan.explain(collective, view.nbytes, symmetric)}"
        if view.strides is not None:
            path += "; packed first, because it is not contiguous"
        return path

    def stats(self) -> dict[str, Any]:
        member = self._member
        counters = dataclasses.asdict(self.gpu.counters() if self.gpu else GpuCounters())
        counters["calls"] = member.next_call() - self.session.first_count - 1
        counters["messages"] = member.messages + self.session.posted
        counters["bytes"] += member.host_bytes
        counters["symmetric_calls"] += member.symmetric_calls
        counters["shared_bytes"] += self.host.shared_bytes
        counters["symmetric_bytes"] = self.heap.nbytes()
        return counters | codec_options.stats(
            member.tally, self.gpu.encoded() if self.gpu else None
        )

    def close(self) -> None:
        """Each step may be taken twice, so that it can be called again after an interrupt."""
        with self._lock:
            if self._closed:
                return
            self._closing = True
            if self._are_messages_matched() and self._worker.idle():
                self._stop_calling()
            else:
                self._worker.push(self._drain_and_stop)
            self._closed = True

    def start_exit(self, uncaught: BaseException | None) -> None:
        # A process that is ending on Ctrl-C or an error must not wait for a peer first.
        interrupted = isinstance(uncaught, KeyboardInterrupt) and self.gpu and self.gpu.busy()
        unmatched = self.gpu and self.gpu.queue.waits_for_a_peer()
        if uncaught is not None and (interrupted or unmatched or not self._idle()):
            self._told = True
            _abort(self._member, uncaught)
        if self.drops_unmatched_calls_at_exit:
            self._member.start_exit()

    def close_at_exit(self) -> None:
        self._closing = True
        self._worker.drain()
        if self._member.state(self.rank) == State.ACTIVE:
            self._drain_and_stop()
        self._closed = True

    def finish_at_exit(self) -> None:
        if self.gpu:
            self.gpu.drain_at_exit()
        self._note_unreported(self._reported_error)
        self._member.advance_state(State.LEFT)

    def disown(self) -> None:
        self._member.disown()
        self.on_fork()
        if self.gpu:
            _inherited.append(self.gpu)

    def _goes_on_after(self, error: BaseException) -> bool:
        if not isinstance(error, Exception):  # the program cannot know whether the call was made
            self._told = True
            _abort(self._member, error)
        return not (self._closing or self._member.halted())

    def _reported_error(self) -> CliqueError | None:
        if (report := self._member.failure_report()) is None:
            return None
        by_tag = self.gpu.signature_of if self.gpu else lambda _: None
        return failure_report.to_error(Report.from_buffer_copy(report), by_tag)

    def _has_lost_host_calls(self) -> bool:
        return self._first_lost != _NONE_LOST or self._p2p.lost_a_send

    def _idle(self) -> bool:
        return self._member.idle() and self._are_messages_matched()

    def _are_messages_matched(self) -> bool:
        return self._p2p.idle() and not (self.gpu and self.gpu.has_unmatched_messages())

    def _drain_and_stop(self) -> None:
        try:
            self._p2p.drain()
        except Halted:
            sends = (each.call.collective is Collective.SEND for each in self._p2p.pending())
            self._p2p.lost_a_send |= any(sends)
        if self.gpu and self.gpu.p2p:
            with contextlib.suppress(Halted):
                self._p2p.lost_a_send |= self.gpu.p2p.await_matches()
        if self._has_lost_host_calls() and not self._member.halted():
            process_state.warn(f"rank {self.rank} has dropped a queued call that no peer had made")
        self._stop_calling()

    def _stop_calling(self) -> None:
        self._worker.stop()
        self._member.advance_state(State.CLOSING)
        if self.gpu:
            self.gpu.close(self._leave)
        else:
            self._leave()

    def _leave(self) -> None:
        self._note_unreported(self._reported_error)
        self.session.leave()
        process_state.present.discard(self)

    def _perform_queued(self, number: int, run: Callable[[int], object]) -> None:
        try:
            run(number)
        except BaseException as error:  # the clique's failure report will have the cause
            self._first_lost = min(self._first_lost, number)
            self.give_up(error)
        finally:
            self._member.finish(number)

    def _finish_queued(self, wait: Callable[[], object], number: int) -> None:
        wait()
        if number >= self._first_lost:
            raise Halted

    def _await(self, finish: Callable[..., T], *arguments: object) -> T:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)
        try:
            return finish(*arguments)
        except Halted:
            raise self.failure() from None

    def _perform_next(self, run: Callable[..., T], *arguments: object) -> T:
        def perform() -> T:
            number = self._member.take()  # a signal's handler may raise just after it
            try:
                return run(number, *arguments)
            except BaseException as error:
                self.give_up(error)  # before the next call has its turn
                raise
            finally:
                self._member.finish(number)

        return self._guard(perform)

    def _guard(self, run: Callable[..., T], *arguments: object) -> T:
        """On a thread of the program's: an exception in `run` fails the clique."""
        try:
            return run(*arguments)
        except Halted:
            raise self.failure() from None
        except BaseException as error:
            self.give_up(error)
            self.tell(error)
            raise


def _abort(member: Member, error: BaseException) -> None:
    member.abort(abort_reason(error))


def stream_for(call: Call, stream: object) -> int:
    if call.device is not None:
        return call.current_stream() if stream is None else _arrays.stream_handle(stream)
    if stream is not None:
        raise ValueError("stream= is for GPU arrays, and this call is on the host")
    return 0
