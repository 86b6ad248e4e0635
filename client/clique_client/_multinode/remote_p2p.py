"""send and recv between ranks of different nodes.

A sender gives Gloo the data under a number of its own, and offers it over the mesh. The receiver
matches offers by peer and tag, compares the signatures, fetches the data, and says that it has it.
So Gloo is only ever waited for when the data is on its way, by one thread for each peer.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from clique_client._bootstrap.lease import nothing
from clique_client._calls.call import Call
from clique_client._core.errors import CliqueError
from clique_client._core.threads import Task, Worker
from clique_client._core.work import Work
from clique_client._multinode.failure_detector import FAILURES, FailureDetector, Wait, left_before
from clique_client._multinode.gloo import Link, message_tag
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.node import Node
from clique_client._multinode.signatures import ANY, difference, sign
from clique_kernels._host import Halted, awake_seconds
from clique_proto.layout import Collective

# So much of a peer's data is fetched before its receives are made, as a ring holds inside a node.
_ASIDE_BYTES = 256 << 10
_ENVELOPE_BYTES = 256


@dataclass(eq=False)
class Message:
    call: Call
    is_queued: bool
    data: Tensor | None = None  # on the host. None if the call was refused
    store: Callable[[Tensor], None] = lambda _: None  # puts what has arrived in the recv's array
    is_matched: bool = False
    done: Task[Any] = field(default_factory=Task)  # whether it has arrived

    @property
    def peer(self) -> int:
        return self.call.root

    def wait(self) -> None:
        if not self.done.result():
            raise Halted

    def signed(self, taker: int) -> bytes:
        """The same on both sides."""
        return sign(
            dataclasses.replace(self.call, collective=Collective.SEND), self.call.tag, taker
        )


@dataclass(eq=False)
class _Offer:
    peer: int
    number: int
    signed: bytes
    nbytes: int
    aside: Tensor | None = None


Waiting = TypeVar("Waiting", Message, _Offer)


class RemoteP2p:
    """Methods with an underscore run on the mesh's thread, or on a peer's."""

    def __init__(self, node: Node, link: Link, detector: FailureDetector) -> None:
        self.count = self.unaddressed = 0
        self.lost_a_send = False
        self.pending: dict[Message, None] = {}
        # Receives that a neighbour's message may fit, with their times. Those that name a
        # neighbour come here only behind one from any source, which they must not overtake.
        self._ordered: dict[Message, float] = {}
        self.storing = threading.Lock()
        self._node, self._link, self._detector = node, link, detector
        self._numbers = itertools.count()
        self._sent: dict[int, tuple[Message, Any]] = {}
        self._receives: defaultdict[int, deque[Message]] = defaultdict(deque)  # by tag
        self._offers: defaultdict[int, deque[_Offer]] = defaultdict(deque)
        self._aside_bytes: defaultdict[int, int] = defaultdict(int)
        self._fetchers = defaultdict[int, Worker](lambda: Worker("clique-message"))
        detector.handlers |= {"offer": self._take_offer, "fetched": self._take_receipt}
        detector.receiving = lambda: [peer for peer, w in self._fetchers.items() if not w.idle()]
        detector.hint = self._hint
        detector.on_leave.append(self._take_leave)
        detector.on_halt.append(self._halt)
        detector.on_tick.append(self._probe)

    def must_order(self, call: Call) -> bool:
        is_recv = call.target is not None and call.device is None
        return is_recv and any(each.call.tag == call.tag for each in self._ordered.copy())

    def prepare(self, call: Call, memory: HostMemory, stream: int, is_queued: bool) -> Message:
        view, ready = call.source or call.target, memory.mark(call, stream)
        assert view
        self.count += 1
        if call.source:
            ready()
            with memory.working():
                return Message(call, is_queued, memory.read(view).cpu())
        if call.device is not None or (data := memory.in_place(view)) is None:
            data = torch.empty(view.nbytes, dtype=torch.uint8, device="cpu")

        def store(arrived: Tensor) -> None:
            ready()
            with memory.working(), memory.writing(view) as target:
                if target.data_ptr() != arrived.data_ptr():
                    target.copy_(arrived)

        return Message(call, is_queued, data, store)

    def start(self, message: Message) -> None:
        message.call.row = self.unaddressed
        self.pending[message] = None
        if message.peer == ANY or message.peer in self._node.ranks:
            self._ordered[message] = awake_seconds()
        self._detector.mesh.post(self._start, message)
        if self._detector.halted:  # the mesh may have ended
            self._finish(message, False)

    def close(self) -> None:
        """Once the detector has halted."""
        for fetcher in self._fetchers.values():
            self._link.outwait(fetcher.push(nothing), getattr(fetcher.thread, "ident", None))
            fetcher.stop()

    def _start(self, message: Message) -> None:
        peer, tag, detector = message.peer, message.call.tag, self._detector
        if detector.failing or detector.halted:
            self._finish(message, False)
        elif message.call.collective is Collective.SEND:
            number, data = next(self._numbers), message.data
            nbytes = 0 if data is None else data.nbytes
            self._sent[number] = (message, None)
            if data is not None and nbytes and peer not in detector.left:
                try:
                    self._sent[number] = (
                        message,
                        self._link.post("send", peer, data, message_tag(number)),
                    )
                except Halted:
                    return
            detector.send([peer], "offer", number, tag, message.signed(peer).hex(), nbytes)
        elif offer := _take_first(self._offers, tag, lambda offer: peer in (ANY, offer.peer)):
            self._match(message, offer)
        else:
            self._receives[tag].append(message)
            self._probe()
        if detector.left and (peer == ANY or peer in detector.left):
            self._take_leave(peer)

    def _probe(self) -> None:
        """A recv in the node's rings cannot be taken back, so one from any source looks first."""
        waiting: set[int] = set()
        for message, since in [] if self._detector.failing else self._ordered.copy().items():
            if (tag := message.call.tag) in waiting or message not in self._receives.get(tag, ()):
                continue
            with contextlib.suppress(Halted, *FAILURES):  # the node tells of it
                if (peer := self._node.probe(tag) if message.peer == ANY else message.peer) == ANY:
                    waiting.add(tag)
                    self._detector.mesh.tick_within((awake_seconds() - since) / 8)
                    continue
                _take_first(self._receives, tag, functools.partial(operator.is_, message))
                message.is_matched, message.call.root = True, peer
                work = self._node.transfer(message.call, None, True)
                del self._ordered[message]
                self._fetchers[peer].push(functools.partial(self._follow, message, work))

    def _follow(self, message: Message, work: Work[Any]) -> None:
        with contextlib.suppress(CliqueError):
            work.wait()
            self._finish(message, True)

    def _take_offer(self, peer: int, number: int, tag: int, signed: str, nbytes: int) -> None:
        offer = _Offer(peer, number, bytes.fromhex(signed), nbytes)
        if self._detector.halted:
            return
        if message := _take_first(self._receives, tag, lambda recv: recv.peer in (ANY, peer)):
            return self._match(message, offer)
        self._offers[tag].append(offer)
        if self._aside_bytes[peer] + nbytes + _ENVELOPE_BYTES <= _ASIDE_BYTES:
            self._aside_bytes[peer] += nbytes + _ENVELOPE_BYTES
            offer.aside = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            self._fetch(offer, offer.aside, None)

    def _match(self, message: Message, offer: _Offer) -> None:
        call, rank, peer = message.call, self._link.rank, offer.peer
        message.is_matched, call.root = True, peer
        self._ordered.pop(message, None)
        if message.signed(rank) != offer.signed:
            with contextlib.suppress(Halted):
                self._detector.mismatch(difference(rank, sign(call, call.tag), peer, offer.signed))
        elif offer.aside is not None:
            self._aside_bytes[peer] -= offer.nbytes + _ENVELOPE_BYTES
            self._fetchers[peer].push(functools.partial(self._deliver, message, offer.aside))
        elif peer in self._detector.left:
            self._detector.fail(left_before([peer], Wait(call)))
        else:
            self._fetch(offer, message.data, message)

    def _fetch(self, offer: _Offer, data: Any, message: Message | None) -> None:
        peer, link, detector = offer.peer, self._link, self._detector

        def finish() -> None:
            with contextlib.suppress(Halted):
                if work:
                    link.wait(peer, work)
                detector.mesh.post(detector.send, [peer], "fetched", offer.number)
                if message:
                    self._deliver(message, data)

        with contextlib.suppress(Halted):
            work = offer.nbytes and link.post("recv", peer, data, message_tag(offer.number))
            self._fetchers[peer].push(finish)

    def _deliver(self, message: Message, data: Tensor) -> None:
        try:
            with self.storing:
                self._detector.check()  # a fetch before this one may have failed
                message.store(data)
                self._finish(message, True)
        except Halted:
            pass
        except Exception as error:
            self._detector.crash(error)

    def _take_receipt(self, peer: int, number: int) -> None:
        if number in self._sent:
            self._finish(self._sent.pop(number)[0], True)

    def _take_leave(self, peer: int) -> None:
        self._probe()
        left = sorted(self._detector.left)
        sends = (message for message, _ in self._sent.values())
        for call in (each.call for each in itertools.chain(sends, *self._receives.values())):
            if call.is_refused:
                continue
            if call.root == ANY and 0 < len(left) == self._link.size - 1:
                self._detector.fail(left_before(left, Wait(call)))
            elif call.root == peer != ANY:
                self._detector.fail(left_before([peer], Wait(call)))

    def _finish(self, message: Message, has_arrived: bool) -> None:
        if not (has_arrived or message.done.done):
            self.lost_a_send |= message.is_queued and message.call.source is not None
        message.done.finish(has_arrived)
        self.pending.pop(message, None)

    def _halt(self) -> None:
        for message in self.pending.copy():
            self._finish(message, False)
        for table in (self._sent, self._receives, self._offers, self._ordered):
            table.clear()

    def _hint(self, wait: Wait) -> str:
        """Tags that differ cannot be told from a message that is late, but are worth a mention."""
        tags = (tag for tag, all in self._offers.items() for o in all if o.peer in wait.peers)
        return next((f"; no recv has taken its message with tag {tag}" for tag in tags), "")


def _take_first(
    table: dict[int, deque[Waiting]], tag: int, fits: Callable[[Waiting], bool]
) -> Waiting | None:
    if found := next(filter(fits, table.get(tag, ())), None):
        table[tag].remove(found)
        if not table[tag]:
            del table[tag]
    return found
