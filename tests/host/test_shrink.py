"""After a failure the survivors regroup, and all get the same new communicator."""

import os
import threading
import time

import numpy as np
import psutil
import pytest

import calls
import clique_client as clique
from calls import blamed, check_all, members
from clique_client._core import process_state
from clique_client._engine.dispatcher import Dispatcher
from harness import caught, die, eventually, holdings
from reference import assert_same_bits, data, expected


@pytest.fixture(scope="module")
def ranks(Ranks):
    with Ranks(3) as ranks:
        yield ranks


def survivors(comm):
    """Shrinks, tries the result, and gives its ranks' old numbers."""
    with comm.shrink() as new:
        names = members(new, comm.rank)
        assert names[new.rank] == comm.rank and new.timeout == comm.timeout
        check_all(new, 3000)
        return names


def until_it_fails(comm):
    while True:
        calls.check_all(comm, 20_000)


def test_ranks_die_one_after_another_starting_with_rank_0(run):
    def member(comm):
        name, history = comm.rank, []
        for victim in (0, 2, 3):
            names = members(comm, name)
            if name == victim:
                threading.Timer(0.02, die).start()
            error = caught(until_it_fails, comm)
            assert blamed([error]) == (clique.PeerLostError, names.index(victim))
            old, comm = comm, comm.shrink()
            assert old.shrink() is comm and repr(caught(old.barrier)) == repr(error)
            history.append(members(comm, name))
        with comm:
            check_all(comm)
        return history

    assert run(4, member, deaths=[0, 2, 3])[1] == [[1, 2, 3], [1, 3], [1]]


@pytest.mark.parametrize("cause", ["abort", "mismatch", "nothing"])
def test_all_ranks_go_on_if_none_is_lost(ranks, cause):
    def member(comm):
        stale = comm.send(data(9, 3000), (comm.rank + 1) % 3, async_op=True)
        stale.wait()  # the new communicator must not deliver it
        comm.barrier()
        if cause == "abort" and comm.rank == 1:
            comm.abort()
        if cause != "nothing":
            caught(comm.all_reduce, np.zeros(comm.rank + 1))
        return survivors(comm)

    assert ranks.run(member) == [[0, 1, 2]] * 3


def test_shrink_on_one_rank_ends_the_calls_of_the_others(ranks):
    def member(comm):
        if comm.rank:
            assert "rank 0 aborted the clique: it called shrink" in str(caught(comm.barrier))
        return survivors(comm)

    assert ranks.run(member) == [[0, 1, 2]] * 3


def test_rank_that_has_closed_is_left_out_and_cannot_shrink(ranks):
    def member(comm):
        if comm.rank == 1:
            comm.close()
            return str(caught(comm.shrink))
        caught(comm.barrier)
        return survivors(comm)

    assert ranks.run(member) == [[0, 2], "the communicator is closed", [0, 2]]


@pytest.mark.parametrize("waiting_in", ["barrier", "recv"])
def test_stopped_rank_is_left_out_and_told_so_when_it_wakes(ranks, waiting_in):
    def member(comm):
        stopped = psutil.Process(members(comm, os.getpid())[0])
        with comm.split(0 if comm.rank else None) or comm as others:
            if comm.rank == 0:
                stopped.suspend()
                return caught(comm.barrier), caught(comm.shrink)
            eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
            others.barrier()
        comm.timeout = 0.3 if comm.rank == 1 else 30
        caught(comm.barrier) if waiting_in == "barrier" else caught(comm.recv, np.zeros(1), 0)
        comm.timeout = 30
        names = survivors(comm)
        stopped.resume()
        return names

    errors, *names = ranks.run(member)
    assert names == [[1, 2]] * 2
    assert blamed(errors) == (clique.CollectiveTimeoutError, 0) and "left out" in str(errors[1])


def test_rank_that_never_shrinks_is_left_out_after_the_timeout(ranks, tmp_path):
    def member(comm):
        comm.abort()
        if comm.rank:
            eventually((tmp_path / "done").exists)
            return caught(comm.shrink)
        comm.timeout = 0.1
        with comm.shrink() as new:
            (tmp_path / "done").touch()
            return new.size

    size, *errors = ranks.run(lambda comm: (comm.barrier(), member(comm))[1])
    assert size == 1 and [blamed([e]) for e in errors] == [
        (clique.CollectiveTimeoutError, r) for r in (1, 2)
    ]
    assert all("too late" in str(error) for error in errors)


