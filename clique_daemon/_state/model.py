"""What the daemon keeps: users, their leases and their cliques."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clique_daemon._state import reading
from clique_daemon._state.control import ControlBlock
from clique_daemon._state.events import Event, Kind, Listener
from clique_daemon._state.handles import HandleCache
from clique_proto.layout import Failure, Report, State
from clique_proto.lease import places_of, printable
from clique_proto.v1.clique_pb2 import Formed, JoinReply, JoinRequest
from clique_proto.v1.lease_pb2 import Places

if TYPE_CHECKING:
    from clique_daemon._state.regroup import Regrouping

Answer = Callable[[JoinReply], object]
log = logging.getLogger(__name__)
_FAILURES = {Failure.TIMEOUT.value: Kind.TIMEOUT, Failure.MISMATCH.value: Kind.MISMATCH}


class RefusedError(Exception):
    """A request that breaks the protocol. Nothing has changed."""


class UnknownTokenError(RefusedError):
    """The lease has ended, or was with an earlier daemon."""


@dataclass(eq=False)
class Lease:
    """One rank's connection. It is joining, rejoining, regrouping, in a clique, or free."""

    user: "User"
    pidfd: int | None
    pid: int
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    rank: int = 0
    joining: bytes | None = None
    rejoining: "Joiner | None" = None
    regrouping: "Regrouping | None" = None
    clique: "Clique | None" = None


@dataclass(eq=False)
class Clique:
    user: "User"
    name: bytes
    formed: Formed
    control: ControlBlock
    members: dict[int, Lease] = field(default_factory=dict)
    pids: dict[int, int] = field(default_factory=dict)  # kept after a member has gone
    regrouping: "Regrouping | None" = None
    since: float = field(default_factory=time.monotonic)
    # If it is part of a clique across nodes: that one's places, and since when each process waits.
    across: Places | None = None
    wanted_since: dict[tuple[int, str], float] = field(default_factory=dict)
    # What the listeners have been told, so that they hear of each thing once.
    lost: set[int] = field(default_factory=set)
    failure_told: bool = False
    stalled: bool = False
    # What earlier looks at the block saw, in ns: when a wait at a gate was first seen, and for each
    # rank its `stuck`, its `spun_ms` and when that last moved.
    gpu_waits: dict[tuple[int, ...], int] = field(default_factory=dict)
    spins: dict[int, tuple[int, int, float]] = field(default_factory=dict)

    @property
    def id(self) -> int:
        return self.formed.clique

    @property
    def processes(self) -> list[int]:
        return list(self.formed.processes)

    @property
    def places(self) -> tuple[int, ...]:
        return places_of(self.control.size, self.formed.vacant)

    @property
    def full_size(self) -> int:
        return self.control.size + self.formed.vacant.bit_count()

    def held_places(self) -> set[int]:
        """Those of the ranks that may still go on."""
        control, late = self.control, self.control.timed_out()
        active = (rank for rank in range(control.size) if control.state(rank) == State.ACTIVE)
        places = self.places
        return {places[rank] for rank in active if rank not in late}

    def vacancies(self) -> list[int]:
        """None if a successor has taken over, or nobody is left to take a newcomer in."""
        if self.control.survivors() or not (held := self.held_places()):
            return []
        if self.across:
            return [] if self.failure_told else list(self.across.vacant)
        return [place for place in range(self.full_size) if place not in held]

    def catch_up(self, joiner: "Joiner") -> bool:
        """Add a rank that an earlier daemon had put here, and then died before telling it."""
        request = joiner.request
        if not request.again or (request.name, request.size) != (self.name, self.full_size):
            return False
        if request.rank not in self.places:
            return False
        rank = self.places.index(request.rank)
        if request.process != self.processes[rank] or not self.is_unclaimed(rank):
            return False
        joiner.lease.joining = None
        self.add_rank(rank, joiner.lease)
        joiner.answer(JoinReply(formed=self.formed))
        return True

    def add_rank(self, rank: int, lease: Lease) -> None:
        lease.rank, lease.clique = rank, self
        self.members[rank], self.pids[rank] = lease, lease.pid

    def is_unclaimed(self, rank: int) -> bool:
        return rank not in self.members and self.control.is_untouched(rank)

    def mark_dead(self, rank: int) -> None:
        """The rank has closed or died. The control block says which."""
        try:
            died = self.control.mark_dead(rank)
            self.tell_failure()
        except OSError as error:
            log.warning("the control block of clique %016x is unusable: %s", self.id, error)
        else:
            if died:
                self._tell_lost(rank)

    def tell_failure(self) -> Report | None:
        failure_report = self.control.failure_report()
        if failure_report is not None and not self.failure_told:
            self.failure_told = True
            culprits = reading.culprits(failure_report, self.control.size)
            if failure_report.kind == Failure.LOST:
                for rank in culprits:
                    self._tell_lost(rank)
            else:
                message = reading.describe_failure(failure_report, self.control.size)
                self.tell(_FAILURES.get(failure_report.kind, Kind.ABORTED), message, culprits)
        return failure_report

    def tell(self, kind: Kind, message: str, ranks: Iterable[int] = ()) -> None:
        self.user.tell(kind, self.id, self.name, message, ranks)

    def _tell_lost(self, rank: int) -> None:
        if rank not in self.lost:
            self.lost.add(rank)
            pid = f" (pid {self.pids[rank]})" if self.pids.get(rank) else ""
            self.tell(Kind.RANK_LOST, f"rank {rank}{pid} died or left early", [rank])


@dataclass(eq=False)
class Joiner:
    lease: Lease
    request: JoinRequest
    answer: Answer
    since: float = field(default_factory=time.monotonic)
    # Of a newcomer: the clique that it waits for, and since when there has been none.
    wants: Clique | None = None
    homeless_since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class User:
    """Names, cliques and handles mean something only among the ranks of one user."""

    uid: int
    most_cliques: int
    listeners: list[Listener]
    leases: int = 0
    forming: dict[bytes, dict[int, Joiner]] = field(default_factory=dict)
    newcomers: dict[bytes, list[Joiner]] = field(default_factory=dict)
    cliques: dict[int, Clique] = field(default_factory=dict)
    handles: HandleCache = field(default_factory=HandleCache)

    def why_no_more(self) -> str | None:
        if len(self.cliques) + len(self.forming) < self.most_cliques:
            return None
        return f"a user may have at most {self.most_cliques} cliques (cliqued --max-cliques)"

    def tell(
        self, kind: Kind, clique: int, name: bytes, message: str, ranks: Iterable[int]
    ) -> None:
        event = Event(kind, self.uid, clique, printable(name), tuple(ranks), message)
        for listener in self.listeners:
            listener(event)

    def newcomers_of(self, clique: Clique) -> dict[int, Joiner]:
        """By their places."""
        waiting = self.newcomers.get(clique.name, ())
        return {each.request.rank: each for each in waiting if each.wants is clique}

    def found(self, name: bytes, formed: Formed, leases: list[Lease]) -> Clique:
        """A new clique of these leases. Raises OSError if there is no room for it."""
        clique = self.adopt(name, formed, ControlBlock.create(len(leases)))
        for rank, lease in enumerate(leases):
            clique.add_rank(rank, lease)
        clique.tell(Kind.FORMED, f"size {len(leases)}")
        return clique

    def adopt(self, name: bytes, formed: Formed, control: ControlBlock) -> Clique:
        self.cliques[formed.clique] = Clique(self, name, formed, control)
        return self.cliques[formed.clique]
