"""Forms a clique from some of another's ranks."""

from clique_client._calls import checks
from clique_client._calls.call import Call
from clique_client._engine.base import CommEngine, Own, Owner
from clique_proto.layout import Collective


def split(parent: CommEngine, color: object, key: object, own: Own[Owner]) -> Owner | None:
    call = Call(Collective.SPLIT)
    mine = -1 if color is None else checks.integer("color", color)
    choice = (mine, checks.integer("key", key))

    def run(number: int) -> Owner | None:
        choices = parent.share_numbers(choice)
        members = [rank for rank, (theirs, _) in enumerate(choices) if theirs == mine >= 0]
        members.sort(key=lambda rank: choices[rank][1])
        return _form(parent, call, number, members, own)

    return parent.control(call, run)


def split_strided(
    parent: CommEngine, start: object, stride: object, size: object, own: Own[Owner]
) -> Owner | None:
    call = Call(Collective.SPLIT_STRIDED)
    triplet = tuple(map(checks.integer, ("start", "stride", "size"), (start, stride, size)))
    members = strided_ranks(triplet[0], triplet[1], triplet[2], parent.size)

    def run(number: int) -> Owner | None:
        triplets = parent.share_numbers(triplet)
        for rank, theirs in enumerate(triplets):
            if theirs != triplets[0]:
                text = f"rank 0 gave {triplets[0]}, but rank {rank} gave {theirs}"
                parent.mismatch(call, number, rank, text)
        return _form(parent, call, number, members, own)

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


def _form(
    parent: CommEngine, call: Call, number: int, members: list[int], own: Own[Owner]
) -> Owner | None:
    """Ends with an exchange among all of the parent's ranks. So what goes wrong while teams form
    fails the parent, on every rank."""
    team = None
    try:
        if parent.rank in members:
            team = parent.join_team(call, number, members, own)
        parent.share_numbers([0])
    except BaseException:
        if team:
            team.close()
        raise
    return team
