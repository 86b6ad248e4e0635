"""send and recv: through the node's clique if the peer is a neighbour, and otherwise remote."""

import functools
from collections.abc import Callable
from typing import TypeVar

from clique_client._calls.call import Call
from clique_client._multinode.failure_detector import FAILURES, FailureDetector, Wait
from clique_client._multinode.gloo import Link
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.node import Node
from clique_client._multinode.remote_p2p import Message, RemoteP2p
from clique_client._multinode.signatures import ANY
from clique_kernels._host import Halted, awake_seconds, count_submission
from clique_proto.layout import Collective

T = TypeVar("T")
_NAP_SECONDS = 0.05
_EXIT_SECONDS = 0.7  # for a peer to match a recv, as inside a node


class P2p:
    """Its waits raise `Halted` if the clique fails."""

    def __init__(self, node: Node, link: Link, detector: FailureDetector) -> None:
        self.remote = RemoteP2p(node, link, detector)
        self.exit_time: float | None = None
        self._node, self._detector, self._size = node, detector, link.size

    def start(
        self, call: Call, memory: HostMemory, stream: int, queued: bool
    ) -> Callable[[], None]:
        """Returns the function that waits for it."""
        if call.root in self._node.ranks and not self.remote.must_order(call):
            work = self._watch(call, functools.partial(self._node.transfer, call, stream, queued))
            finish = work.wait if queued else lambda: None
        else:
            count_submission()
            self.remote.start(message := self.remote.prepare(call, memory, stream, queued))
            finish = message.wait
        return functools.partial(self._watch, call, finish)

    def refuse(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        ranks = self._node.ranks
        if address and address[0] not in ranks:
            return self.remote.start(Message(Call(kind, root=address[0], tag=address[1]), False))
        self.remote.unaddressed += not address
        self._node.engine.refuse_message(
            error, kind, address and (ranks.index(address[0]), address[1])
        )

    def pending(self) -> list[Message]:
        """The queued ones that have not ended."""
        near = [Message(call, True, done=done) for done, call in self._node.pending()]
        return near + [message for message in self.remote.pending.copy() if message.is_queued]

    def drain(self) -> bool:
        """Whether all have arrived. At exit, the node's clique sees to its own."""

        def is_dropped(message: Message) -> bool:
            if self.exit_time is None or message.peer in self._node.ranks:
                return self.exit_time is not None
            is_late = awake_seconds() - self.exit_time >= _EXIT_SECONDS
            return is_late and not (message.call.source or message.is_matched)

        def has_arrived(message: Message) -> bool:
            while not message.done.wait(_NAP_SECONDS):
                if is_dropped(message) or self._detector.halted:
                    return False
            return message.done.result() not in (False, Halted)

        waits = ((each.call, functools.partial(has_arrived, each)) for each in self.pending())
        return all([self._watch(*wait) for wait in waits])  # noqa: C419  # it waits for all

    def _watch(self, call: Call, wait: Callable[[], T]) -> T:
        """The timeout of a send or recv runs only while somebody waits."""
        others = (rank for rank in range(self._size) if rank != self._detector.rank)
        waiting = Wait(call, None, list(others) if call.root == ANY else [call.root])
        try:
            self._detector.waits.add(waiting)
            return wait()
        except FAILURES:
            self._node.has_failed()
            raise Halted from None
        finally:
            self._detector.waits.discard(waiting)
