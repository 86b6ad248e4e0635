"""Finds out that a clique across nodes has failed and whose fault it is, and tells every rank.

A rank mostly waits for one that is itself waiting. So on a timeout this asks all ranks what they
wait for, and names those at the ends of the chains.

Its work is done on the mesh's thread, where no signal's handler can cut it short.
"""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from clique_client._calls.call import Call
from clique_client._calls.failure_report import name_ranks
from clique_client._core import errors
from clique_client._core.errors import (
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
)
from clique_client._core.threads import Task
from clique_client._engine.base import abort_reason
from clique_client._multinode.mesh import Mesh
from clique_client._multinode.signatures import describe, sign
from clique_client._multinode.topology import Roster
from clique_kernels._host import Halted, awake_seconds

FAILURES = (PeerLostError, CollectiveTimeoutError, MismatchError, AbortedError)

# All in seconds.
ANSWERING = 1.0  # a rank that takes longer is taken for stopped
_FINISHING = 1.0  # for a call that is under way at a failure, since a peer may have finished it
_CAUSE_DELAY = 3.0  # how long the cause of a failure may arrive after its effect
_STUCK = 60.0  # past twice the timeout, for a call that all its ranks are in
_LONGEST_TEXT = 1024


@dataclass(eq=False, slots=True)
class Wait:
    call: Call
    number: int | None = None  # of a collective
    peers: Sequence[int] = ()  # of a send or recv
    since: float = field(default_factory=awake_seconds)

    def __str__(self) -> str:
        return describe(sign(self.call, self.call.tag if self.number is None else self.number))


class Report(NamedTuple):
    kind: str
    text: str
    culprits: list[int]


class Activity(NamedTuple):
    begun: int  # how many collectives
    number: int | None  # of the one that it waits in
    peers: Sequence[int]  # that its sends and receives wait for
    receiving: Sequence[int] = ()  # from whom data is on its way