@pytest.mark.parametrize("when", ["regroup", "start"])
def test_another_rank_dies_meanwhile(run, when):
    def member(comm):
        if comm.rank == 3:
            die()
        if comm.rank == 0 and when == "regroup":
            calls.before_next(type(comm._dispatcher), "shrink", die)
        elif comm.rank == 0:
            calls.before_next(Dispatcher, when, die)
        caught(comm.barrier)
        return survivors(comm)

    assert run(4, member, deaths=[0, 3])[1:3] == [[1, 2]] * 2


def test_another_rank_stalls_meanwhile(ranks, tmp_path):
    def set_timeouts(seconds):
        for engine in list(process_state.present):
            engine.set_timeout(seconds)

    def lose_patience(kind):
        eventually((tmp_path / "here").exists)
        time.sleep(0.3)
        calls.before_next(kind, "shrink", lambda: set_timeouts(30))  # which the successor inherits
        set_timeouts(0.01)

    def member(comm):
        comm.barrier()
        if comm.rank == 1:
            thread = threading.Thread(target=lose_patience, args=(type(comm._dispatcher),))
            calls.before_next(Dispatcher, "start", thread.start)
        if comm.rank == 2:
            calls.before_next(Dispatcher, "start", (tmp_path / "here").touch)
        if comm.rank == 0:
            calls.before_next(Dispatcher, "start", lambda: eventually((tmp_path / "done").exists))
            return caught(comm.shrink)
        with comm.shrink() as new:
            (tmp_path / "done").touch()
            return members(new, comm.rank)

    error, *names = ranks.run(member)
    assert names == [[1, 2]] * 2 and blamed([error]) == (clique.CollectiveTimeoutError, 0)


def test_death_fails_the_teams_it_was_in_which_shrink_on_their_own(run, node_count):
    def member(comm):
        half, tail = comm.split(comm.rank // 2), comm.split_strided(3, -1, 3)
        x = comm.empty(5000, "float32")
        comm.barrier()
        if comm.rank == 2:
            die()
        queued = [comm.all_reduce, lambda x, **o: comm.recv(x, 2, **o)]
        assert all(caught(lambda q=q: q(x, async_op=True).wait()).ranks == [2] for q in queued)
        if tail:
            assert caught(tail.barrier).ranks == [1]
            with tail.shrink() as new:
                assert members(new, comm.rank) == [3, 1]
        with half.shrink() if comm.rank == 3 else half as mates:
            assert members(mates, comm.rank) == ([3] if comm.rank == 3 else [0, 1])
        with comm.shrink() as new, new.split(new.rank % 2) as team:
            for y in (x, new.empty(5000, "float32")):  # the old one is now ordinary memory
                y[:] = data(new.rank, 5000)
                assert_same_bits(new.all_reduce(y), expected(3, 5000))
            return members(team, comm.rank), new.stats()["symmetric_calls"]

    results = run(4, member, deaths=[2])
    once = node_count == 1
    assert [results[rank] for rank in (0, 1, 3)] == [([0, 3], once), ([1], once), ([0, 3], once)]


def test_threads_of_the_surviving_process_regroup(run):
    def member(comm):
        comm.barrier()
        if comm.rank < 2:
            die()
        caught(comm.barrier)
        return survivors(comm)

    assert run(4, member, threads=2, deaths=[0, 1])[2:] == [[2, 3]] * 2


def test_shrinking_again_and_again_leaves_nothing_behind(ranks):
    def member(comm):
        comm, kept = comm.shrink(), [comm]
        before = len(holdings()), threading.active_count()
        for _ in range(5):
            calls.plain(comm, "all_gather", async_op=True).wait()
            kept.append(comm)
            comm = comm.shrink()
        with comm:
            eventually(
                lambda: len(holdings()) <= before[0] and threading.active_count() <= before[1]
            )
            return members(comm, comm.rank)

    assert ranks.run(member) == [[0, 1, 2]] * 3
