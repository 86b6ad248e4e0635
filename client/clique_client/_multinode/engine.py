"""The engine of a clique across nodes. It runs the calls in order, on a thread of their own."""

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.lease import Check, nothing
from clique_client._bootstrap.symmetric_heap import OutOfMemoryError
from clique_client._calls.call import Call, digest
from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.backlog import Backlog
from clique_client._core.dtypes import NumpyType
from clique_client._core.errors import CLOSED, CliqueError, UnsupportedError
from clique_client._core.threads import Task
from clique_client._core.work import Work
from clique_client._engine import forming
from clique_client._engine.base import CommEngine, Own, Owner, abort_reason
from clique_client._engine.dispatcher import Dispatcher, stream_for
from clique_client._multinode import gloo
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.algorithms import Algorithms
from clique_client._multinode.encoded import Encoded
from clique_client._multinode.failure_detector import FAILURES, FailureDetector, renumber
from clique_client._multinode.heartbeat import Heartbeat, Progress, TeamStore
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.p2p import RemoteP2p
from clique_client._multinode.shrink import regroup_survivors
from clique_client._multinode.signatures import describe, sign
from clique_client._multinode.topology import Topology
from clique_kernels._host import count_submission
from clique_proto.layout import MAX_RANKS, Collective

if TYPE_CHECKING:
    from clique_client._multinode.gpu_memory import GpuMemory

T = TypeVar("T")
_NEVER = 1e8  # the timeout of a node's own clique
# A team's own timeout comes after its parent's, which names ranks by the numbers that users know.
_TEAM_MARGIN = 5.0
_BUSY_THREADS = 2  # of a rank: the one that makes its calls, and Gloo's


def form(
    own: Own[Owner],
    name: str,
    topology: Topology,
    rank: int,
    store: gloo.Store,
    address: str | None,
    timeout: float,
    check: Check = nothing,
) -> Owner:
    """A clique on any number of nodes. It calls `check` while it waits, and gives up if that
    raises."""
    if (most := max(map(len, topology.nodes))) > MAX_RANKS:
        raise ValueError(f"a node takes at most {MAX_RANKS} ranks, got {most}")
    node = topology.node_of[rank]
    neighbours = topology.nodes[node]
    place = Place(f"{name}/node {node}".encode(), topology.local_rank_of[rank], len(neighbours))
    if len(topology.nodes) == 1:
        return forming.join_clique(Dispatcher, own, place, timeout, check)

    control, link = gloo.connect(store, rank, topology.size, address, timeout, check)
    detector = FailureDetector(Heartbeat(control), neighbours, timeout)
    detector.on_failure.append(link.sever)

    def check_both() -> None:
        detector.check()
        check()

    detector.heartbeat.progress = Progress(1, b"")
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(link.close)
        on_failure.callback(detector.close)
        with detector.waiting(lambda: "init", number=0):
            try:
                longer = timeout + _TEAM_MARGIN
                local = forming.join_clique(
                    Dispatcher, Communicator, place, longer, check_both, None, _BUSY_THREADS
                )
            except CliqueError as error:
                if not isinstance(error, FAILURES):
                    detector.fail(type(error)(f"on the node of rank {rank}: {error}"))
                raise
        on_failure.pop_all()
        engine = MultinodeEngine(name, address, topology, local, link, detector)
        on_failure.callback(engine.close)
        engine.start()
        owner = own(engine)
        on_failure.pop_all()
    return owner


