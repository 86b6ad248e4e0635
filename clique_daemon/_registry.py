"""The daemon's rules: who holds a lease, who waits to join, and who is in which clique."""

import logging
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from clique_daemon._control import ControlBlock
from clique_daemon._handles import HandleCache
from clique_proto.layout import MAX_RANKS, block_bytes
from clique_proto.lease import MAX_NAME
from clique_proto.v1.clique_pb2 import Formed, JoinReply, JoinRequest, NotFormed

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """A request that breaks the protocol. Nothing has changed."""


class UnknownTokenError(RefusedError):
    """The lease has ended, or was with an earlier daemon."""


@dataclass(eq=False)
class Lease:
    """One rank's connection."""

    user: "User"
    pidfd: int | None
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    rank: int = 0
    joining: bytes | None = None
    clique: "Clique | None" = None


@dataclass(eq=False)
class Clique:
    id: int
    name: bytes
    control: ControlBlock
    members: dict[int, Lease] = field(default_factory=dict)


@dataclass
class _Joiner:
    lease: Lease
    request: JoinRequest
    answer: Callable[[JoinReply], object]


@dataclass(eq=False)
class User:
    """Names, cliques and handles mean something only among the ranks of one user."""

    uid: int
    leases: int = 0
    forming: dict[bytes, dict[int, _Joiner]] = field(default_factory=dict)
    cliques: dict[int, Clique] = field(default_factory=dict)
    handles: HandleCache = field(default_factory=HandleCache)


class Registry:
    def __init__(self) -> None:
        self.users: dict[int, User] = {}
        self._leases: dict[bytes, Lease] = {}
        self._last_lease_end = time.monotonic()

    def idle_seconds(self) -> float:
        return 0 if self._leases else time.monotonic() - self._last_lease_end

    def open_lease(self, uid: int, pidfd: int | None) -> Lease:
        """The caller keeps the pidfd open until `end_lease`."""
        lease = Lease(self.users.setdefault(uid, User(uid)), pidfd)
        lease.user.leases += 1
        self._leases[lease.token] = lease
        return lease

    def end_lease(self, lease: Lease) -> None:
        """The rank has closed or died. Its control block says which."""
        user = lease.user
        self.give_up(lease)
        if clique := lease.clique:
            try:
                if clique.control.bury(lease.rank):
                    log.warning("rank %d of clique %r is lost", lease.rank, clique.name)
            except OSError as error:
                log.warning("the control block of clique %r is unusable: %s", clique.name, error)
            del clique.members[lease.rank]
            if not clique.members:
                user.cliques.pop(clique.id).control.close()
        user.handles.drop_all(lease)
        user.leases -= 1
        if not user.leases:
            del self.users[user.uid]
        del self._leases[lease.token]
        self._last_lease_end = time.monotonic()

    def join(self, request: JoinRequest, answer: Callable[[JoinReply], object]) -> Lease:
        """Calls `answer` once, when the clique forms or cannot."""
        lease = self._leases.get(request.token)
        if lease is None:
            raise UnknownTokenError("the token belongs to no lease")
        _check_place(lease, request.name, request.rank, request.size)
        if not request.timeout_seconds > 0:
            raise RefusedError("the timeout must be positive")

        waiting = lease.user.forming.setdefault(request.name, {})
        if conflict := _conflict(request, waiting):
            answer(self._disband(lease.user, request.name, NotFormed.MISMATCH, [], conflict))
            return lease
        lease.rank, lease.joining = request.rank, request.name
        waiting[request.rank] = _Joiner(lease, request, answer)
        if len(waiting) == request.size:
            self._form(lease.user, request.name)
        return lease

    def time_out(self, lease: Lease) -> None:
        if lease.joining is None:
            return
        waiting = lease.user.forming[lease.joining]
        request = waiting[lease.rank].request
        absent = [rank for rank in range(request.size) if rank not in waiting]
        message = f"did not join within {request.timeout_seconds:.3g} s"
        self._disband(lease.user, lease.joining, NotFormed.TIMEOUT, absent, message)

    def give_up(self, lease: Lease) -> None:
        if lease.joining is not None:
            message = "died or gave up while joining"
            self._disband(lease.user, lease.joining, NotFormed.LOST, [lease.rank], message)

    def resume(
        self, lease: Lease, clique_id: int, name: bytes, rank: int, size: int, control_fd: int
    ) -> None:
        """Take back a rank of a clique that an earlier daemon formed. Borrows the descriptor."""
        _check_place(lease, name, rank, size)
        if os.fstat(control_fd).st_size != block_bytes(size):
            raise RefusedError(f"that is not the control block of {size} ranks")
        clique = lease.user.cliques.get(clique_id)
        if clique is None:
            clique = Clique(clique_id, name, ControlBlock(os.dup(control_fd), size))
            lease.user.cliques[clique_id] = clique
        elif rank in clique.members or not os.path.sameopenfile(control_fd, clique.control.fd):
            raise RefusedError("that place is taken, or that is not the clique's control block")
        lease.rank, lease.clique = rank, clique
        clique.members[rank] = lease

    def _form(self, user: User, name: bytes) -> None:
        waiting = user.forming[name]
        try:
            control = ControlBlock.create(len(waiting))
        except OSError as error:
            self._disband(user, name, NotFormed.NO_RESOURCES, [], str(error))
            return
        clique = Clique(secrets.randbits(64), name, control)
        user.cliques[clique.id] = clique
        for rank, joiner in waiting.items():
            joiner.lease.clique = clique
            clique.members[rank] = joiner.lease
        processes = [waiting[rank].request.process for rank in sorted(waiting)]
        _answer_all(user, name, JoinReply(formed=Formed(clique=clique.id, processes=processes)))

    def _disband(
        self, user: User, name: bytes, cause: NotFormed.Cause, ranks: list[int], message: str
    ) -> JoinReply:
        reply = JoinReply(not_formed=NotFormed(cause=cause, ranks=ranks, message=message))
        _answer_all(user, name, reply)
        return reply


def _answer_all(user: User, name: bytes, reply: JoinReply) -> None:
    for joiner in user.forming.pop(name).values():
        joiner.lease.joining = None
        joiner.answer(reply)


def _check_place(lease: Lease, name: bytes, rank: int, size: int) -> None:
    if lease.joining is not None or lease.clique:
        raise RefusedError("this lease has joined a clique already")
    if len(name) > MAX_NAME:
        raise RefusedError(f"a name may have at most {MAX_NAME} bytes")
    if not rank < size <= MAX_RANKS:
        raise RefusedError(f"need rank < size <= {MAX_RANKS}, got rank {rank} and size {size}")


def _conflict(request: JoinRequest, waiting: dict[int, _Joiner]) -> str | None:
    for rank, joiner in waiting.items():
        if joiner.request.size != request.size:
            return (
                f"rank {request.rank} joined with size {request.size}, "
                f"but rank {rank} with size {joiner.request.size}"
            )
    if request.rank in waiting:
        return f"rank {request.rank} joined twice (a duplicate rank, or two jobs with one name)"
    return None
