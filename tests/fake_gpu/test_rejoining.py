"""A clique that grows on the GPU loses no queued call, and gives back what the old one held."""

import gc
import threading

import pytest

import clique_client as clique
import harness
import reference
import rejoining
import stand_in
from calls import members
from harness import caught, eventually, holdings
from rejoining import await_newcomers, grown, rejoin, without
from stand_in_tools import check, mine


def on_the_stand_in(size, member, places=(), newcomer=None, threads=1, deaths=()):
    with harness.Ranks(size + len(places), threads=threads) as ranks:
        ranks.start_raw(stand_in.install)
        ranks.results()
        return rejoining.run(size, member, places, newcomer, ranks=ranks, deaths=deaths)


def use(comm, round=0):
    check(comm, comm.all_reduce(mine(comm, None, round)), round)
    return comm


def whole(comm, place):
    with use(comm):
        return members(comm, place), comm.joined


def test_rank_0_which_works_for_all_is_killed_and_comes_back():
    def member(comm, name):
        fewer = use(without(use(comm), 0))
        await_newcomers(name, 0)
        queued = [fewer.all_reduce(mine(fewer, None, round)) for round in range(3)]
        new = fewer.grow()
        for round, x in enumerate(queued):
            want = reference.expected(2, x.host.size, round=round)
            reference.assert_same_bits(x.host, want)
        return whole(new, comm.rank)

    results = on_the_stand_in(3, member, [0], lambda n, p: whole(rejoin(n, p, 3), p), deaths=[0])
    assert results[1:] == [([0, 1, 2], [0])] * 3


def test_failure_of_a_queued_call_is_raised_by_grow_and_the_newcomer_waits_on():
    def member(comm, name):
        if not (fewer := without(use(comm), 2, how=comm.close)):
            return whole(rejoin(name, 2, 3), 2)
        await_newcomers(name, 2)
        stream = stand_in.GPU.create_stream()
        use(fewer).all_reduce(mine(fewer, stream, count=10 + fewer.rank))
        assert isinstance(caught(fewer.grow), clique.MismatchError)
        return whole(fewer.shrink().grow(), comm.rank)

    assert on_the_stand_in(3, member) == [([0, 1, 2], [2])] * 3


@pytest.mark.parametrize("threads", [1, 3])
def test_again_and_again_leaves_nothing_behind(threads):
    def held():
        return len(holdings()), threading.active_count()

    def member(comm, name):
        gc.disable()  # in a large process, full collections are rare
        place, first = comm.rank, use(comm)
        first.barrier()
        before = held()
        for round in range(6):
            victim = round % 3
            fewer = without(comm, victim, how=comm.close)
            comm = grown(use(fewer), name, victim) if fewer else rejoin(name, place, 3)
            use(comm, round)
        eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 20)
        comm.barrier()
        return whole(comm, place)

    assert on_the_stand_in(3, member, threads=threads) == [([0, 1, 2], [2])] * 3
