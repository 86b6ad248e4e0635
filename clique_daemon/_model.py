"""What the daemon keeps: users, their leases and their cliques."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clique_daemon._control import ControlBlock
from clique_daemon._handles import HandleCache
from clique_proto.v1.clique_pb2 import JoinReply, JoinRequest

if TYPE_CHECKING:
    from clique_daemon._regroup import Regrouping

Answer = Callable[[JoinReply], object]


class RefusedError(Exception):
    """A request that breaks the protocol. Nothing has changed."""


class UnknownTokenError(RefusedError):
    """The lease has ended, or was with an earlier daemon."""


@dataclass(eq=False)
class Lease:
    """One rank's connection. It is joining, regrouping, in a clique, or none of these."""

    user: "User"
    pidfd: int | None
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    rank: int = 0
    joining: bytes | None = None
    regrouping: "Regrouping | None" = None
    clique: "Clique | None" = None


@dataclass(eq=False)
class Clique:
    user: "User"
    id: int
    name: bytes
    processes: list[int]
    control: ControlBlock
    members: dict[int, Lease] = field(default_factory=dict)
    regrouping: "Regrouping | None" = None

    def seat(self, rank: int, lease: Lease) -> None:
        lease.rank, lease.clique = rank, self
        self.members[rank] = lease

    def is_vacant(self, rank: int) -> bool:
        return rank not in self.members and self.control.is_untouched(rank)


@dataclass
class Joiner:
    lease: Lease
    request: JoinRequest
    answer: Answer


@dataclass(eq=False)
class User:
    """Names, cliques and handles mean something only among the ranks of one user."""

    uid: int
    leases: int = 0
    forming: dict[bytes, dict[int, Joiner]] = field(default_factory=dict)
    cliques: dict[int, Clique] = field(default_factory=dict)
    handles: HandleCache = field(default_factory=HandleCache)

    def found(self, id_: int, name: bytes, processes: list[int], leases: list[Lease]) -> Clique:
        """A new clique of these leases. Raises OSError if there is no room for it."""
        clique = self.adopt(id_, name, processes, ControlBlock.create(len(leases)))
        for rank, lease in enumerate(leases):
            clique.seat(rank, lease)
        return clique

    def adopt(self, id_: int, name: bytes, processes: list[int], control: ControlBlock) -> Clique:
        self.cliques[id_] = Clique(self, id_, name, processes, control)
        return self.cliques[id_]
