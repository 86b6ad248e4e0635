"""The rules of `shrink`: who goes on after a failure.

A failed clique has at most one successor. The choice of survivors is written to the old control
block before anybody hears of it, so it binds later daemons too.
"""

import hashlib
from collections.abc import Iterable

from clique_daemon._state.model import Answer, Clique, Lease, RefusedError
from clique_proto.layout import Failure, State, ranks_in
from clique_proto.v1.clique_pb2 import Formed, JoinReply, NotFormed


class Regrouping:
    """The ranks of one failed clique that have asked to go on, by their old numbers."""

    def __init__(self, old: Clique) -> None:
        self._old = old
        self._came: dict[int, tuple[Lease, Answer]] = {}
        # Derived, so that a later daemon knows the successor when its ranks come back with it.
        digest = hashlib.sha256(old.id.to_bytes(8, "little")).digest()
        self._successor = int.from_bytes(digest[:8], "little")
        failure_report = old.control.failure_report()
        timed_out = failure_report is not None and failure_report.kind == Failure.TIMEOUT
        self._culprits = ranks_in(failure_report.ranks) if failure_report and timed_out else ()

    def arrive(self, rank: int, lease: Lease, answer: Answer) -> None:
        if rank in self._came:
            raise RefusedError(f"rank {rank} is regrouping already")
        lease.rank, lease.regrouping = rank, self
        self._came[rank] = (lease, answer)
        recorded = self._old.control.survivors()
        if rank in self._culprits:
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
            return
        absent = (r for r in range(control.size) if r not in self._came and r not in self._culprits)
        if expired or all(control.state(rank) != State.ACTIVE for rank in absent):
            self._form()

    def _repeat(self, recorded: list[int], expired: bool) -> None:
        """The survivors are chosen, but a daemon died before it had told them all."""
        if successor := self._old.user.cliques.get(self._successor):
            for rank in list(self._came):
                fits = rank in recorded and len(recorded) == successor.control.size
                if fits and successor.is_vacant(recorded.index(rank)):
                    successor.add_rank(recorded.index(rank), self._came[rank][0])
                    self._answer([rank], _formed(successor, recorded))
                else:
                    self._refuse([rank], NotFormed.LOST, [rank], "has regrouped once already")
            return
        # Any of these may have been told, and will then bring the successor back.
        state = self._old.control.state
        absent = [rank for rank in recorded if rank not in self._came and state(rank) != State.DEAD]
        if not absent:
            self._form()
        elif expired:
            why = "had agreed to regroup, but did not come again"
            self._refuse(self._came, NotFormed.TIMEOUT, absent, why)

    def _form(self) -> None:
        old = self._old
        for rank in [rank for rank in self._came if old.control.state(rank) != State.ACTIVE]:
            self._refuse([rank], NotFormed.LOST, [rank], "left while regrouping")
        if not (survivors := sorted(self._came)):
            return
        if self._successor in old.user.cliques:
            self._refuse(survivors, NotFormed.MISMATCH, [], "its control block was overwritten")
            return
        if excess := old.user.why_no_more():
            self._refuse(survivors, NotFormed.NO_RESOURCES, [], excess)
            return
        processes = [old.processes[rank] for rank in survivors]
        leases = [self._came[rank][0] for rank in survivors]
        try:
            old.control.record_survivors(survivors)
            successor = old.user.found(self._successor, old.name, processes, leases)
        except OSError as error:
            self._refuse(survivors, NotFormed.NO_RESOURCES, [], str(error))
            return
        self._answer(survivors, _formed(successor, survivors))

    def _refuse(
        self, ranks: Iterable[int], cause: NotFormed.Cause, blamed: list[int], why: str
    ) -> None:
        self._answer(ranks, JoinReply(not_formed=NotFormed(cause=cause, ranks=blamed, message=why)))

    def _answer(self, ranks: Iterable[int], reply: JoinReply) -> None:
        for rank in list(ranks):
            lease, answer = self._came.pop(rank)
            lease.regrouping = None
            answer(reply)


def _formed(successor: Clique, survivors: list[int]) -> JoinReply:
    formed = Formed(clique=successor.id, processes=successor.processes, survivors=survivors)
    return JoinReply(formed=formed)
