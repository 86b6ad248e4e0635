"""A rank's clique inside its node. That numbers the ranks in its own way."""

import dataclasses
import math
from typing import Any

from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.launcher import Place
from clique_client._calls.call import Call
from clique_client._calls.failure_report import name_ranks
from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.errors import (
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
)
from clique_client._core.threads import Task
from clique_client._engine import forming
from clique_client._engine.dispatcher import Dispatcher
from clique_client._multinode.failure_detector import (
    FAILURES,
    FailureDetector,
    Wait,
    died,
    left_before,
)
from clique_client._multinode.signatures import ANY, difference, sign
from clique_kernels._host import Halted
from clique_proto.layout import Collective, Device, Failure, Report, Signature, ranks_in
from clique_proto.v1.lease_pb2 import Places

# The failure detector knows better whom to blame, so the node's own timeout comes this much later.
# It is needed for a GPU's stream that waits for a neighbour's message.
_LATER_SECONDS = 10.0
_BUSY_THREADS = 2  # of a rank: the one that makes its calls, and Gloo's


class Node:
    comm: Communicator
    engine: Dispatcher

    def __init__(self, detector: FailureDetector, ranks: list[int]) -> None:
        self.ranks, self._detector = ranks, detector
        self.is_joined = self._has_failed = self._has_left = False
        detector.on_tick.append(self.has_failed)
        detector.on_halt.append(self._halt)

    def join(self, daemon: Daemon | None) -> None:
        """The daemon times it, since only that sees which of the neighbours is late."""
        detector, ranks = self._detector, self.ranks
        name = f"{detector.roster.name}/node of {ranks[0]}".encode()
        place, timeout = Place(name, ranks.index(detector.rank), len(ranks)), detector.timeout
        detector.waits.add(wait := Wait(Call(Collective.INIT), None, ranks, math.inf))
        try:
            self.comm = forming.join_clique(
                Dispatcher, Communicator, place, timeout, detector.check, daemon, _BUSY_THREADS
            )
        except CliqueError as error:
            is_regrouping = detector.roster.joined or (daemon and detector.roster.places)
            if is_regrouping and not isinstance(error, FAILURES):  # the other nodes can go on
                detector.fail(
                    PeerLostError(f"rank {detector.rank} is lost: {error}", [detector.rank])
                )
            else:
                blame(detector, error, ranks, "the set-up of its node")
            raise Halted from None
        detector.waits.discard(wait)
        self.engine = self.comm._open()
        process_state.present.discard(self.engine)  # it must outlast the calls across nodes
        self.is_joined = True
        self.follow_timeout()
        if detector.halted:
            self._halt()

    def follow_timeout(self) -> None:
        if self.is_joined:
            self.comm.timeout = self._detector.timeout + _LATER_SECONDS

    def tell_daemon(self, places: Places) -> None:
        self.engine.session.membership.lease.tell_places(places)

    def has_failed(self) -> bool:
        """If so, the failure detector is told, in the numbers of the whole clique."""
        if self._has_failed or not (
            raw := self.is_joined and self.engine.session.member.failure_report()
        ):
            return self._has_failed
        report, detector = Report.from_buffer_copy(raw), self._detector
        culprits = [self.ranks[rank] for rank in ranks_in(report.ranks)]
        is_message = report.mine.collective in (Collective.SEND, Collective.RECV)
        if report.kind == Failure.LOST and self._has_left and detector.rank in culprits:
            pass  # it is about to tell all ranks that it has left
        elif report.kind == Failure.MISMATCH and is_message:
            mine, theirs = (sign(c, c.tag) for c in map(self._call, (report.mine, report.theirs)))
            text = difference(self.ranks[report.reporter], mine, culprits[0], theirs)
            detector.fail(MismatchError(text))
        elif report.kind == Failure.LOST and is_message:
            detector.fail(left_before(culprits, Wait(self._call(report.mine))))
        elif report.kind == Failure.TIMEOUT:
            call = Wait(self._call(report.mine)) if is_message else "a call"
            text = f"{name_ranks(culprits)} held up {call} for {report.waited_ns / 1e9:.3g} s"
            detector.fail(CollectiveTimeoutError(text, culprits))
        elif report.kind == Failure.LOST:
            (detector.suspect if report.mine.collective else detector.fail)(died(culprits))
        else:
            text = report.text.decode(errors="replace") or Failure(report.kind).name.lower()
            detector.suspect(AbortedError(f"{name_ranks(culprits)} aborted the clique: {text}"))
        self._has_failed = True
        return True

    def transfer(self, call: Call, stream: int | None, queued: bool) -> Any:
        method = self.comm.send if call.source else self.comm.recv
        stream = None if call.device is None else stream
        return method(
            call.result, self.ranks.index(call.root), call.tag, stream=stream, async_op=queued
        )

    def probe(self, tag: int) -> int:
        """A neighbour whose message with this tag no recv has taken, or ANY."""
        near = self.engine.session.member.probe(tag)
        return ANY if near < 0 else self.ranks[near]

    def pending(self) -> list[tuple[Task[object], Call]]:
        """Its sends and receives."""
        return [
            (each, dataclasses.replace(each.call, root=self.ranks[each.call.root]))
            for each in (self.engine._p2p.pending() if self.is_joined else ())
        ]

    def close(self, exiting: bool) -> None:
        if not self.is_joined:
            return
        self._has_left = True
        self.engine._told = True  # its errors have the wrong numbers
        if exiting:
            self.engine.start_exit(None)
            self.engine.close_at_exit()
        else:
            process_state.present.add(self.engine)
            self.comm.close()

    def _halt(self) -> None:
        if self.is_joined and self._detector.failing:
            self.engine.abort("the clique has failed on some node")

    def _call(self, signature: Signature) -> Call:
        call = Call.signed(bytes(signature))
        call.root, call.device = (
            self.ranks[call.root],
            0 if signature.device == Device.CUDA else None,
        )
        return call


def blame(detector: FailureDetector, error: CliqueError, ranks: list[int], what: object) -> None:
    """Fails a clique with the error from the set-up of a smaller one, which has these ranks."""
    culprits = [ranks[rank] for rank in getattr(error, "ranks", ())]
    if isinstance(error, CollectiveTimeoutError):
        text = f"{name_ranks(culprits)} did not arrive at {what} in {detector.timeout:.3g} s"
        detector.fail(CollectiveTimeoutError(text, culprits))
    elif isinstance(error, PeerLostError):
        detector.suspect(died(culprits))
    elif isinstance(error, AbortedError):
        detector.suspect(AbortedError(f"one of {name_ranks(ranks)} gave up in {what}"))
    else:
        detector.fail(type(error)(f"on rank {detector.rank}, in {what}: {error}"))
