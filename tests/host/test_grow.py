"""A process takes the place of a rank that has gone, and the clique is whole again."""

import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import calls
import clique_client as clique
import rejoining
from calls import blamed, check_all, members
from clique_client._core import process_state
from clique_client._engine import growth
from clique_client._engine.dispatcher import Dispatcher
from clique_client._shm.engine import HostEngine
from harness import Died, Ranks, caught, die, eventually, holdings
from rejoining import await_newcomers, grown, rejoin, vacancies, without


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as ranks:
        yield ranks


def describe(comm, place):
    """Tries the communicator, and gives its ranks' places and its newcomers."""
    with comm:
        check_all(comm, 3000)
        places = members(comm, place)
        assert places[comm.rank] == place and comm.grow() is comm
        return places, comm.joined


def comes_back(size):
    return lambda name, place: describe(rejoin(name, place, size), place)


def recovered(comm, size):
    """As a program would. Gives the whole clique, and the errors on the way to it."""
    errors = []
    while True:
        try:
            comm.barrier()
            if comm.size == size:
                return comm, errors
            comm = comm.grow()
            time.sleep(0.002)
        except (clique.PeerLostError, clique.CollectiveTimeoutError) as error:
            errors.append((type(error), error.ranks))
            comm = comm.shrink()


def test_with_nobody_waiting_it_is_one_call_that_changes_nothing(ranks):
    def member(comm):
        with comm.split(0) as team:
            assert team.grow() is team
        before = comm.stats()["calls"]
        assert comm.grow() is comm and comm.joined == []
        assert comm.stats()["calls"] == before + 1
        assert isinstance(caught(comm.grow, 1), TypeError)
        check_all(comm)
        comm.barrier()
        return caught(comm.grow if comm.rank else comm.barrier)

    for error in ranks.run(member):
        assert isinstance(error, clique.MismatchError) and "grow(cpu)" in str(error)


@pytest.mark.parametrize("victims", [[0], [3], [0, 2], [0, 1, 3]], ids=str)
def test_killed_ranks_come_back_in_their_original_order(victims):
    def member(comm, name):
        fewer = without(comm, *victims)
        fewer.timeout = 29
        new = grown(fewer, name, *victims)
        assert new.timeout == 29 and fewer.joined == []
        for call in (fewer.barrier, fewer.grow, fewer.shrink):
            assert str(caught(call)) == "the communicator is closed"
        return describe(new, comm.rank)

    results = rejoining.run(4, member, victims, comes_back(4), deaths=victims)
    alive = [result for result in results if not isinstance(result, Died)]
    assert alive == [([0, 1, 2, 3], victims)] * 4


def test_places_are_filled_one_at_a_time_and_joined_gives_ranks_in_the_new_clique(ranks, tmp_path):
    second = tmp_path / "second"

    def member(comm, name):
        place = comm.rank
        if fewer := without(comm, 0, 1, how=comm.close):
            two = grown(fewer, name, 1)
        elif place == 1:
            two = rejoin(name, 1, 4)
        else:
            eventually(lambda: vacancies(name) == {0: False} and second.exists())
            return describe(rejoin(name, 0, 4), 0)
        assert (members(two, place), two.joined) == ([1, 2, 3], [0])
        second.touch()
        return describe(grown(two, name, 0), place)

    assert rejoining.run(4, member, [], None, ranks=ranks) == [([0, 1, 2, 3], [0])] * 4


def test_newcomer_may_ask_before_the_survivors_have_shrunk(ranks):
    def member(comm, name):
        comm.barrier()
        if comm.rank == 1:
            return comm.close()
        caught(comm.barrier)
        await_newcomers(name, 1)
        return describe(comm.shrink().grow(), comm.rank)

    results = rejoining.run(3, member, [1], comes_back(3), ranks=ranks)
    assert results.pop(1) is None and results == [([0, 1, 2], [1])] * 3


def test_wrong_requests_get_clear_errors_and_harm_nobody(ranks, tmp_path):
    done = tmp_path / "done"

    def member(comm, name):
        if not (fewer := without(comm, 1, how=comm.close)):
            return None
        while fewer.all_reduce(np.array([not done.exists()]), "max")[0]:
            assert fewer.grow() is fewer
            time.sleep(0.01)
        return describe(fewer, comm.rank)

    def stranger(name, _):
        eventually(lambda: vacancies(name))
        asked = [(name, 0, 3), (name, 1, 2), (name, 1, 4), ("another", 1, 3)]
        errors = [
            caught(clique.init, name, rank=rank, size=size, timeout=0.05, rejoin=True)
            for name, rank, size in asked
        ]
        errors.append(caught(clique.init, name, rank=2, size=3, rejoin=True))  # long before 600 s
        errors.append(caught(clique.init, name, rank=1, size=3, rejoin=1))
        done.touch()
        return [(type(error), str(error).partition("': ")[2] or str(error)) for error in errors]

    *results, errors = rejoining.run(3, member, [1], stranger, ranks=ranks)
    assert results == [([0, 2], []), None, ([0, 2], [])]
    assert errors == [
        (clique.MismatchError, "place 0 is taken: its rank is alive, and has not been left out"),
        (clique.MismatchError, "it began with 3 ranks, but size is 2"),
        (clique.MismatchError, "it began with 3 ranks, but size is 4"),
        (clique.DaemonError, "this user has no running clique of that name"),
        (clique.MismatchError, "place 2 is taken: its rank is alive, and has not been left out"),
        (TypeError, "rejoin must be True or False, got 1"),
    ]


