"""The daemon's rules: who holds a lease, who waits to join, and who is in which clique."""

import os
import secrets
import time
from collections.abc import Iterator

from clique_daemon._state import across_nodes
from clique_daemon._state.control import ControlBlock, could_be_block
from clique_daemon._state.events import Kind, Listener
from clique_daemon._state.limits import Limits
from clique_daemon._state.model import (
    Answer,
    Clique,
    Joiner,
    Lease,
    RefusedError,
    UnknownTokenError,
    User,
)
from clique_daemon._state.reading import name_ranks
from clique_daemon._state.regroup import Regrouping
from clique_daemon._state.rejoin import WaitingRoom
from clique_proto.layout import MAX_RANKS
from clique_proto.lease import MAX_NAME
from clique_proto.v1.clique_pb2 import Formed, JoinReply, JoinRequest, NotFormed, ShrinkRequest
from clique_proto.v1.lease_pb2 import Resume


class Registry:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.listeners: list[Listener] = []
        self.users: dict[int, User] = {}
        self._leases: dict[bytes, Lease] = {}
        self._last_lease_end = time.monotonic()
        self.waiting_room = WaitingRoom(self._wait_for_peers)

    def idle_seconds(self) -> float:
        return 0 if self._leases else time.monotonic() - self._last_lease_end

    def cliques(self) -> Iterator[Clique]:
        for user in self.users.values():
            yield from user.cliques.values()

    def open_lease(self, uid: int, pidfd: int | None, pid: int = 0) -> Lease:
        """The caller keeps the pidfd open until `end_lease`."""
        if uid in self.users and self.users[uid].leases >= self.limits.connections:
            raise RefusedError(self.limits.too_many_leases())
        if uid not in self.users:
            self.users[uid] = User(uid, self.limits.cliques, self.listeners)
        lease = Lease(self.users[uid], pidfd, pid)
        lease.user.leases += 1
        self._leases[lease.token] = lease
        return lease

    def end_lease(self, lease: Lease) -> None:
        user = lease.user
        self.give_up(lease)
        if clique := lease.clique:
            clique.mark_dead(lease.rank)
            del clique.members[lease.rank]
            if clique.regrouping:
                clique.regrouping.drop(lease.rank)
            if not clique.members:
                self.waiting_room.note_closed(clique)
                user.cliques.pop(clique.id).control.close()
                clique.tell(Kind.CLOSED, "after a failure" if clique.failure_told else "in order")
            self.waiting_room.review(user, clique.name)
        user.handles.drop_all(lease)
        user.leases -= 1
        if not user.leases:
            del self.users[user.uid]
        del self._leases[lease.token]
        self._last_lease_end = time.monotonic()

    def lease(self, token: bytes) -> Lease:
        if token not in self._leases:
            raise UnknownTokenError("the token belongs to no lease")
        return self._leases[token]

    def join(self, request: JoinRequest, answer: Answer) -> Lease:
        """Calls `answer` once, when the clique forms or cannot."""
        lease = self.lease(request.token)
        _check_place(lease, request.name, request.rank, request.size)
        _check_timeout(request.timeout_seconds)
        user, joiner = lease.user, Joiner(lease, request, answer)
        if request.mode != JoinRequest.FORM:
            self.waiting_room.enter(joiner)
        elif not (request.again and any(each.catch_up(joiner) for each in user.cliques.values())):
            self._wait_for_peers(joiner)
            self.waiting_room.review(user, request.name)
        return lease

    def shrink(self, request: ShrinkRequest, answer: Answer) -> Lease:
        """Calls `answer` once, unless the caller gives up. Poll `review` until then."""
        lease, old = self.lease(request.token), self.lease(request.old_token)
        _check_free(lease)
        if old.clique is None or old.user is not lease.user:
            raise RefusedError("the old lease is in no clique of this user's")
        if not request.grow and old.clique.control.failure_report() is None:
            raise RefusedError("the clique has not failed")
        old.clique.regrouping = old.clique.regrouping or Regrouping(old.clique, self.waiting_room)
        old.clique.regrouping.arrive(old.rank, lease, answer, request.grow)
        return lease

    def review(self, lease: Lease) -> None:
        """Look again at whom it waits for: a rank starts to close without telling us."""
        if lease.regrouping:
            lease.regrouping.review()
        if lease.rejoining:
            self.waiting_room.review(lease.user, lease.rejoining.request.name)

    def time_out(self, lease: Lease) -> None:
        if lease.regrouping:
            lease.regrouping.review(expired=True)
        if lease.rejoining:
            self.waiting_room.time_out(lease.rejoining)
        if lease.joining is None:
            return
        waiting = lease.user.forming[lease.joining]
        request = waiting[lease.rank].request
        absent = [rank for rank in range(request.size) if rank not in waiting]
        message = f"did not join within {request.timeout_seconds:.3g} s"
        self._disband(lease.user, lease.joining, NotFormed.TIMEOUT, absent, message)

    def give_up(self, lease: Lease) -> None:
        if lease.regrouping:
            lease.regrouping.withdraw(lease)
        if lease.rejoining:
            self.waiting_room.give_up(lease.rejoining)
        if lease.joining is not None:
            message = "died or gave up while joining"
            self._disband(lease.user, lease.joining, NotFormed.LOST, [lease.rank], message)

    def resume(self, lease: Lease, place: Resume, control_fd: int) -> None:
        """Take back a rank of a clique that an earlier daemon formed. Borrows the descriptor."""
        user, size = lease.user, len(place.processes)
        _check_place(lease, place.name, place.rank, size)
        if not place.vacant.bit_length() <= size + place.vacant.bit_count() <= MAX_RANKS:
            raise RefusedError(f"{size} ranks cannot have those vacant places")
        if not could_be_block(control_fd, size):
            raise RefusedError(f"that is not the control block of {size} ranks")
        if place.HasField("places"):
            across_nodes.check(place.places, size)
        clique = user.cliques.get(place.clique)
        if clique is None:
            if place.name not in user.forming and (excess := user.why_no_more()):
                raise RefusedError(excess)
            control = ControlBlock(os.dup(control_fd), size)
            formed = Formed(
                clique=place.clique,
                processes=place.processes,
                vacant=place.vacant,
                joined=place.joined,
            )
            clique = user.adopt(place.name, formed, control)
            clique.tell(Kind.RESUMED, f"size {size}")
        elif (
            place.rank in clique.members
            or size != clique.control.size
            or not os.path.sameopenfile(control_fd, clique.control.fd)
        ):
            raise RefusedError("that place is taken, or that is not the clique's control block")
        clique.add_rank(place.rank, lease)
        if place.HasField("places"):
            across_nodes.record(clique, place.places)
        waiting = user.forming.get(clique.name, {})
        for rank, joiner in list(waiting.items()):
            if clique.catch_up(joiner):
                del waiting[rank]
        if not waiting:
            user.forming.pop(clique.name, None)
        self.waiting_room.review(user, clique.name, clique)

    def _wait_for_peers(self, joiner: Joiner) -> None:
        lease, request, user = joiner.lease, joiner.request, joiner.lease.user
        if request.name not in user.forming and (excess := user.why_no_more()):
            joiner.answer(_not_formed(user, request.name, NotFormed.NO_RESOURCES, [], excess))
            return
        waiting = user.forming.setdefault(request.name, {})
        if conflict := _conflict(request, waiting):
            joiner.answer(self._disband(user, request.name, NotFormed.MISMATCH, [], conflict))
            return
        lease.rank, lease.joining = request.rank, request.name
        waiting[request.rank] = joiner
        if len(waiting) == request.size:
            self._form(user, request.name)

    def _form(self, user: User, name: bytes) -> None:
        waiting = user.forming[name]
        processes = [waiting[rank].request.process for rank in sorted(waiting)]
        leases = [waiting[rank].lease for rank in sorted(waiting)]
        formed = Formed(clique=secrets.randbits(64), processes=processes)
        try:
            user.found(name, formed, leases)
        except OSError as error:
            self._disband(user, name, NotFormed.NO_RESOURCES, [], str(error))
            return
        _answer_all(user, name, JoinReply(formed=formed))

    def _disband(
        self, user: User, name: bytes, cause: NotFormed.Cause, ranks: list[int], message: str
    ) -> JoinReply:
        reply = _not_formed(user, name, cause, ranks, message)
        _answer_all(user, name, reply)
        return reply