class MultinodeEngine(CommEngine):
    def __init__(
        self,
        name: str,
        address: str | None,
        topology: Topology,
        local: Communicator,
        link: gloo.Link,
        detector: FailureDetector,
    ) -> None:
        super().__init__(link.rank, link.size, None)
        self._name, self._address, self._topology = name, address, topology
        self._local, self._link, self._detector = local, link, detector
        self._node = local._open()
        self._neighbours = topology.nodes[topology.node_of[self.rank]]
        self._agreement = Agreement(topology, local, link, detector)
        self._p2p = RemoteP2p(link, detector)
        self._host = HostMemory(link)
        self._gpu: GpuMemory | None = None
        self._calls = 0
        self._allocations: dict[int, int] = {}  # the number of the call, by the node's region
        self._lock = threading.RLock()
        self._backlog = Backlog()
        self._lost_a_call = False  # one that was queued did not finish
        self._closing = self._shrunk = False
        local.timeout = _NEVER
        # Its peers may be busy between nodes, in a call that they have matched.
        self._node.drops_unmatched_calls_at_exit = False
        detector.check_node = local._raise_if_failed
        detector.on_failure.append(self._abort_node)
        process_state.present.add(self)

    @property
    def timeout(self) -> float:
        return self._detector.timeout

    def set_timeout(self, seconds: float) -> None:
        self._detector.timeout = seconds

    def start(self) -> None:
        self.control(Call(Collective.INIT), lambda _: None)

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        handle = stream_for(call, stream)
        memory = self._memory_for(call, handle)
        ready = memory.mark(call, handle)

        def run(_: int) -> None:
            if call.collective is Collective.ALL_TO_ALL:
                self._agreement.require_counts_to_fit(call.sends, call.receives)
            if call.collective is not Collective.BARRIER:
                with memory.working():
                    memory.prepare()
                    tally = self._node.session.member.tally
                    codec = Encoded(call.codec, memory, self._link, tally) if call.codec else None
                    Algorithms(self._topology, self.rank, self._local, memory, call, codec).run()

        work = Work(call.result, self._await, self._queue(call, run, ready))
        return work if async_op else work.wait()

    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        x, peer, handle = call.result, call.root, stream_for(call, stream)
        memory = self._memory_for(call, handle)  # what it refuses must not fail the clique

        def watched(function: Callable[[], T]) -> T:
            with self._telling(), self._detector.waiting_for_peer(call):
                return function()

        if peer in self._neighbours:
            method = self._local.send if call.collective is Collective.SEND else self._local.recv
            near = self._neighbours.index(peer)
            result = watched(lambda: method(x, near, call.tag, stream=stream, async_op=async_op))
            return Work(x, watched, result.wait) if async_op else result
        count_submission()
        with self._telling():
            done = self._p2p.start(call, memory, handle)
        work = Work(x, watched, done.result)
        return work if async_op else work.wait()

    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """`run` follows the check that all ranks make the call."""
        results: list[T] = []
        self._await(self._queue(call, lambda number: results.append(run(number))))
        return results[0]

    def share_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        return self._agreement.share_numbers(numbers)

    def mismatch(self, call: Call, number: int, culprit: int, text: str) -> NoReturn:
        self._detector.mismatch(f"in {describe(sign(call, number))}, {text}")

    def join_team(self, call: Call, number: int, members: list[int], own: Own[Owner]) -> Owner:
        def own_team(team: CommEngine) -> Owner:
            team.set_timeout(self.timeout)
            return own(team)

        name, timeout = f"team {members[0]} of call {number}", self.timeout + _TEAM_MARGIN
        try:
            return self._form_among(own_team, name, members, timeout, self._detector.check)
        except FAILURES as error:
            self._detector.await_cause()
            self._detector.fail(renumber(error, members))
            raise

    def shrink(self, own: Own[Owner], leave: Callable[[], None]) -> Owner:
        def regroup(members: list[int], check: Check) -> Owner:
            name = f"survivors {digest(tuple(members)):x}"
            return self._form_among(own, name, members, self.timeout, check)

        def check_open() -> None:
            if self._closing:
                raise CliqueError(CLOSED)

        self._backlog.drain()
        self._p2p.drain()
        successor = regroup_survivors(self._detector, regroup, check_open)
        self._shrunk = True
        leave()
        return successor

    def empty(self, call: Call, shape: tuple[int, ...], dtype: NumpyType) -> Any:
        def allocate(number: int) -> Any:
            array, complaint = None, ""
            try:
                array = self._local.empty(shape, dtype, call.device)
            except (OutOfMemoryError, UnsupportedError) as error:
                complaint = f"{type(error).__name__}:{renumber(error, self._neighbours)}"
            kind, _, complaint = self._agreement.first_complaint(complaint).partition(":")
            if not kind:
                self._allocations[self._node.heap.region_of(_arrays.view(array)).id] = number
                return array
            if array is not None:
                self._local.free(array)
            unsupported = kind == UnsupportedError.__name__
            return (UnsupportedError if unsupported else OutOfMemoryError)(complaint)

        return self.control(call, allocate)

    def peer(self, x: object, rank: int) -> Any:
        if rank not in self._neighbours:
            text = f"rank {rank} is on another node: this one has ranks {self._neighbours}"
            raise UnsupportedError(text)
        return self._node.peer(x, self._neighbours.index(rank))

    def free(self, view: View) -> None:
        region = self._node.heap.region_of(view).id
        call = Call(Collective.FREE, view.device, digest=self._allocations[region])
        self.control(call, lambda _: self._node.free(view))
        del self._allocations[region]

    def refuse(self, error: BaseException) -> None:
        if not (self._closing or self._detector.error):
            self._queue(Call(Collective.REFUSED), lambda _: None)

    def refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        """Only inside the node does it keep its place."""
        if address is None:
            self._node.refuse_message(error, kind, None)
        elif address[0] in self._neighbours:
            self._node.refuse_message(error, kind, (self._neighbours.index(address[0]), address[1]))

    def abort(self, reason: str) -> None:
        self._note_told()
        self._detector.abort(reason)

    def check(self) -> None:
        if self._detector.error:
            raise self.failure()

    def failure(self) -> CliqueError:
        self._note_told()
        return self._detector.failure()

    def has_failed_calls(self) -> bool:
        return self._lost_a_call or self._p2p.lost_a_send or self._node.has_failed_calls()

    def synchronize(self) -> None:
        self._backlog.drain()
        with self._telling():
            self._drain_p2p()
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
            f"such a call inside this node is on {self._node.explain(view, collective)}"
        )

    def stats(self) -> dict[str, Any]:
        counters = self._node.stats()
        counters["calls"] = self._calls - 1
        counters["messages"] += self._p2p.count
        return counters | {
            "nodes": len(self._topology.nodes),
            "network_bytes": self._link.bytes_sent,
        }

    def close(self) -> None:
        with self._lock:
            if not self._closing:
                self._closing = True
                self._backlog.submit(self._leave)
                self._backlog.stop()

    def start_exit(self, uncaught: BaseException | None) -> None:
        if uncaught is not None and not (self._backlog.idle() and self._p2p.idle()):
            self.abort(f"it is exiting on {type(uncaught).__name__}")

    def close_at_exit(self) -> None:
        self.close()

    def finish_at_exit(self) -> None:
        self._backlog.drain()

    def disown(self) -> None:
        self._link.disown()
        self._detector.heartbeat.link.disown()
        self.on_fork()
        # Gloo's destructors would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _form_among(
        self, own: Own[Owner], name: str, members: list[int], timeout: float, check: Check
    ) -> Owner:
        store = TeamStore(self._detector.heartbeat, members, name)
        unique = "clique-" + hashlib.sha256(f"{self._name}/{name}".encode()).hexdigest()[:32]
        topology, rank = self._topology.of(members), members.index(self.rank)
        try:
            return form(own, unique, topology, rank, store, self._address, timeout, check)
        finally:
            store.clear()

    def _memory_for(self, call: Call, stream: int) -> HostMemory:
        if call.device is None:
            return self._host
        from clique_client._multinode.gpu_memory import GpuMemory

        self._node.gpu_for(call)  # it refuses a second GPU
        with self._lock:
            if self._gpu is None:
                self._gpu = GpuMemory(call.device, self._link, self._agreement, self._detector)
        self._gpu.check(call, stream)
        return self._gpu

    def _queue(
        self, call: Call, run: Callable[[int], object], ready: Callable[[], None] = nothing
    ) -> Task[None]:
        def perform() -> None:
            try:
                self._detector.check()
                with self._detector.guarding():
                    ready()
                signed = sign(call, number)
                self._detector.heartbeat.progress = Progress(number + 1, signed)
                with self._detector.waiting(lambda: describe(signed), number=number):
                    self._agreement.require_same_call(call, signed)
                    run(number)
            except BaseException:
                self._lost_a_call |= call.collective is not Collective.REFUSED
                raise

        with self._lock:
            count_submission()
            number, self._calls = self._calls, self._calls + 1
            return self._backlog.submit(perform)

    def _await(self, done: Task[None]) -> None:
        with self._telling():
            try:
                done.result()
            except BaseException as error:
                if not done.done:
                    self.abort(abort_reason(error))
                raise

    @contextlib.contextmanager
    def _telling(self) -> Iterator[None]:
        """Around a wait of the program's."""
        self._backlog.refuse_if_forked()
        try:
            yield
        except BaseException:
            if self._detector.error:
                self._note_told()
            raise

    def _drain_p2p(self) -> None:
        self._p2p.drain()
        # Inside a node a rank waits for its very peer, so the node's own timeout names it.
        self._local.timeout = self.timeout
        try:
            with self._detector.guarding():
                self._local.synchronize()
        finally:
            self._local.timeout = _NEVER

    def _abort_node(self) -> None:
        self.raised = self._detector.error
        with contextlib.suppress(CliqueError):  # it has failed already
            self._local.abort("the clique has failed on some node")

    def _leave(self) -> None:
        with contextlib.suppress(CliqueError):
            self._drain_p2p()
        self._note_unreported(lambda: self._detector.error)
        self._detector.close(self._shrunk)
        self._link.close()
        for memory in filter(None, (self._host, self._gpu)):
            memory.close()
        self._local.close()
        process_state.present.discard(self)