@pytest.mark.parametrize("how", ["timeout", "Ctrl-C"])
def test_newcomer_that_has_given_up_is_not_taken_in(ranks, how, tmp_path):
    done = tmp_path / "done"

    def member(comm, name):
        if fewer := without(comm, 1, how=comm.close):
            eventually(lambda: done.exists() and vacancies(name) == {1: False})
            assert fewer.grow() is fewer
            return describe(fewer, comm.rank)

    def interrupt(name):
        await_newcomers(name, 1)
        os.kill(os.getpid(), signal.SIGINT)

    def newcomer(name, place):
        if how == "Ctrl-C":
            threading.Thread(target=interrupt, args=[name]).start()
        error = caught(rejoin, name, place, 3, 0.1 if how == "timeout" else 30)
        done.touch()
        return error

    *results, error = rejoining.run(3, member, [1], newcomer, ranks=ranks)
    assert results == [([0, 2], []), None, ([0, 2], [])]
    if how == "timeout":
        assert error.ranks == [0, 2] and "did not call grow within 0.1 s" in str(error)
    else:
        assert isinstance(error, KeyboardInterrupt)


def test_newcomer_that_dies_as_the_ranks_ask_for_it_costs_nothing(tmp_path):
    pid = tmp_path / "pid"

    def member(comm, name):
        def kill_it():
            if comm.rank == 0:
                os.kill(int(pid.read_text()), signal.SIGKILL)
            eventually(lambda: vacancies(name) == {1: False})

        fewer = without(comm, 1)
        await_newcomers(name, 1)
        calls.before_next(growth, "regroup", kill_it)
        assert fewer.grow() is fewer
        return describe(fewer, comm.rank)

    def newcomer(name, place):
        pid.write_text(str(os.getpid()))
        rejoin(name, place, 3)

    assert rejoining.run(3, member, [1], newcomer, deaths=[1, 3])[0:3:2] == [([0, 2], [])] * 2


def test_newcomer_that_dies_half_way_fails_the_new_communicator():
    def member(comm, name):
        new = grown(without(comm, 1), name, 1)
        assert new.joined == [1] and blamed([caught(new.barrier)]) == (clique.PeerLostError, 1)
        return describe(new.shrink(), comm.rank)

    def newcomer(name, place):
        calls.before_next(Dispatcher, "start", die)
        rejoin(name, place, 3)

    assert rejoining.run(3, member, [1], newcomer, deaths=[1, 3])[0:3:2] == [([0, 2], [])] * 2


def test_newcomer_that_stalls_half_way_is_named_and_then_asks_again(ranks, tmp_path):
    shrunk = tmp_path / "shrunk"

    def member(comm, name):
        if not (fewer := without(comm, 1, how=comm.close)):
            return None
        await_newcomers(name, 1)
        calls.before_next(HostEngine, "__init__", lose_patience)
        new = grown(fewer, name, 1)
        assert blamed([caught(new.barrier)]) == (clique.CollectiveTimeoutError, 1)
        new.timeout = 30
        fewer = new.shrink()
        shrunk.touch()
        return describe(grown(fewer, name, 1), comm.rank)

    def lose_patience():
        (tmp_path / str(os.getpid())).touch()
        eventually(lambda: len(list(tmp_path.iterdir())) >= 2)
        for dispatcher in list(process_state.present):
            dispatcher.set_timeout(0.5)

    def newcomer(name, place):
        calls.before_next(Dispatcher, "start", lambda: eventually(shrunk.exists))
        return describe(rejoin(name, place, 3), place)

    results = rejoining.run(3, member, [1], newcomer, ranks=ranks)
    assert results.pop(1) is None and results == [([0, 1, 2], [1])] * 3


@pytest.mark.parametrize("when", ["regroup", "Session", "start"])
def test_survivor_that_dies_half_way_costs_one_error_and_the_newcomer_none(when):
    def member(comm, name):
        fewer = without(comm, 3)
        if comm.rank == 0:
            calls.before_next(Dispatcher if when == "start" else growth, when, die)
        new, errors = recovered(fewer, 4)
        return describe(new, comm.rank)[0], errors

    def newcomer(name, place):
        new, errors = recovered(rejoin(name, place, 4), 4)
        return describe(new, place)[0], errors

    results = rejoining.run(4, member, [3, 0], newcomer, deaths=[0, 3])
    assert results[1:3] == [([0, 1, 2, 3], [(clique.PeerLostError, [0])])] * 2
    assert results[4:] == [([0, 1, 2, 3], [])] * 2


