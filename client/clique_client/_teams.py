"""Forms a clique from some of another's ranks."""

import struct
from collections.abc import Sequence

from clique_client import _checks
from clique_client._calls import Call
from clique_client._dispatcher import Dispatcher
from clique_client._errors import PeerLostError
from clique_client._session import Session
from clique_client._setup.join import join
from clique_client._setup.launcher import Place
from clique_kernels._host import Halted
from clique_proto.layout import Collective, Failure

_COLOR_AND_KEY = struct.Struct("qq")
_TRIPLET = struct.Struct("qqq")


def split(parent: Dispatcher, color: object, key: object) -> Session | None:
    with parent.refusing():
        own = -1 if color is None else _checks.integer("color", color)
        message = _COLOR_AND_KEY.pack(own, _checks.integer("key", key))

    def run(number: int) -> Session | None:
        choices = [_COLOR_AND_KEY.unpack(raw) for raw in parent.session.exchange(message)]
        members = [rank for rank, (theirs, _) in enumerate(choices) if theirs == own >= 0]
        return _form(parent.session, number, sorted(members, key=lambda rank: choices[rank][1]))

    return parent.control(Call(Collective.SPLIT), run)


def split_strided(
    parent: Dispatcher, start: object, stride: object, size: object
) -> Session | None:
    session, call = parent.session, Call(Collective.SPLIT_STRIDED)
    with parent.refusing():
        names = ("start", "stride", "size")
        triplet = tuple(map(_checks.integer, names, (start, stride, size)))
        members = strided_ranks(triplet[0], triplet[1], triplet[2], session.size)

    def run(number: int) -> Session | None:
        triplets = [_TRIPLET.unpack(raw) for raw in session.exchange(_TRIPLET.pack(*triplet))]
        for rank, theirs in enumerate(triplets):
            if theirs != triplets[0]:
                text = f"rank 0 gave {triplets[0]}, but rank {rank} gave {theirs}"
                session.member.fail(Failure.MISMATCH, 1 << rank, call.signature(number), text)
                raise Halted
        return _form(session, number, members)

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


def _form(parent: Session, number: int, members: Sequence[int]) -> Session | None:
    """Ends with a step of the parent's, so that a death while teams form fails every rank."""
    team = None
    if parent.rank in members:
        name = f"team {members[0]} of call {number} of {parent.clique:016x}".encode()
        place = Place(name, members.index(parent.rank), len(members))
        try:
            team = Session(join(place, parent.timeout, parent.check), place.rank, parent.timeout)
        except PeerLostError:
            parent.exchange(b"")  # fails, and names the rank by its number in the parent
            raise
    try:
        parent.exchange(b"")
    except BaseException:
        if team:
            team.leave()
        raise
    return team
