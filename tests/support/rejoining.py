"""Jobs whose ranks go and come back."""

import clique_client as clique
import harness
from clique_client._bootstrap.daemon import Daemon
from clique_client._cli import monitor


def vacancies(name):
    """What `clique status` says: for each vacant place, whether a process waits for it."""
    named = (each for each in monitor.read_status(Daemon.find()).cliques if each.name == name)
    return {place.place: place.wanted for each in named for place in each.vacancies}


def await_newcomers(name, *places):
    harness.eventually(lambda: all(map(vacancies(name).get, places)), 30)


def rejoin(name, place, size, timeout=30):
    """Once the place is vacant."""
    harness.eventually(lambda: place in vacancies(name), 30)
    return clique.init(name, rank=place, size=size, timeout=timeout, rejoin=True)


def without(comm, *victims, how=harness.die):
    """The survivors' communicator, after these ranks have gone."""
    comm.barrier()
    if comm.rank in victims:
        how()
        return None
    assert isinstance(harness.caught(comm.barrier), clique.PeerLostError)
    return comm.shrink()


def grown(comm, name, *places):
    """One `grow` must be enough once the newcomers are waiting."""
    if comm.rank == 0:
        await_newcomers(name, *places)
    comm.barrier()
    new = comm.grow()
    assert new is not comm
    return new


def run(size, member, places, newcomer, *, ranks=None, deaths=(), name=None, timeout=30):
    """`member(comm, name)` on a new clique, and `newcomer(name, place)` for each of `places` on
    ranks after those. Returns the results of both."""
    name = name or clique.unique_id()

    def rank(index):
        if index >= size:
            return newcomer(name, places[index - size])
        with clique.init(name, rank=index, size=size, timeout=timeout) as comm:
            return member(comm, name)

    if ranks:
        ranks.start_raw(rank)
        return ranks.results(deaths=deaths)
    with harness.Ranks(size + len(places)) as ranks:
        ranks.start_raw(rank)
        return ranks.results(deaths=deaths)
