"""The rules of `init(rejoin=True)`: who may wait for which place of a running clique.

Newcomers wait under a name, since the clique that has it changes with each `shrink` and `grow`.
Its ranks learn of them from a word of their control block.
"""

import contextlib
import time
from collections.abc import Callable, Sequence

from clique_daemon._state.events import Kind
from clique_daemon._state.model import Clique, Joiner, User
from clique_daemon._state.reading import name_ranks
from clique_proto.v1.clique_pb2 import JoinReply, JoinRequest, NotFormed

# An objection must last this long, because a replacement can be quicker than the news of a death.
DOUBT_SECONDS = 0.5
# Until a daemon is this old, cliques of the one before may still be on their way to it.
SETTLING_SECONDS = 3.0
_REMEMBERED_NAMES = 1024


class WaitingRoom:
    def __init__(
        self, form: Callable[[Joiner], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`form` takes over a joiner that turns out to belong to a new clique."""
        self.clock = clock
        self._form = form
        self._started = clock()
        self._finished: dict[tuple[int, bytes], None] = {}  # the latest that closed in order

    def is_settled(self) -> bool:
        return self.clock() >= self._started + SETTLING_SECONDS

    def enter(self, joiner: Joiner) -> None:
        user, name = joiner.lease.user, joiner.request.name
        joiner.lease.rejoining, joiner.homeless_since = joiner, self.clock()
        user.newcomers.setdefault(name, []).append(joiner)
        self.review(user, name)

    def leave(self, joiner: Joiner) -> None:
        """The caller answers it, and then has the name reviewed."""
        newcomers, name = joiner.lease.user.newcomers, joiner.request.name
        joiner.lease.rejoining = None
        newcomers[name].remove(joiner)
        if not newcomers[name]:
            del newcomers[name]

    def refuse(
        self, joiner: Joiner, cause: NotFormed.Cause, why: str, blamed: Sequence[int] = ()
    ) -> None:
        self.leave(joiner)
        told = f"{name_ranks(blamed)} {why}" if blamed else why
        _tell(joiner, Kind.NOT_REJOINED, f"did not get place {joiner.request.rank}: {told}")
        joiner.answer(JoinReply(not_formed=NotFormed(cause=cause, ranks=blamed, message=why)))
        if joiner.wants:
            _publish(joiner.wants)

    def give_up(self, joiner: Joiner) -> None:
        self.refuse(joiner, NotFormed.LOST, "it died or gave up")

    def time_out(self, joiner: Joiner) -> None:
        self._place(joiner, _running(joiner.lease.user, joiner.request.name), is_final=True)
        if joiner.lease.rejoining and joiner.wants:
            why = f"did not call grow within {joiner.request.timeout_seconds:.3g} s"
            self.refuse(joiner, NotFormed.TIMEOUT, why, sorted(joiner.wants.held_places()))

    def note_closed(self, clique: Clique) -> None:
        """So that a rank which is respawned as its job ends does not wait for a new one."""
        if clique.control.survivors():
            return
        key = (clique.user.uid, clique.name)
        self._finished.pop(key, None)
        if not clique.failure_told:
            self._finished[key] = None
        if len(self._finished) > _REMEMBERED_NAMES:
            del self._finished[next(iter(self._finished))]

    def review(self, user: User, name: bytes, resumed: Clique | None = None) -> None:
        """After anything that may concern the name's newcomers. An earlier daemon's may have left
        their mark on a clique that is `resumed`."""
        if name not in user.newcomers:
            if resumed:
                _publish(resumed)
            return
        running = _running(user, name)
        for joiner in list(user.newcomers[name]):
            if any(clique.catch_up(joiner) for clique in running):
                self.leave(joiner)
            else:
                self._place(joiner, running, is_final=False)
        for clique in running:
            _publish(clique)

    def _place(self, joiner: Joiner, running: list[Clique], *, is_final: bool) -> None:
        user, request, earlier = joiner.lease.user, joiner.request, joiner.wants
        found = _find(joiner, running)
        if isinstance(found, Clique):
            joiner.wants, joiner.homeless_since = found, self.clock()
            if not earlier:
                _tell(joiner, Kind.REJOINING, f"waits for place {request.rank}")
            return
        joiner.wants = None
        if earlier:
            _publish(earlier)
        waited = self.clock() - joiner.homeless_since >= DOUBT_SECONDS
        is_final |= waited and self.is_settled() and (bool(running) or not _is_promised(joiner))
        may_form = request.mode == JoinRequest.REJOIN_OR_FORM
        is_over = (user.uid, request.name) in self._finished
        if may_form and (request.name in user.forming or (is_final and not (running or is_over))):
            self.leave(joiner)
            self._form(joiner)
        elif is_final:
            self.refuse(joiner, NotFormed.MISMATCH if running else NotFormed.NOT_RUNNING, found)


def _running(user: User, name: bytes) -> list[Clique]:
    named = (clique for clique in user.cliques.values() if clique.name == name)
    return [each for each in named if not each.control.survivors() and each.held_places()]


def _is_promised(joiner: Joiner) -> bool:
    """Whether a `grow` has chosen its place. If the daemon died before it told anybody, the ranks
    decide again, and until then their clique does not count as running."""
    request, cliques = joiner.request, joiner.lease.user.cliques.values()
    named = (each for each in cliques if each.name == request.name and each.held_places())
    return request.again and any(each.control.newcomers() >> request.rank & 1 for each in named)


def _find(joiner: Joiner, running: list[Clique]) -> Clique | str:
    """The clique that has its place vacant, or else why there is none."""
    place, size = joiner.request.rank, joiner.request.size
    if not running:
        return "this user has no running clique of that name"
    if not (fitting := [clique for clique in running if clique.full_size == size]):
        return f"it began with {running[0].full_size} ranks, but size is {size}"
    if not (open_ := [clique for clique in fitting if place not in clique.held_places()]):
        return f"place {place} is taken: its rank is alive, and has not been left out"
    if len(open_) > 1:
        return f"{len(open_)} running cliques of that name have place {place} vacant"
    if joiner.lease.user.newcomers_of(open_[0]).get(place, joiner) is not joiner:
        return f"another process is waiting for place {place}"
    return open_[0]


def _publish(clique: Clique) -> None:
    with contextlib.suppress(OSError):  # a member has cut the block short
        if clique.members and not clique.control.survivors():
            wanted = clique.user.newcomers_of(clique)
            clique.control.record_newcomers(wanted)


def _tell(joiner: Joiner, kind: Kind, what: str) -> None:
    lease, request = joiner.lease, joiner.request
    who = f"pid {lease.pid}" if lease.pid else "a process"
    clique = joiner.wants.id if joiner.wants else 0
    lease.user.tell(kind, clique, request.name, f"{who} {what}", [request.rank])
