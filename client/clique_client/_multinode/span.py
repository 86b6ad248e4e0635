"""A rank's part in a clique across nodes. It runs the calls in order, on a thread of their own."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from clique_client._calls.call import Call, RankInfo
from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.backlog import Backlog
from clique_client._core.errors import CliqueError
from clique_client._core.threads import Task
from clique_client._core.work import Work
from clique_client._engine.dispatcher import stream_for
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.algorithms import Algorithms
from clique_client._multinode.encoded import Encoded
from clique_client._multinode.gloo import Link
from clique_client._multinode.layout import Layout
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.messages import Messages
from clique_client._multinode.notices import Progress
from clique_client._multinode.signatures import describe, sign
from clique_client._multinode.watch import Watch
from clique_kernels._host import count_submission
from clique_proto.layout import Collective

if TYPE_CHECKING:
    from clique_client._multinode.gpu_memory import GpuMemory

T = TypeVar("T")
NEVER = 1e8  # the timeout of a node's own clique


class Span:
    def __init__(
        self,
        name: str,
        address: str | None,
        layout: Layout,
        local: Communicator,
        link: Link,
        watch: Watch,
    ) -> None:
        self.name, self.address, self.layout = name, address, layout
        self.local, self.link, self.watch = local, link, watch
        self.dispatcher = local._open()
        self.who = RankInfo(link.rank, link.size)
        self.agreement = Agreement(layout, local, link, watch)
        self.messages = Messages(link, self.agreement, watch)
        self.gpu: GpuMemory | None = None
        self.calls = 0
        self.on_fork: Callable[[], object] = lambda: None
        self._tally = self.dispatcher.session.member.tally
        self._host = HostMemory(link)
        self._lock = threading.RLock()
        self._backlog = Backlog(watch.abort)
        self._closing = False
        local.timeout = NEVER
        # Its peers may be busy between nodes, in a call that they have matched.
        self.dispatcher.drops_unmatched_calls_at_exit = False
        watch.check_node = local._raise_if_failed
        watch.on_failure.append(self._abort_node)
        process_state.present.add(self)

    def check(self) -> None:
        self.watch.check()

    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        """Run a collective that has passed its checks."""
        handle = stream_for(call, stream)
        memory = self._memory_for(call, handle)
        ready = memory.mark(call, handle)

        def run(_: int) -> None:
            if call.collective is Collective.ALL_TO_ALL:
                self.agreement.require_counts_to_fit(call.sends, call.receives)
            if call.collective is not Collective.BARRIER:
                with memory.working():
                    memory.prepare()
                    codec = (
                        Encoded(call.codec, memory, self.link, self._tally) if call.codec else None
                    )
                    Algorithms(self.layout, self.who.rank, self.local, memory, call, codec).run()

        work = Work(functools.partial(self._await, self._queue(call, run, ready)), call.result)
        return work if async_op else work.wait()

    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """A call that moves no arrays: `run(number)` follows the check that all ranks make it."""
        results: list[T] = []
        self._await(self._queue(call, lambda number: results.append(run(number))))
        return results[0]

    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        """Run a send or recv that has passed its checks."""
        layout, x, peer, handle = self.layout, call.result, call.root, stream_for(call, stream)
        if layout.node_of[peer] != layout.node_of[self.who.rank]:
            count_submission()
            work = Work(self.messages.start(call, self._memory_for(call, handle), handle), x)
            return work if async_op else work.wait()

        def watched(function: Callable[[], T]) -> T:
            with self.watch.waiting(lambda: describe(sign(call, call.tag)), peer=peer):
                return function()

        if call.device is not None:
            self._memory_for(call, handle)  # what it refuses must not fail the clique
        method = self.local.send if call.collective is Collective.SEND else self.local.recv
        seat = layout.seat_of[peer]
        result = watched(lambda: method(x, seat, call.tag, stream=stream, async_op=async_op))
        return Work(lambda: watched(result.wait), x) if async_op else result

    def refuse(self) -> None:
        """In the place of a collective that raised before it had a number."""
        if not (self._closing or self.watch.error):
            self._queue(Call(Collective.REFUSED), lambda _: None)

    def refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        """Likewise for a send or recv inside the node."""
        layout = self.layout
        if address is None:
            self.dispatcher.refuse_message(error, kind, None)
        elif layout.node_of[address[0]] == layout.node_of[self.who.rank]:
            self.dispatcher.refuse_message(error, kind, (layout.seat_of[address[0]], address[1]))

    def synchronize(self) -> None:
        self._backlog.drain()
        self._drain_messages()
        self.watch.check()

    def settle(self) -> None:
        """After a failure, wait until no call is running."""
        self._backlog.drain()
        self.messages.drain()

    def close(self, shrunk: bool = False) -> None:
        """Never waits: what is still queued runs on, and the rank leaves after it."""
        with self._lock:
            if not self._closing:
                self._closing = True
                self._backlog.submit(functools.partial(self._leave, shrunk))
                self._backlog.stop()

    def start_exit(self, uncaught: BaseException | None) -> None:
        if uncaught is not None and not self.messages.idle():
            self.watch.abort(f"it is exiting on {type(uncaught).__name__}")

    def close_at_exit(self) -> None:
        self.close()

    def finish_at_exit(self) -> None:
        self._backlog.drain()

    def disown(self) -> None:
        self.link.disown()
        self.watch.notices.link.disown()
        self.on_fork()
        # Gloo's destructors would wait for threads that the child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _memory_for(self, call: Call, stream: int) -> HostMemory:
        if call.device is None:
            return self._host
        from clique_client._multinode.gpu_memory import GpuMemory

        self.dispatcher.gpu_for(call)  # it refuses a second GPU
        with self._lock:
            self.gpu = self.gpu or GpuMemory(call.device, self.link, self.agreement, self.watch)
        self.gpu.check(call, stream)
        return self.gpu

    def _queue(
        self, call: Call, run: Callable[[int], object], ready: Callable[[], None] = lambda: None
    ) -> Task[None]:
        def perform() -> None:
            self.watch.check()
            with self.watch.guarding():
                ready()
            signed = sign(call, number)
            self.watch.notices.progress = Progress(number + 1, signed)
            with self.watch.waiting(lambda: describe(signed), number=number):
                self.agreement.require_same_call(call, signed)
                run(number)

        with self._lock:
            count_submission()
            number, self.calls = self.calls, self.calls + 1
            return self._backlog.submit(perform)

    def _await(self, done: Task[None]) -> None:
        self._backlog.refuse_if_forked()
        try:
            done.result()
        except BaseException as error:
            if not done.done:
                self.watch.abort(f"{type(error).__name__} in the middle of a call")
            raise

    def _drain_messages(self) -> None:
        self.messages.drain()
        # Inside a node a rank waits for its very peer, so the node's own timeout names it.
        self.local.timeout = self.watch.timeout
        try:
            with self.watch.guarding():
                self.local.synchronize()
        finally:
            self.local.timeout = NEVER

    def _abort_node(self) -> None:
        with contextlib.suppress(CliqueError):  # it has failed already
            self.local.abort("the clique has failed on some node")

    def _leave(self, shrunk: bool) -> None:
        with contextlib.suppress(CliqueError):
            self._drain_messages()
        self.watch.close(shrunk)
        self.link.close()
        for memory in filter(None, (self._host, self.gpu)):
            memory.close()
        self.local.close()
        process_state.present.discard(self)