def _not_formed(
    user: User, name: bytes, cause: NotFormed.Cause, ranks: list[int], message: str
) -> JoinReply:
    told = f"{name_ranks(ranks)} {message}" if ranks else message
    user.tell(Kind.NOT_FORMED, 0, name, told, ranks)
    return JoinReply(not_formed=NotFormed(cause=cause, ranks=ranks, message=message))


def _answer_all(user: User, name: bytes, reply: JoinReply) -> None:
    for joiner in user.forming.pop(name).values():
        joiner.lease.joining = None
        joiner.answer(reply)


def _check_timeout(seconds: float) -> None:
    if not seconds > 0:
        raise RefusedError("the timeout must be positive")


def _check_free(lease: Lease) -> None:
    if lease.joining is not None or lease.rejoining or lease.regrouping or lease.clique:
        raise RefusedError("this lease has joined a clique already")


def _check_place(lease: Lease, name: bytes, rank: int, size: int) -> None:
    _check_free(lease)
    if len(name) > MAX_NAME:
        raise RefusedError(f"a name may have at most {MAX_NAME} bytes")
    if not rank < size <= MAX_RANKS:
        raise RefusedError(f"need rank < size <= {MAX_RANKS}, got rank {rank} and size {size}")


def _conflict(request: JoinRequest, waiting: dict[int, Joiner]) -> str | None:
    for rank, joiner in waiting.items():
        if joiner.request.size != request.size:
            return (
                f"rank {request.rank} joined with size {request.size}, "
                f"but rank {rank} with size {joiner.request.size}"
            )
    if request.rank in waiting:
        return f"rank {request.rank} joined twice (a duplicate rank, or two jobs with one name)"
    return None