class FailureDetector:
    def __init__(self, mesh: Mesh, roster: Roster, timeout: float) -> None:
        self.mesh, self.roster, self.timeout = mesh, roster, timeout
        self._ranks = {member.address: rank for rank, member in enumerate(roster.members)}
        self.rank = self._ranks[mesh.address]
        self.failing = self.closed = self.halted = False
        self.error: CliqueError | None = None  # the same on all ranks
        self.running = False  # a collective that may yet finish
        self.begun = self.finished = 0  # collectives
        self.waits: set[Wait] = set()
        self.dead: set[int] = set()
        self.left: dict[int, tuple[int, Roster | None]] = {}  # its finished calls, and where to
        self.notes: defaultdict[str, dict[int, Any]] = defaultdict(dict)  # by key and rank
        self.receiving: Callable[[], list[int]] = list
        self.hint: Callable[[Wait], str] = lambda _: ""
        self.on_tick: list[Callable[[], object]] = []
        self.on_leave: list[Callable[[int], object]] = []
        self.on_halt: list[Callable[[], object]] = []  # each ends some waits
        self.handlers: dict[str, Callable[..., object]] = {
            "ask": self._answer,
            "answer": self._take_answer,
            "failure": self._take_report,
            "left": self._take_leave,
            "note": lambda peer, key, value: self.notes[key].__setitem__(peer, value),
        }
        self._reports: dict[int, Report] = {}
        self._reported = math.inf
        self._suspicion: tuple[float, CliqueError] | None = None
        self._asked: float | None = None
        self._answers: dict[int, Activity] = {}
        self._settled = Task[None]()

    def open(self) -> None:
        self.mesh.post(self.mesh.open, self.roster.name, self, list(self._ranks))

    def check(self) -> None:
        if self.failing or self.closed:
            raise Halted

    def failure(self) -> CliqueError:
        """Once it is failing or closed: waits until the ranks agree, and Gloo has let go."""
        self._settled.wait()
        return copy.copy(self.error) or CliqueError(errors.CLOSED)

    def fail(self, error: CliqueError) -> None:
        culprits = getattr(error, "ranks", [])
        report = Report(type(error).__name__, str(error)[:_LONGEST_TEXT], culprits)
        self.mesh.post(self._report, report, True)
        self.failing = True

    def suspect(self, error: CliqueError) -> None:
        """Of what is probably an effect. It stands unless its cause comes to light soon."""
        self._suspicion = self._suspicion or (awake_seconds(), error)
        self.failing = True
        self.mesh.post(self.tick)

    def abort(self, reason: str) -> None:
        self.fail(AbortedError(f"rank {self.rank} aborted the clique: {reason}"))

    def mismatch(self, text: str) -> NoReturn:
        self.fail(MismatchError(text))
        raise Halted

    def publish(self, key: str, value: object) -> None:
        self.notes[key][self.rank] = value
        self.mesh.post(self.send, self._present(), "note", key, value)

    def leave_out(self, ranks: Iterable[int]) -> None:
        """They may have gone on to a successor that the others never open, so this has no clique's
        name on it."""
        for rank in ranks:
            self.mesh.post(self.mesh.send, self.roster.members[rank].address, self.roster.family)

    def is_left_out(self) -> bool:
        return not self.mesh.senders_to(self.roster.family).isdisjoint(self._ranks)

    def close(self, successor: Roster | None) -> Task[None]:
        """The task ends when the peers have been told."""

        def leave() -> None:
            self.send(self._present(), "left", self.finished, successor)
            self.closed = True
            self._halt()
            self._settled.finish(None)
            self.handlers, self.on_tick, self.on_leave, self.on_halt = {}, [], [], []
            self.receiving, self.hint = list, lambda _: ""
            self.mesh.close(self.roster.name, lambda: done.finish(None))

        done = Task[None]()
        self.mesh.post(leave)
        return done

    # The rest is for the mesh's thread.

    def send(self, peers: Iterable[int], *words: object) -> None:
        for peer in peers:
            self.mesh.send(self.roster.members[peer].address, self.roster.name, *words)

    def hear(self, sender: str, kind: str, *words: Any) -> None:
        self.handlers[kind](self._ranks[sender], *words)

    def lose(self, address: str) -> None:
        if (rank := self._ranks.get(address)) is not None and rank not in self.left:
            self.dead.add(rank)
            self._report(Report("PeerLostError", str(died([rank])), [rank]))

    def crash(self, error: Exception) -> None:
        self.abort(abort_reason(error))

    def tick(self) -> None:
        if self.closed:
            return
        now = awake_seconds()
        for job in self.on_tick:
            job()
        if self._reports:
            return self._settle(now)
        if self.is_left_out():
            return self.fail(too_late(self.rank))
        for wait in self.waits.copy() if self.left else ():
            number = -1 if wait.number is None else wait.number
            if gone := sorted(rank for rank, (calls, _) in self.left.items() if calls <= number):
                return self.fail(left_before(gone, wait))
        if self._suspicion and now - self._suspicion[0] >= _CAUSE_DELAY:
            self.fail(self._suspicion[1])
        elif waits := self.waits.copy():
            self._time(min(waits, key=lambda wait: wait.since), now)

    def _present(self) -> set[int]:
        return set(self._ranks.values()) - self.dead - set(self.left) - {self.rank}

    def _take_leave(self, peer: int, calls: int, successor: list[Any] | None) -> None:
        self.left[peer] = (calls, Roster.load(successor) if successor else None)
        for job in self.on_leave:
            job(peer)
        self.tick()

    def _take_report(self, peer: int, *words: Any) -> None:
        self._reports[peer] = Report(*words)
        self._report(self._reports[peer])

    def _report(self, report: Report, is_own: bool = False) -> None:
        """Every rank passes on the first that it knows, before it does what others would see."""
        if self.closed:
            return
        if self.rank not in self._reports:
            self.failing, self._reported = True, awake_seconds()
            self._reports[self.rank] = report
            self.send(self._present(), "failure", *report)
        if is_own:
            self._halt()
        self._settle(awake_seconds())

    def _settle(self, now: float) -> None:
        """The report of the lowest rank that answers stands."""
        if not self.running or now - self._reported >= _FINISHING:
            self._halt()
        first = min(self._reports)
        if not self.error and (
            first <= min(self._present(), default=first) or now - self._reported >= ANSWERING
        ):
            name, text, culprits = self._reports[first]
            kind = getattr(errors, name, CliqueError)
            self.error = kind(text, culprits) if culprits else kind(text)
        if self.error and self.halted:
            self._settled.finish(None)

    def _halt(self) -> None:
        if not self.halted:
            self.halted = True
            for end_waits in self.on_halt.copy():
                with contextlib.suppress(CliqueError):  # it has failed already
                    end_waits()

    def _activity(self) -> Activity:
        waits = self.waits.copy()
        number = next((wait.number for wait in waits if wait.number is not None), None)
        peers = [peer for wait in waits for peer in wait.peers]
        return Activity(self.begun, number, peers, self.receiving())

    def _answer(self, peer: int, asked: float) -> None:
        self.send([peer], "answer", asked, *self._activity())

    def _take_answer(self, peer: int, asked: float, *words: Any) -> None:
        if asked == self._asked:
            self._answers[peer] = Activity(*words)
            if self._answers.keys() >= self._present():
                self.tick()

    def _time(self, wait: Wait, now: float) -> None:
        if (waited := now - wait.since) < self.timeout:
            return
        if self._asked is None or self._asked < wait.since:
            self._asked, self._answers = now, {}
            self.send(self._present(), "ask", now)
        if self._answers.keys() >= self._present() or now - self._asked >= ANSWERING:
            self._asked, own = None, self._activity()._replace(number=wait.number, peers=wait.peers)
            ranks = self._present() | {self.rank}
            late = find_culprits(self.rank, self._answers | {self.rank: own}, ranks)
            end = f"{wait}: rank {self.rank} waited {waited:.3g} s{self.hint(wait)}"
            verb = (
                "held up" if wait.peers and not set(late) & set(wait.peers) else "did not arrive at"
            )
            if late:
                self.fail(CollectiveTimeoutError(f"{name_ranks(late)} {verb} {end}", late))
            elif waited >= 2 * self.timeout + _STUCK:
                self.fail(CollectiveTimeoutError(f"no rank is late, but nothing ends {end}"))


