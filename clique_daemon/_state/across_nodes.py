"""The places of a clique across nodes. The daemon only shows them, as a rank reports them."""

import time
from collections.abc import Iterator

from clique_daemon._state.events import Kind
from clique_daemon._state.model import Clique, RefusedError
from clique_daemon._state.reading import name_ranks
from clique_proto.layout import MAX_RANKS
from clique_proto.lease import printable
from clique_proto.v1.lease_pb2 import Places
from clique_proto.v1.status_pb2 import Vacancy


def check(places: Places, size: int) -> None:
    if len(places.held) != size:
        raise RefusedError(f"{size} ranks cannot hold {len(places.held)} places")
    if max(len(places.vacant), len(places.joined), len(places.wanted)) > MAX_RANKS:
        raise RefusedError(f"a list of places may have at most {MAX_RANKS}")


def record(clique: Clique, places: Places) -> None:
    clique.across = places
    clique.wanted_since = {
        wish: clique.wanted_since.get(wish, time.monotonic()) for wish in places.wanted.items()
    }


def update(clique: Clique, places: Places) -> None:
    """Also tells the listeners what is new."""
    check(places, clique.control.size)
    is_first, before = clique.across is None, clique.wanted_since.keys()
    record(clique, places)
    after = clique.wanted_since.keys()
    if is_first and (joined := list(places.joined)):
        clique.tell(Kind.REJOINED, f"{name_ranks(joined, 'place')} taken again", joined)
    elif is_first and (vacant := list(places.vacant)):
        clique.tell(Kind.VACANT, f"goes on without {name_ranks(vacant, 'place')}", vacant)
    for kind, wishes, what in (
        (Kind.NOT_REJOINED, before - after, "no longer waits"),
        (Kind.REJOINING, after - before, "waits"),
    ):
        for place, address in sorted(wishes):
            who = f"a process at {printable(address.encode())}"
            clique.tell(kind, f"{who} {what} for place {place}", [place])


def vacancies(clique: Clique, places: Places) -> Iterator[Vacancy]:
    for place in clique.vacancies():
        if (address := places.wanted.get(place)) is None:
            yield Vacancy(place=place)
        else:
            seconds = time.monotonic() - clique.wanted_since[place, address]
            shown = printable(address.encode())
            yield Vacancy(place=place, wanted=True, waiting_seconds=seconds, address=shown)
