"""Forms a clique from some of another's ranks."""

import struct
from typing import Protocol, TypeVar

from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.session import Session
from clique_client._calls import checks
from clique_client._calls.call import Call
from clique_client._core.errors import AbortedError, CollectiveTimeoutError, PeerLostError
from clique_client._engine import forming
from clique_client._engine.dispatcher import Dispatcher
from clique_client._engine.forming import Own
from clique_kernels._host import Halted
from clique_proto.layout import Collective, Failure

_COLOR_AND_KEY = struct.Struct("qq")
_TRIPLET = struct.Struct("qqq")


class _Team(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Team)


def split(parent: Dispatcher, color: object, key: object, own: Own[T]) -> T | None:
    parent.check()
    call = Call(Collective.SPLIT)
    mine = -1 if color is None else checks.integer("color", color)
    message = _COLOR_AND_KEY.pack(mine, checks.integer("key", key))

    def run(number: int) -> T | None:
        choices = [_COLOR_AND_KEY.unpack(raw) for raw in parent.session.exchange(message)]
        members = [rank for rank, (theirs, _) in enumerate(choices) if theirs == mine >= 0]
        members.sort(key=lambda rank: choices[rank][1])
        return _form(parent.session, call, number, members, own)

    return parent.control(call, run)


def split_strided(
    parent: Dispatcher, start: object, stride: object, size: object, own: Own[T]
) -> T | None:
    parent.check()
    session, call = parent.session, Call(Collective.SPLIT_STRIDED)
    triplet = tuple(map(checks.integer, ("start", "stride", "size"), (start, stride, size)))
    members = strided_ranks(triplet[0], triplet[1], triplet[2], session.size)

    def run(number: int) -> T | None:
        triplets = [_TRIPLET.unpack(raw) for raw in session.exchange(_TRIPLET.pack(*triplet))]
        for rank, theirs in enumerate(triplets):
            if theirs != triplets[0]:
                text = f"rank 0 gave {triplets[0]}, but rank {rank} gave {theirs}"
                session.member.fail(Failure.MISMATCH, 1 << rank, call.signature(number), text)
                raise Halted
        return _form(session, call, number, members, own)

    return parent.control(call, run)


def strided_ranks(start: int, stride: int, size: int, parent_size: int) -> list[int]:
    if size < 1:
        raise ValueError(f"a team's size must be at least 1, got {size}")
    if stride == 0 and size > 1:
        raise ValueError("stride 0 would name one rank twice")
    last = start + stride * (size - 1)
    if not (0 <= start < parent_size and 0 <= last < parent_size):
        raise ValueError(
            f"start {start}, stride {stride} and size {size} leave the range of ranks, "
            f"0 to {parent_size - 1}"
        )
    return [start + stride * index for index in range(size)]


def _form(parent: Session, call: Call, number: int, members: list[int], own: Own[T]) -> T | None:
    """Ends with a step of the parent's. So what goes wrong while teams form fails the parent, on
    every rank, and names ranks by their numbers there."""
    team = None
    try:
        if parent.rank in members:
            team = _join(parent, call, number, members, own)
        parent.exchange(b"")
    except BaseException:
        if team:
            team.close()
        raise
    return team


def _join(parent: Session, call: Call, number: int, members: list[int], own: Own[T]) -> T:
    name = f"team {members[0]} of call {number} of {parent.clique:016x}".encode()
    place = Place(name, members.index(parent.rank), len(members))
    daemon = parent.membership.lease.daemon
    try:
        return forming.join_clique(own, place, parent.timeout, parent.check, daemon)
    except CollectiveTimeoutError as error:
        culprits = sum(1 << members[rank] for rank in error.ranks)
        parent.member.fail(Failure.TIMEOUT, culprits, call.signature(number), "")
        raise Halted from None
    except (PeerLostError, AbortedError):
        parent.exchange(b"")  # the culprit will not come
        raise