def find_culprits(waiter: int, answers: dict[int, Activity], ranks: set[int]) -> list[int]:
    """Culprits are left out of `shrink`, so these are the ranks at the ends of the chains of
    waits. Where all wait for each other, they are those that the waiter waits for."""

    def awaited(rank: int) -> set[int]:
        if not (own := answers.get(rank)):
            return set()
        found = {
            peer
            for peer in ranks.intersection(own.peers)
            if peer not in answers or not (peer in own.receiving or rank in answers[peer].receiving)
        }
        if own.number is not None:
            found |= {r for r in ranks if r not in answers or answers[r].begun <= own.number}
        return found

    seen, ends, reached = {waiter}, set(), awaited(waiter)
    while reached := reached - seen:
        seen.add(rank := reached.pop())
        reached |= (further := awaited(rank))
        if not further:
            ends.add(rank)
    return sorted(ends or awaited(waiter))


def died(ranks: list[int]) -> PeerLostError:
    text = f"{name_ranks(ranks)} died, exited without closing, or cannot be reached"
    return PeerLostError(text, ranks)


def too_late(rank: int) -> CollectiveTimeoutError:
    return CollectiveTimeoutError(
        f"rank {rank} has been left out, because it came too late", [rank]
    )


def left_before(ranks: list[int], call: object) -> PeerLostError:
    return PeerLostError(f"{name_ranks(ranks)} left the clique before {call}", ranks)
