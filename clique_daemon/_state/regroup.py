"""The rules of `shrink` and `grow`: who is in a clique's successor.

A clique has at most one. The choice is written to the old control block before anybody hears of
it, so it binds later daemons too.
"""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from clique_daemon._state.events import Kind
from clique_daemon._state.model import Answer, Clique, Joiner, Lease, RefusedError
from clique_daemon._state.reading import name_ranks
from clique_daemon._state.rejoin import WaitingRoom
from clique_proto.layout import State
from clique_proto.lease import mask_of
from clique_proto.v1.clique_pb2 import Formed, JoinReply, NotFormed


class _Arrival(NamedTuple):
    lease: Lease
    answer: Answer
    grows: bool


class Regrouping:
    """The ranks of one clique that have asked for its successor, by their old numbers."""

    def __init__(self, old: Clique, waiting_room: WaitingRoom) -> None:
        self._old = old
        self._waiting_room = waiting_room
        self._came: dict[int, _Arrival] = {}
        # Derived, so that a later daemon knows the successor when its ranks come back with it.
        digest = hashlib.sha256(old.id.to_bytes(8, "little")).digest()
        self._successor = int.from_bytes(digest[:8], "little")

    def arrive(self, rank: int, lease: Lease, answer: Answer, grows: bool) -> None:
        if rank in self._came:
            raise RefusedError(f"rank {rank} is regrouping already")
        lease.rank, lease.regrouping = rank, self
        self._came[rank] = _Arrival(lease, answer, grows)
        recorded = self._old.control.survivors()
        if rank not in recorded and rank in self._old.control.timed_out():
            why = "was left out, because its peers timed out waiting for it"
            self._refuse([rank], NotFormed.TIMEOUT, [rank], why)
        elif recorded and rank not in recorded:
            why = "came too late: the others have gone on without it"
            self._refuse([rank], NotFormed.TIMEOUT, [rank], why)
        self.review()

    def withdraw(self, lease: Lease) -> None:
        """The rank has stopped waiting. It lives and may ask again, so the others wait for it."""
        self._refuse([lease.rank], NotFormed.LOST, [lease.rank], "gave up while regrouping")

    def drop(self, rank: int) -> None:
        """The rank's lease in the old clique has ended."""
        if rank in self._came:
            self._refuse([rank], NotFormed.LOST, [rank], "left while regrouping")
        self.review()

    def review(self, *, expired: bool = False) -> None:
        """Answer those who came, if nobody is left to wait for or the time is up."""
        if not self._came:
            return
        control = self._old.control
        if recorded := control.survivors():
            self._repeat(recorded, expired)
        elif control.failure_report() is None:
            self._grow(expired)
        else:
            growing = [rank for rank, arrival in self._came.items() if arrival.grows]
            self._refuse(growing, NotFormed.LOST, [], "the clique has failed")
            awaited = set(range(control.size)) - {*self._came, *control.timed_out()}
            if expired or all(control.state(rank) != State.ACTIVE for rank in awaited):
                self._shrink()

    def _repeat(self, recorded: list[int], expired: bool) -> None:
        """The survivors are chosen, but a daemon died before it had told them all."""
        old = self._old
        if successor := old.user.cliques.get(self._successor):
            ranks = {place: rank for rank, place in enumerate(successor.places)}
            for rank in list(self._came):
                new = ranks.get(old.places[rank])
                if new is not None and successor.is_unclaimed(new):
                    successor.add_rank(new, self._came[rank].lease)
                    self._answer([rank], JoinReply(formed=successor.formed))
                else:
                    self._refuse([rank], NotFormed.LOST, [rank], "has regrouped once already")
            return
        # Any of these may have been told, and will then bring the successor back.
        state = old.control.state
        absent = [rank for rank in recorded if rank not in self._came and state(rank) != State.DEAD]
        if absent:
            if expired:
                why = "had agreed to regroup, but did not come again"
                self._refuse(self._came, NotFormed.TIMEOUT, absent, why)
        elif not old.control.newcomers():
            self._shrink()
        elif expired or self._waiting_room.is_settled():  # by when a newcomer would have, too
            old.control.record_survivors([])
            self.review(expired=expired)

    def _grow(self, expired: bool) -> None:
        """It takes every rank: one that is missing fails the old clique, as in any collective."""
        old, control = self._old, self._old.control
        absent = [rank for rank in range(control.size) if rank not in self._came]
        if gone := [rank for rank in range(control.size) if control.state(rank) != State.ACTIVE]:
            self._refuse(self._came, NotFormed.LOST, gone, "left while the clique was growing")
        elif not absent:
            self._waiting_room.review(old.user, old.name)
            newcomers = old.user.newcomers_of(old)
            if newcomers and (complaint := self._form(newcomers)):
                control.record_survivors([])
                for joiner in newcomers.values():
                    self._waiting_room.refuse(joiner, NotFormed.NO_RESOURCES, complaint)
            self._refuse(self._came, NotFormed.NO_NEWCOMERS, [], "nobody waits any more")
        elif max(map(control.step, absent)) > max(map(control.step, self._came)):
            self._refuse(self._came, NotFormed.NO_NEWCOMERS, [], "as an earlier daemon has said")
        elif expired:
            self._refuse(self._came, NotFormed.TIMEOUT, absent, "did not come")

    def _shrink(self) -> None:
        old = self._old
        for rank in [rank for rank in self._came if old.control.state(rank) != State.ACTIVE]:
            self._refuse([rank], NotFormed.LOST, [rank], "left while regrouping")
        if self._came and (complaint := self._form({})):
            self._refuse(self._came, NotFormed.NO_RESOURCES, [], complaint)

    def _form(self, newcomers: dict[int, Joiner]) -> str | None:
        """Of those who came, and these. Answers them all, or else returns what went wrong."""
        old, user = self._old, self._old.user
        if self._successor in user.cliques:
            return "its control block was overwritten"
        if excess := user.why_no_more():
            return excess
        places, processes = old.places, old.processes
        seated = {places[rank]: (each.lease, processes[rank]) for rank, each in self._came.items()}
        seated |= {place: (each.lease, each.request.process) for place, each in newcomers.items()}
        vacant = [place for place in range(old.full_size) if place not in seated]
        formed = Formed(
            clique=self._successor,
            processes=[seated[place][1] for place in sorted(seated)],
            vacant=mask_of(vacant),
            joined=mask_of(newcomers),
        )
        try:
            old.control.record_newcomers(newcomers)
            old.control.record_survivors(list(self._came))
            successor = user.found(old.name, formed, [seated[place][0] for place in sorted(seated)])
        except OSError as error:
            return str(error)
        if newcomers:
            message = f"{name_ranks(sorted(newcomers), 'place')} taken again"
            successor.tell(Kind.REJOINED, message, sorted(newcomers))
        elif formed.vacant != old.formed.vacant:
            successor.tell(Kind.VACANT, f"goes on without {name_ranks(vacant, 'place')}", vacant)
        for joiner in newcomers.values():
            self._waiting_room.leave(joiner)
            joiner.answer(JoinReply(formed=formed))
        self._waiting_room.review(user, old.name)
        self._answer(self._came, JoinReply(formed=formed))
        return None

    def _refuse(
        self, ranks: Iterable[int], cause: NotFormed.Cause, blamed: list[int], why: str
    ) -> None:
        self._answer(ranks, JoinReply(not_formed=NotFormed(cause=cause, ranks=blamed, message=why)))

    def _answer(self, ranks: Iterable[int], reply: JoinReply) -> None:
        for rank in list(ranks):
            lease, answer, _ = self._came.pop(rank)
            lease.regrouping = None
            answer(reply)