def test_survivor_that_stalls_half_way_is_named_and_left_out(ranks, tmp_path):
    done = tmp_path / "done"

    def member(comm, name):
        if not (fewer := without(comm, 1, how=comm.close)):
            return None
        await_newcomers(name, 1)
        if comm.rank == 0:
            calls.before_next(growth, "regroup", lambda: eventually(done.exists))
            return caught(fewer.grow), caught(fewer.shrink)
        calls.before_next(
            Dispatcher, "raise_what_has_failed", lambda: setattr(fewer, "timeout", 0.2)
        )
        error = caught(fewer.grow)
        assert "rank 0 did not arrive at call" in str(error) and "grow" in str(error)
        fewer.timeout = 30
        new = fewer.shrink().grow()
        done.touch()
        return describe(new, comm.rank)

    errors, _, *results = rejoining.run(3, member, [1], comes_back(3), ranks=ranks)
    assert blamed(errors) == (clique.CollectiveTimeoutError, 0)
    assert results == [([1, 2], [0])] * 2


def test_stopped_rank_cannot_come_back_by_waking(ranks, tmp_path):
    woke = tmp_path / "woke"

    def member(comm, name):
        stopped = psutil.Process(members(comm, os.getpid())[1])
        if comm.rank == 1:
            stopped.suspend()
            errors = [caught(call) for call in (comm.grow, comm.barrier, comm.shrink)]
            errors.append(caught(clique.init, name, rank=1, size=3, timeout=0.05, rejoin=True))
            woke.touch()
            return errors
        eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
        comm.send(b"x", 2) if comm.rank == 0 else comm.recv(bytearray(1), 0)
        comm.timeout = 0.5 if comm.rank == 2 else 30
        assert caught(comm.grow).ranks == [1]
        comm.timeout = 30
        new = grown(comm.shrink(), name, 1)
        stopped.resume()
        eventually(woke.exists)
        return describe(new, comm.rank)

    results = rejoining.run(3, member, [1], comes_back(3), ranks=ranks)
    *errors, taken = results.pop(1)
    assert blamed(errors) == (clique.CollectiveTimeoutError, 1) and "is taken" in str(taken)
    assert results == [([0, 1, 2], [1])] * 3


def test_rank_that_is_interrupted_half_way_can_shrink(ranks, tmp_path):
    landed = tmp_path / "landed"

    def ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)
        eventually(landed.exists)

    def member(comm, name):
        if not (fewer := without(comm, 1, how=comm.close)):
            return None
        if comm.rank == 0:
            calls.before_next(Dispatcher, "start", ctrl_c)
            assert isinstance(caught(grown, fewer, name, 1), KeyboardInterrupt)
            landed.touch()
            return describe(fewer.shrink(), 0)
        return told(grown(fewer, name, 1), comm.rank)

    def told(comm, place):
        assert "rank 0 aborted the clique: it called shrink" in str(caught(comm.barrier))
        return describe(comm.shrink(), place)

    results = rejoining.run(3, member, [1], lambda n, p: told(rejoin(n, p, 3), p), ranks=ranks)
    assert results.pop(1) is None and results == [([0, 1, 2], [])] * 3


def test_queued_calls_end_before_the_clique_grows(ranks):
    def member(comm, name):
        if not (fewer := without(comm, 1, how=comm.close)):
            return None
        await_newcomers(name, 1)
        works = [calls.plain(fewer, "all_reduce", 50_000, round=r, async_op=True) for r in range(4)]
        new = fewer.grow()
        for round, work in enumerate(works):
            calls.verify(fewer, "all_reduce", work.wait(), 50_000, round=round)
        return describe(new, comm.rank)

    assert rejoining.run(3, member, [1], comes_back(3), ranks=ranks)[3] == ([0, 1, 2], [1])


@pytest.mark.parametrize("threads", [1, 3])
def test_again_and_again_leaves_nothing_behind(threads):
    def member(comm, name):
        place, kept = comm.rank, []
        for round in range(9):
            victim = round % 3
            kept.append(comm)
            fewer = without(comm, victim, how=comm.close)
            comm = grown(fewer, name, victim) if fewer else rejoin(name, place, 3)
            assert (members(comm, place), comm.joined) == ([0, 1, 2], [victim])
            if round == 2:
                before = len(holdings()), threading.active_count()
                comm.barrier()
        eventually(lambda: len(holdings()) <= before[0] and threading.active_count() <= before[1])
        return describe(comm, place)

    with Ranks(3, threads=threads) as ranks:
        assert rejoining.run(3, member, [], None, ranks=ranks) == [([0, 1, 2], [2])] * 3
