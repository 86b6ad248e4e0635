"""A clique on the GPU takes a lost rank back. No rank is killed with GPU work in flight."""

import pytest

import gpu_tools as gpu
import harness
import reference
import rejoining
from calls import members
from rejoining import await_newcomers, grown, rejoin, without

pytestmark = pytest.mark.gpu


def use(comm, round=0):
    gpu.check_every_algorithm(comm, round)
    comm.synchronize()
    return comm


def whole(comm, place):
    with use(comm):
        x = comm.empty(5000, "float32", "cuda")
        gpu.write(x, reference.data(comm.rank, 5000))
        gpu.check(comm, comm.all_reduce(x))
        return members(comm, place), comm.joined


@pytest.mark.parametrize("kind", ["processes", "mps"])
def test_rank_0_is_killed_and_comes_back_and_queued_calls_are_not_lost(kind):
    def die_at_rest():
        gpu.cupy().cuda.Device().synchronize()
        harness.die()

    def member(comm, name):
        fewer = use(without(use(comm), 0, how=die_at_rest))
        await_newcomers(name, 0)
        queued = [gpu.mine(fewer, count) for count in gpu.COUNTS]
        gpu.keep_busy(0.05)
        for x in queued:
            fewer.all_reduce(x)
        new = fewer.grow()
        for x in queued:
            gpu.check(fewer, x)
        return whole(new, comm.rank)

    def newcomer(name, place):
        gpu.upload(reference.data(0, 1))  # its context
        return whole(rejoin(name, place, 3), place)

    with gpu.placed(kind, 4) as start:
        results = rejoining.run(3, member, [0], newcomer, ranks=start(), deaths=[0])
    assert results[1:] == [([0, 1, 2], [0])] * 3


@pytest.mark.parametrize("kind", ["processes", "mps", "threads"])
def test_ranks_leave_and_come_back_again_and_again(kind):
    def member(comm, name):
        place = comm.rank
        for round in range(4):
            victim = round % 3
            fewer = without(use(comm, round), victim, how=comm.close)
            comm = grown(use(fewer), name, victim) if fewer else rejoin(name, place, 3)
        return whole(comm, place)

    with gpu.placed(kind, 3) as start:
        assert rejoining.run(3, member, [], None, ranks=start()) == [([0, 1, 2], [0])] * 3
