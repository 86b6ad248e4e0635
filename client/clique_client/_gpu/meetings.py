"""The ways in which ranks' streams meet before and after `move`.

When `enter` has run, every rank's arrays are ready. When `leave` has, no peer uses them any more.
"""

from collections.abc import Sequence
from typing import Protocol

from clique_client._gpu.plan import Meet, Placement
from clique_client._runtime.base import Runtime
from clique_client._session import Session
from clique_kernels.launch import Kernels, Meeting
from clique_proto.layout import RankBlock, rank_offset


class Rendezvous(Protocol):
    def enter(self, meeting: Meeting, stream: int) -> None: ...
    def leave(self, meeting: Meeting, stream: int) -> None: ...


class Queue(Protocol):
    """The part of a runtime that processes need to meet."""

    def common_kernels(self) -> Kernels: ...
    def write_word(self, stream: int, address: int, value: int) -> None: ...
    def wait_for_any_bit(self, stream: int, address: int) -> None: ...


class Spin:
    """One block of each rank spins, and the work between may have the whole GPU."""

    def __init__(self, runtime: Queue) -> None:
        self._kernels = runtime.common_kernels()

    def enter(self, meeting: Meeting, stream: int) -> None:
        self._kernels.attend("meet", meeting, 0, stream)

    leave = enter


class Gates:
    """Streams wait on words in the control block, and rank 0 works for all.

    The first rank of each group goes to the gates for the whole group.
    """

    def __init__(self, runtime: Queue, groups: Sequence[Sequence[int]], rank: int) -> None:
        self._runtime = runtime
        self._kernels = runtime.common_kernels()
        self._own = next(group for group in groups if rank in group)
        self._others = groups[1:]
        self._at_gates = sum(1 << group[0] for group in self._others)

    def enter(self, meeting: Meeting, stream: int) -> None:
        runtime = self._runtime
        if self._others:
            for rank in self._own:
                runtime.write_word(stream, _arrive(meeting, rank), meeting.ticket)
        if meeting.rank == 0:
            for group in self._others:
                runtime.wait_for_any_bit(stream, _arrive(meeting, group[-1]))
            self._kernels.attend("admit", meeting, self._at_gates, stream)

    def leave(self, meeting: Meeting, stream: int) -> None:
        if meeting.rank != 0:
            gate = meeting.control + rank_offset(meeting.rank) + RankBlock.release.offset
            self._runtime.wait_for_any_bit(stream, gate)
            self._runtime.write_word(stream, gate, 0)
        elif self._others:
            self._kernels.attend("dismiss", meeting, self._at_gates, stream)


class Events:
    """Threads of one process may share a stream, where one that waited would block the other.
    So they meet on the host, and the first of them queues everything, ordered by events."""

    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        group: Sequence[int],
        events: Sequence[int],
        between_groups: Rendezvous,
    ) -> None:
        self._session = session
        self._runtime = runtime
        self._leads = session.rank == group[0]
        self._own_event = events[session.rank]
        self._followers = [events[rank] for rank in group[1:]]
        self._between_groups = between_groups

    def enter(self, meeting: Meeting, stream: int) -> None:
        if not self._leads:
            self._runtime.record(self._own_event, stream)
        self._session.member.exchange(b"")
        if self._leads:
            for event in self._followers:
                self._runtime.wait(stream, event)
            self._between_groups.enter(meeting, stream)

    def leave(self, meeting: Meeting, stream: int) -> None:
        if self._leads:
            self._between_groups.leave(meeting, stream)
            for event in self._followers:
                self._runtime.record(event, stream)
        self._session.member.exchange(b"")
        if not self._leads:
            self._runtime.wait(stream, self._own_event)


def _arrive(meeting: Meeting, rank: int) -> int:
    return meeting.control + rank_offset(rank) + RankBlock.arrive.offset


def on_the_device(runtime: Queue, placement: Placement, rank: int, captured: bool) -> Rendezvous:
    """Where the host takes no part: in a graph, or among ranks that each have a context."""
    if placement.meet(captured)[0] is Meet.SPIN:
        return Spin(runtime)
    return Gates(runtime, [[each] for each in range(len(placement.seats))], rank)


def choose(
    session: Session,
    runtime: Runtime,
    placement: Placement,
    events: Sequence[int],
    captured: bool,
) -> Rendezvous:
    """`events` has one event of each rank's."""
    if captured or len(placement.groups) == session.size:
        return on_the_device(runtime, placement, session.rank, captured)
    gates = Gates(runtime, placement.groups, session.rank)
    group = next(group for group in placement.groups if session.rank in group)
    return Events(session, runtime, group, events, gates)
