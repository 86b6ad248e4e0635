"""The Communicator of ranks on several nodes, and how one is formed."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from clique_client import _arrays
from clique_client._bootstrap import symmetric_heap
from clique_client._bootstrap.launcher import Place
from clique_client._calls import checks
from clique_client._calls.call import Call, digest
from clique_client._calls.refusals import collective
from clique_client._communicator import Communicator
from clique_client._core.errors import CLOSED, CliqueError, UnsupportedError
from clique_client._engine import explanation, forming, teams
from clique_client._multinode import gloo, survivors
from clique_client._multinode.layout import Layout
from clique_client._multinode.notices import Notices, Progress, TeamBoard
from clique_client._multinode.span import Span
from clique_client._multinode.watch import FAILURES, Watch, renumber
from clique_kernels._host import Engine
from clique_proto.layout import MAX_RANKS, Collective

# A team's own timeout comes after its parent's, which names ranks by the numbers that users know.
_TEAM_MARGIN = 5.0
_BUSY_THREADS = 2  # of a rank: the one that makes its calls, and Gloo's


def form(
    name: str,
    layout: Layout,
    rank: int,
    board: gloo.Board,
    address: str | None,
    timeout: float,
    check: Callable[[], None] = lambda: None,
) -> Communicator:
    """It calls `check` while it waits, and gives up if that raises."""
    if (most := max(map(len, layout.nodes))) > MAX_RANKS:
        raise ValueError(f"a node takes at most {MAX_RANKS} ranks, got {most}")
    node = layout.node_of[rank]
    neighbours = layout.nodes[node]
    place = Place(f"{name}/node {node}".encode(), layout.seat_of[rank], len(neighbours))
    if len(layout.nodes) == 1:
        return forming.join_clique(Communicator, place, timeout, check)

    control, link = gloo.connect(board, rank, layout.size, address, timeout, check)
    watch = Watch(Notices(control), neighbours, timeout)
    watch.on_failure.append(link.sever)

    def check_both() -> None:
        watch.check()
        check()

    watch.notices.progress = Progress(1, b"")
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(link.close)
        on_failure.callback(watch.close)
        with watch.waiting(lambda: "init", number=0):
            try:
                local = forming.join_clique(
                    Communicator, place, timeout + _TEAM_MARGIN, check_both, None, _BUSY_THREADS
                )
            except CliqueError as error:
                if not isinstance(error, FAILURES):
                    watch.fail(type(error)(f"on the node of rank {rank}: {error}"))
                raise
        on_failure.pop_all()
        comm = SpanningCommunicator(span := Span(name, address, layout, local, link, watch))
        on_failure.callback(comm.close)
        span.control(Call(Collective.INIT), lambda _: None)
        on_failure.pop_all()
    return comm


class SpanningCommunicator(Communicator):
    _spans_nodes = True

    def __init__(self, span: Span) -> None:
        self._rank, self._size = span.who
        self._unusable = CliqueError(CLOSED)
        self._successor = None
        self._dispatcher = None
        self._engine = Engine(span, *span.who, None)
        self._span: Span | None = span
        self._timeout = span.watch.timeout
        self._allocations: dict[int, int] = {}  # the number of the call, by the node's region
        self._adopt(span)

    @collective
    def empty(self, shape: int | Sequence[int], dtype: object, device: object = "cpu") -> Any:
        span = self._running()
        call, lengths, element = symmetric_heap.describe_empty(span.who, shape, dtype, device)

        def allocate(number: int) -> Any:
            array, complaint = None, ""
            try:
                array = span.local.empty(lengths, element, call.device)
            except (symmetric_heap.OutOfMemoryError, UnsupportedError) as error:
                neighbours = span.layout.nodes[span.layout.node_of[self._rank]]
                complaint = f"{type(error).__name__}:{renumber(error, neighbours)}"
            kind, _, complaint = span.agreement.first_complaint(complaint).partition(":")
            if not kind:
                self._allocations[self._region(span, array)] = number
                return array
            if array is not None:
                span.local.free(array)
            unsupported = kind == UnsupportedError.__name__
            return (UnsupportedError if unsupported else symmetric_heap.OutOfMemoryError)(complaint)

        if isinstance(result := span.control(call, allocate), CliqueError):
            raise result
        return result

    def peer(self, x: Any, rank: int) -> Any:
        span = self._running()
        layout, rank = span.layout, checks.rank("rank", rank, self._size)
        if layout.node_of[rank] != layout.node_of[self._rank]:
            near = layout.nodes[layout.node_of[self._rank]]
            raise UnsupportedError(f"rank {rank} is on another node: this one has ranks {near}")
        return span.dispatcher.heap.peer(x, layout.seat_of[rank])

    @collective
    def free(self, x: Any) -> None:
        span = self._running()
        region = self._region(span, x)
        call = Call(Collective.FREE, _arrays.view(x).device, digest=self._allocations[region])
        span.control(call, lambda _: span.local.free(x))
        del self._allocations[region]

    @collective
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        span = self._running()
        own = -1 if color is None else checks.integer("color", color)
        choice = (own, checks.integer("key", key))

        def run(number: int) -> Communicator | None:
            choices = span.agreement.share_numbers(choice)
            members = [rank for rank, (theirs, _) in enumerate(choices) if theirs == own >= 0]
            return _team(span, number, sorted(members, key=lambda rank: choices[rank][1]))

        return span.control(Call(Collective.SPLIT), run)

    @collective
    def split_strided(self, start: int, stride: int, size: int) -> Communicator | None:
        span = self._running()
        triplet = list(map(checks.integer, ("start", "stride", "size"), (start, stride, size)))
        members = teams.strided_ranks(triplet[0], triplet[1], triplet[2], self._size)

        def run(number: int) -> Communicator | None:
            first, *_ = triplets = list(map(tuple, span.agreement.share_numbers(triplet)))
            for rank, theirs in enumerate(triplets):
                if theirs != first:
                    text = f"in split_strided, rank 0 gave {first}, but rank {rank} gave {theirs}"
                    span.agreement.mismatch(text)
            return _team(span, number, members)

        return span.control(Call(Collective.SPLIT_STRIDED), run)

    def shrink(self) -> Communicator:
        if self._successor is None:
            span = self._span
            if span is None:
                raise CliqueError(*self._unusable.args)

            def regroup(members: list[int], check: Callable[[], None]) -> Communicator:
                name = f"survivors {digest(tuple(members)):x}"
                return _form_among(span, name, members, span.watch.timeout, check)

            span.watch.abort("it called shrink")
            span.settle()
            self._successor = survivors.gather(span.watch, regroup)
            self._unusable = span.watch.error or self._unusable
            self._let_go()
            span.close(shrunk=True)
        return self._successor

    def synchronize(self) -> None:
        self._running().synchronize()

    def abort(self, reason: str = "no reason given") -> None:
        self._running().watch.abort(str(reason))

    def close(self) -> None:
        if span := self._span:
            span.close()
            self._let_go()

    def explain(self, x: object, collective: str = "all_reduce") -> str:
        span = self._running()
        inside = explanation.explain(span.dispatcher, x, collective).partition(" ranks on ")[2]
        view, sizes = _arrays.view(x), ", ".join(str(len(ranks)) for ranks in span.layout.nodes)
        if view.device is None:
            carrier = "Gloo"
        elif collective in ("send", "recv"):
            carrier = "Gloo through host memory"
        else:
            carrier = (span.gpu and span.gpu.carrier) or "undecided until a GPU call has been made"
        return (
            f"{collective} of {view.nbytes} B over {self._size} ranks on "
            f"{len(span.layout.nodes)} nodes ({sizes} ranks); between nodes: {carrier}; "
            f"such a call inside this node is on {inside}"
        )

    def stats(self) -> dict[str, Any]:
        span = self._running()
        counters = span.dispatcher.stats()
        counters["calls"] = span.calls - 1
        counters["messages"] += span.messages.count
        return counters | {"nodes": len(span.layout.nodes), "network_bytes": span.link.bytes_sent}

    def _set_timeout(self) -> None:
        if self._span:
            self._span.watch.timeout = self._timeout

    def _is_open(self) -> bool:
        return self._span is not None

    def _refuse(self, error: BaseException) -> None:
        if self._span:
            self._span.refuse()

    def _refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        if self._span:
            self._span.refuse_message(error, kind, address)

    def _raise_if_failed(self) -> None:
        if self._span:
            self._span.watch.check()

    def _running(self) -> Span:
        span = self._span
        if span is None:
            self._raise_unusable()
        span.watch.check()
        return span

    def _region(self, span: Span, x: object) -> int:
        return span.dispatcher.heap.region_of(_arrays.view(x)).id

    def _let_go(self) -> None:
        self._on_drop.detach()
        self._engine = self._span = None


def _team(span: Span, number: int, members: list[int]) -> Communicator | None:
    """Ends with a step of the parent's, so that a death while teams form fails every rank."""
    with contextlib.ExitStack() as on_failure:
        team = None
        if span.who.rank in members:
            name, timeout = f"team {members[0]} of call {number}", span.watch.timeout
            try:
                team = _form_among(span, name, members, timeout + _TEAM_MARGIN, span.watch.check)
            except FAILURES as error:
                span.watch.await_news()
                span.watch.fail(renumber(error, members))
                raise
            on_failure.callback(team.close)
            team.timeout = timeout
        span.agreement.share(b"\0")
        on_failure.pop_all()
        return team


def _form_among(
    span: Span, name: str, members: list[int], timeout: float, check: Callable[[], None]
) -> Communicator:
    board = TeamBoard(span.watch.notices, members, name)
    unique = "clique-" + hashlib.sha256(f"{span.name}/{name}".encode()).hexdigest()[:32]
    rank = members.index(span.who.rank)
    try:
        return form(unique, span.layout.of(members), rank, board, span.address, timeout, check)
    finally:
        board.clear()
