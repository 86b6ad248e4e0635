"""The engine of a clique across nodes. It runs the calls in order, on a thread of their own."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.lease import nothing
from clique_client._bootstrap.symmetric_heap import OutOfMemoryError
from clique_client._calls import torn_inputs
from clique_client._calls.call import Call
from clique_client._calls.failure_report import name_ranks
from clique_client._core import process_state
from clique_client._core.dtypes import NumpyType
from clique_client._core.errors import CLOSED, FORKED, CliqueError, UnsupportedError
from clique_client._core.limits import explained
from clique_client._core.threads import Task, Worker, start_thread
from clique_client._core.work import Pending, Work
from clique_client._engine import forming
from clique_client._engine.base import CommEngine, Own, Owner, abort_reason
from clique_client._engine.dispatcher import Dispatcher
from clique_client._multinode import rejoin
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.algorithms import Algorithms
from clique_client._multinode.encoded import Encoded
from clique_client._multinode.failure_detector import FAILURES, FailureDetector, Wait
from clique_client._multinode.gloo import Link
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.mesh import Mesh
from clique_client._multinode.node import Node, blame
from clique_client._multinode.p2p import P2p
from clique_client._multinode.shrink import find_survivors
from clique_client._multinode.signatures import ANY, sign
from clique_client._multinode.topology import Member, Roster, Topology
from clique_kernels._host import Halted, awake_seconds, count_submission
from clique_proto.layout import Collective

if TYPE_CHECKING:
    from clique_client._multinode.gpu_memory import GpuMemory

T = TypeVar("T")
Run = Callable[[int, Callable[[], None]], T]  # is given the call's number, and `confirm`
Ended = Callable[[float], bool]  # waits for up to so many seconds
_LEAVING_SECONDS = 0.25  # so that peers hear of an idle rank's `close`, whatever follows it


class MultinodeEngine(CommEngine):
    _agreement: Agreement

    def __init__(
        self,
        mesh: Mesh,
        roster: Roster,
        timeout: float,
        door: rejoin.Address | None,
        daemon: Daemon | None,
    ) -> None:
        self._detector = detector = FailureDetector(mesh, roster, timeout)
        super().__init__(detector.rank, len(roster.members), None)
        self.joined, self._has_vacancy = roster.joined, self.size < roster.places
        self._door, self._daemon = door, daemon
        self._topology = Topology([member.node for member in roster.members])
        self._neighbours = self._topology.nodes[self._topology.node_of[self.rank]]
        self._link = Link(detector)
        self._node = Node(detector, self._neighbours)
        self._p2p = P2p(self._node, self._link, detector)
        self._host = HostMemory(self._link)
        self._gpu: GpuMemory | None = None
        self._room: rejoin.WaitingRoom | None = None
        self._allocations: dict[int, int] = {}  # the number of the call, by the node's region
        self._lock = threading.RLock()
        self._worker = Worker("clique-calls")
        self._thread: int | None = None  # the worker's
        self._callers: set[int] = set()  # the threads that are in a blocking call
        self._last: Ended = lambda _: True
        self._last_queued = self._last
        self._unfinished: Algorithms | None = None
        self._calls = self._bytes = 0
        self._lost_a_call = self._tore = self._closing = False
        self._successor: Roster | None = None
        self._leaving, self._left = threading.Lock(), Task[None]()
        self._pid = os.getpid()
        process_state.present.add(self)
        detector.open()

    @property
    def timeout(self) -> float:
        return self._detector.timeout

    def set_timeout(self, seconds: float) -> None:
        self._detector.timeout = seconds
        self._node.follow_timeout()

    def start(self) -> None:
        def connect(_: int, confirm: Callable[[], None]) -> None:
            confirm()
            self._show_places([])
            if self._door and self._has_vacancy:
                self._room = rejoin.WaitingRoom(self._detector, self._door, self._show_places)

        self._call(Call(Collective.INIT), connect, self._join_node)
        self._calls = 0

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        handle, memory = self._check(call, stream, async_op)

        def run(_: int, confirm: Callable[[], None]) -> None:
            if call.collective is Collective.BARRIER:
                return confirm()
            if call.collective is Collective.ALL_TO_ALL or call.device is not None:
                confirm()
                confirm = nothing
            if call.collective is Collective.ALL_TO_ALL:
                self._agreement.require_counts_to_fit(call.sends, call.receives)
            node, link = self._node, self._link
            tally = node.engine.session.member.tally
            codec = Encoded(call.codec, memory, link, tally) if call.codec else None
            parts = (self._topology, self.rank, node.comm, memory, call, codec, confirm)
            self._unfinished = algorithms = Algorithms(*parts)
            with memory.working():
                memory.prepare()
                algorithms.run()
            self._unfinished = None

        if async_op:
            return Work(call.result, self._call(call, run, memory.mark(call, handle), True))
        self._call(call, run, memory.mark(call, handle))
        return call.result

    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        handle, memory = self._check(call, stream, async_op)
        try:
            wait = self._telling(self._p2p.start, call, memory, handle, async_op)
            work = Work(call.result, self._telling, wait)
            return work if async_op else work.wait()
        except BaseException as error:
            self._give_up(error)
            if self._detector.failing:
                self.failure()  # so that nothing touches the arrays after an interrupt
            raise

    def recv_from_any(self, call: Call) -> Work[int]:
        call.root = ANY
        work = self.transfer(call, None, True)
        return Pending(lambda: (work.wait(), call.root)[1])

    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """`run` follows the check that all ranks make the call."""

        def confirm_and_run(number: int, confirm: Callable[[], None]) -> T:
            confirm()
            return run(number)

        return self._call(call, confirm_and_run)()

    def share_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        return self._agreement.share_numbers(numbers)

    def mismatch(self, call: Call, number: int, culprit: int, text: str) -> NoReturn:
        self._detector.mismatch(f"in {Wait(call, number)}, {text}")

    def join_team(self, call: Call, number: int, members: list[int], own: Own[Owner]) -> Owner:
        detector, timeout = self._detector, self.timeout
        chosen = [detector.roster.members[rank] for rank in members]
        roster = detector.roster.derive(f"team of call {number}", chosen)
        roster = roster._replace(places=0, family=f"{roster.name}'s")
        try:
            if set(members) <= set(self._neighbours):
                place = Place(roster.name.encode(), members.index(self.rank), len(members))
                check = detector.check
                return forming.join_clique(Dispatcher, own, place, timeout, check, self._daemon)
            team = MultinodeEngine(detector.mesh, roster, timeout, None, self._daemon)
            give_up = functools.partial(team._detector.abort, "its parent has failed")
            detector.on_halt.append(give_up)
            try:
                detector.check()
                team.start()
                return own(team)
            except BaseException:
                team.close()
                raise
            finally:
                with contextlib.suppress(ValueError):  # it has closed
                    detector.on_halt.remove(give_up)
        except CliqueError as error:
            blame(detector, error, members, Wait(call, number))
            raise Halted from None

    def shrink(self, own: Own[Owner], leave: Callable[[], None]) -> Owner:
        successor = self._move_on(find_survivors(self._detector))
        try:
            leave()
            if successor.joined:  # this rank has missed a `grow`, which must fail on all
                successor.abort("it called shrink")
            try:
                successor.start()
            except FAILURES:  # another rank, meanwhile
                return successor.shrink(own, successor.close)
            return own(successor)
        except BaseException:
            successor.close()
            raise

    def has_newcomers(self) -> bool:
        def ask(_: int) -> str:
            waiting = self._room.newcomers() if self._room else ""
            return self._agreement.first_text(waiting) if self._has_vacancy else ""

        self._newcomers = self.control(Call(Collective.GROW), ask)
        return bool(self._newcomers)

    def grow(self, own: Own[Owner], leave: Callable[[], None]) -> Owner | None:
        self.raise_what_has_failed()  # which nothing on the new communicator would raise
        successor = self._move_on(rejoin.with_newcomers(self._detector.roster, self._newcomers))
        try:
            leave()
            with contextlib.suppress(*FAILURES):  # peers may have returned already
                successor.start()
            return own(successor)
        except BaseException:
            successor.close()
            raise

    def empty(self, call: Call, shape: tuple[int, ...], dtype: NumpyType) -> Any:
        def allocate(number: int) -> Any:
            array, complaint, node = None, "", self._node
            try:
                array = node.comm.empty(shape, dtype, call.device)
            except (OutOfMemoryError, UnsupportedError) as error:
                where = f"on the node of {name_ranks(node.ranks)}, which counts them from 0"
                complaint = f"{type(error).__name__}:{where}: {error}"
            kind, _, complaint = self._agreement.first_text(complaint).partition(":")
            if not kind:
                self._allocations[node.engine.heap.region_of(_arrays.view(array)).id] = number
                return array
            if array is not None:
                node.comm.free(array)
            unsupported = kind == UnsupportedError.__name__
            return (UnsupportedError if unsupported else OutOfMemoryError)(complaint)

        return self.control(call, allocate)

    def peer(self, x: object, rank: int) -> Any:
        if rank not in self._neighbours:
            text = f"rank {rank} is on another node: this one has ranks {self._neighbours}"
            raise UnsupportedError(text)
        return self._node.engine.peer(x, self._neighbours.index(rank))

    def free(self, view: View) -> None:
        region = self._node.engine.heap.region_of(view).id
        call = Call(Collective.FREE, view.device, digest=self._allocations[region])
        self.control(call, lambda _: self._node.engine.free(view))
        del self._allocations[region]

    def refuse(self, error: BaseException) -> None:
        if self._goes_on_after(error):
            self._call(Call(Collective.REFUSED), lambda _, confirm: confirm(), nothing, True)

    def refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        if self._goes_on_after(error):
            with contextlib.suppress(*FAILURES):  # the next call has it
                self._p2p.refuse(error, kind, address)

    def abort(self, reason: str) -> None:
        self._detector.abort(reason)
        self._note_told()

    def check(self) -> None:
        if self._detector.failing:
            raise self.failure()

    def failure(self) -> CliqueError:
        error = self._detector.failure()
        self._let_go_of_arrays()
        if self._detector.error:
            self.raised = self._detector.error
            self._note_told()
        error.args = (f"{error}{torn_inputs.NOTE * self._tore}",)
        return error

    def has_failed_calls(self) -> bool:
        near = self._node.is_joined and self._node.engine.has_failed_calls()
        return self._lost_a_call or self._p2p.remote.lost_a_send or near

    def synchronize(self) -> None:
        """A failure that comes after the last queued call has finished is the next call's."""
        was_sound = not self._detector.failing
        self._await(self._last)
        has_arrived = self._p2p.drain()
        if has_arrived and self._node.engine.gpu:
            self._node.engine.gpu.synchronize()
        if not (has_arrived and was_sound) or self.has_failed_calls():
            self._node.has_failed()
            self.check()

    def explain(self, view: View, collective: Collective) -> str:
        if view.device is None:
            carrier = "Gloo"
        elif collective in (Collective.SEND, Collective.RECV):
            carrier = "Gloo through host memory"
        elif self._gpu and self._gpu.carrier:
            carrier = self._gpu.carrier
        else:
            carrier = "undecided until a GPU call has been made"
        sizes = ", ".join(str(len(ranks)) for ranks in self._topology.nodes)
        return (
            f"{len(self._topology.nodes)} nodes ({sizes} ranks); between nodes: {carrier}; "
            f"such a call inside this node is on {self._node.engine.explain(view, collective)}"
        )

    def stats(self) -> dict[str, Any]:
        counters = self._node.engine.stats()
        counters["calls"], counters["bytes"] = self._calls, self._bytes
        counters["messages"] += self._p2p.remote.count
        return counters | {
            "nodes": len(self._topology.nodes),
            "network_bytes": self._link.bytes_sent,
        }

    def close(self) -> None:
        def leave() -> None:
            process_state.join_at_exit()
            self._leave_once()

        self.close_at_exit()
        is_idle = self._worker.idle() and not self._p2p.pending()
        if not self._leaving.locked():
            start_thread(leave, "clique-leaving")
        if is_idle and threading.current_thread() is not self._detector.mesh.thread:
            self._left.wait(_LEAVING_SECONDS)

    def start_exit(self, uncaught: BaseException | None) -> None:
        self._p2p.exit_time = awake_seconds()
        if uncaught is not None and (self._p2p.pending() or not self._last(0)):
            self.abort(f"it is exiting on {type(uncaught).__name__}")

    def close_at_exit(self) -> None:
        with self._lock:
            self._closing = True

    def finish_at_exit(self) -> None:
        self._leave_once()
        self._left.wait()
        if self._node.is_joined:
            self._node.engine.finish_at_exit()

    def disown(self) -> None:
        self._detector.mesh.disown()
        if self._node.is_joined:
            self._node.engine.disown()
        self.on_fork()
        # Gloo's destructors would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _join_node(self) -> None:
        node = self._node
        self._thread = threading.get_ident()
        torch.set_flush_denormal(False)  # this thread has its creator's setting
        node.join(self._daemon)
        self._worker.set_eager(node.engine.host.plan.spins > 0)
        self._daemon = node.engine.session.membership.lease.daemon
        self._agreement = Agreement(self._topology, node.comm, self._link, self._detector)

    def _show_places(self, waiting: list[Member]) -> None:
        if self.rank == self._neighbours[0] and not self._successor:
            self._node.tell_daemon(rejoin.places(self._detector.roster, self._neighbours, waiting))

    def _move_on(self, roster: Roster) -> "MultinodeEngine":
        mesh = self._detector.mesh
        with self._lock:
            if self._closing:
                raise CliqueError(CLOSED)
            self._successor = roster
            successor = MultinodeEngine(mesh, roster, self.timeout, self._door, self._daemon)
        rejoin.welcome(mesh, roster)
        return successor

    def _check(self, call: Call, stream: object, async_op: bool) -> tuple[int, HostMemory]:
        """What it refuses leaves the clique sound. Returns the call's stream and memory."""
        node = self._node
        handle = node.engine.check_call(call, stream, async_op)
        self._bytes += max(sum(call.sends), sum(call.receives))
        if call.device is None:
            return handle, self._host
        from clique_client._multinode.gpu_memory import GpuMemory

        node.engine.gpu_for(call)  # it refuses a second GPU
        with self._lock:
            self._gpu = self._gpu or GpuMemory(
                call.device, self._link, self._agreement, self._detector, node
            )
        self._gpu.check(call, handle)
        return handle, self._gpu

    def _call(
        self, call: Call, run: Run[T], ready: Callable[[], None] = nothing, queued: bool = False
    ) -> Callable[[], T]:
        """Waits for it unless it is `queued`. The function gives its result."""
        results: list[T] = []

        def result() -> T:
            self._await(ended)
            if not results:
                raise self.failure()
            return results[0]

        try:
            if (caller := threading.get_ident()) in self._callers:
                raise CliqueError("a signal handler cannot make a call in the middle of another")
            with self._lock:
                if self._closing:
                    raise CliqueError(CLOSED)
                count_submission()
                self._calls += 1
                job = functools.partial(self._perform, call, run, ready, queued, results)
                self._last = ended = self._worker.push(job)
                if queued:
                    self._last_queued = ended
                    return result
            try:
                self._callers.add(caller)
                result()
            finally:
                self._callers.discard(caller)
            return result
        except BaseException as error:
            self._give_up(error)
            if self._detector.failing:
                self.failure()  # so that nothing touches the arrays after an interrupt
            raise

    def _perform(
        self, call: Call, run: Run[T], ready: Callable[[], None], queued: bool, results: list[T]
    ) -> None:
        detector, number = self._detector, self._detector.finished
        try:
            detector.check()
            ready()
            detector.begun = number + 1
            detector.waits.add(wait := Wait(call, number))
            if call.collective is Collective.INIT and len(self._topology.nodes) > 1:
                self._link.connect()
            detector.running = True
            detector.check()
            results.append(run(number, self._agreement.compare(sign(call, number))))
            detector.finished += 1
            detector.waits.discard(wait)  # after a failure it stays, and helps to find the cause
        except BaseException as error:
            self._lost_a_call |= queued and call.collective is not Collective.REFUSED
            if not self._node.has_failed():
                self._give_up(error)
        detector.running = False
        if detector.failing:
            detector.mesh.post(detector.tick)

    def _give_up(self, error: BaseException) -> None:
        """In the middle of a call."""
        detector = self._detector
        if not isinstance(error, Exception):
            self.abort(abort_reason(error))
        elif not (detector.failing or detector.closed or str(error) in (CLOSED, FORKED)):
            detector.abort(abort_reason(explained(error)))

    def _goes_on_after(self, error: BaseException) -> bool:
        if not isinstance(error, Exception):  # the program cannot know whether the call was made
            self._give_up(error)
        return not (self._closing or self._detector.failing)

    def _await(self, ended: Ended) -> None:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)
        if not self._link.outwait(ended, self._thread):
            self._lost_a_call |= not self._last_queued(0)

    def _let_go_of_arrays(self) -> None:
        """Once the failure detector has halted."""
        self._await(self._last)
        with self._p2p.remote.storing, self._lock:
            if self._unfinished:
                self._tore, self._unfinished = self._unfinished.mark_if_torn(), None

    def _telling(self, wait: Callable[..., T], *arguments: object) -> T:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)
        try:
            return wait(*arguments)
        except Halted:
            raise self.failure() from None

    def _leave_once(self) -> None:
        if self._leaving.acquire(blocking=False):
            self._left.run(self._leave)

    def _leave(self) -> None:
        detector, was_joined = self._detector, self._node.is_joined
        self._await(self._last_queued)
        self._p2p.drain()
        if detector.failing:  # or a neighbour might blame its leaving before it hears the cause
            detector.failure()
        self._node.close(self._p2p.exit_time is not None)
        if detector.failing:
            detector.failure()
        self._note_unreported(lambda: detector.error)
        detector.close(self._successor).wait()
        self._let_go_of_arrays()
        if not was_joined:
            self._node.close(False)
        self._worker.stop()
        self._room = None  # which refers to this engine
        self._p2p.remote.close()
        self._link.close()
        for memory in filter(None, (self._host, self._gpu)):
            memory.close()
        process_state.present.discard(self)
