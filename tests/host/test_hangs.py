"""A rank that dies, stalls or leaves becomes an exception on the others, never a hang."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import clique_client as clique
import harness
from clique_client._bootstrap import session
from harness import Died, caught, die, eventually
from reference import assert_same_bits, data, expected

SIZES = [3, 1500, 300_000]  # float32 counts: beside the flag, one-shot, two-shot


def checked(comm, count=5, round=0):
    got = comm.all_reduce(data(comm.rank, count, round=round))
    assert_same_bits(got, expected(comm.size, count, round=round), f"round {round}")


def pids(comm):
    mine = np.zeros(comm.size, np.int64)
    mine[comm.rank] = os.getpid()
    return comm.all_reduce(mine).tolist()


def until_it_fails(comm, count):
    x = data(comm.rank, count)
    while True:
        comm.all_reduce(x, "max")


def assert_all(errors, kind, ranks):
    assert [(type(error), error.ranks) for error in errors] == [(kind, ranks)] * len(errors)


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("when", ["before", "between", "during"])
def test_killed_rank_is_named_on_every_survivor(run, victim, when):
    def member(comm):
        if when == "between":
            checked(comm)
        if comm.rank == victim:
            threading.Timer(0.05, die).start()
            if when != "during":
                time.sleep(60)
        error = caught(until_it_fails, comm, SIZES[-1])
        for call in (comm.barrier, comm.synchronize, lambda: checked(comm)):
            assert repr(caught(call)) == repr(error)
        return error

    results = run(3, member, deaths=[victim])
    assert results.pop(victim) == Died(-signal.SIGKILL)
    assert_all(results, clique.PeerLostError, [victim])
    assert f"rank {victim}" in str(results[0])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_death_is_noticed_without_the_daemon(tmp_path, how):
    with harness.daemon(tmp_path) as daemon:
        daemon_pid = daemon.pid

        def member(comm):
            comm.barrier()
            if comm.rank == 0:
                os.kill(daemon_pid, how)
            checked(comm, SIZES[-1])
            if comm.rank == 0:
                die()
            return caught(comm.barrier)

        results = harness.run(3, member, env={"CLIQUE_DIR": str(tmp_path)}, deaths=[0])
    assert_all(results[1:], clique.PeerLostError, [0])


def test_death_reaches_a_rank_that_is_not_waiting(run):
    def member(comm):
        if comm.rank == 1:
            die()
        return caught(eventually, comm.synchronize)

    assert_all(run(2, member, deaths=[1])[:1], clique.PeerLostError, [1])


def test_death_fails_queued_calls(run):
    def member(comm):
        if comm.rank == 1:
            time.sleep(0.3)
            die()
        works = [comm.all_reduce(data(0, count), async_op=True) for count in SIZES]
        return [caught(work.wait) for work in works]

    assert_all(run(2, member, deaths=[1])[0], clique.PeerLostError, [1])


def test_absent_ranks_are_named_with_the_call(run, tmp_path):
    def member(comm):
        comm.timeout = 1 if comm.rank == 0 else 30
        if comm.rank % 2:
            eventually((tmp_path / "timed-out").exists)
        error = caught(checked, comm, 7)
        (tmp_path / "timed-out").touch()
        return error

    errors = run(4, member)
    assert_all(errors, clique.CollectiveTimeoutError, [1, 3])
    assert all("all_reduce(7 x float32, sum, cpu)" in str(error) for error in errors)


def test_stopped_rank_times_out_and_wakes_to_an_error(run):
    def member(comm):
        stopped = psutil.Process(pids(comm)[1])
        if comm.rank == 1:
            stopped.suspend()
            return caught(checked, comm)
        eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
        comm.timeout = 0.2
        error = caught(checked, comm)
        stopped.resume()
        return error

    assert_all(run(2, member), clique.CollectiveTimeoutError, [1])


@pytest.mark.one_node("Gloo sends nothing for a rank that is stopped")
@pytest.mark.parametrize("count", SIZES[:2])
def test_rank_stopped_in_a_call_never_reads_what_peers_wrote_after_failing(run, count):
    def member(comm):
        stopped = psutil.Process(pids(comm)[1])
        if comm.rank == 1:
            work = comm.all_reduce(data(1, count), async_op=True)
            time.sleep(0.3)
            stopped.suspend()
            assert_same_bits(work.wait(), expected(2, count))
            return caught(comm.barrier)
        eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
        checked(comm, count)
        comm.timeout = 0.1
        errors = [caught(checked, comm, count, round) for round in (1, 2, 3)]
        stopped.resume()
        return errors[-1]

    assert_all(run(2, member), clique.CollectiveTimeoutError, [1])


@pytest.mark.slow_on_two_nodes
def test_slow_rank_passes_because_the_timeout_is_for_each_wait(run):
    def member(comm):
        comm.timeout = 1.5
        for round in range(6):
            time.sleep(0.3 * (comm.rank == 1))
            checked(comm, SIZES[round % 3], round)
        return comm.stats()["calls"]

    assert run(2, member) == [6, 6]


def test_new_timeout_reaches_a_call_that_is_waiting(run):
    def member(comm):
        if comm.rank == 1:
            return caught(eventually, comm.synchronize)
        work = comm.all_reduce(data(0, 3), async_op=True)
        time.sleep(0.1)
        comm.timeout = 0.05
        return caught(work.wait)

    assert_all(run(2, member, timeout=600), clique.CollectiveTimeoutError, [1])


def test_abort_reaches_every_rank_with_its_reason(run):
    def member(comm):
        if comm.rank == 1:
            comm.abort("the loss is NaN \udc80" + "é" * 2000)
        return caught(comm.barrier)

    for error in run(3, member):
        assert type(error) is clique.AbortedError
        assert str(error).startswith("rank 1 aborted the clique: the loss is NaN")


def test_leaving_after_the_last_call_harms_nobody(run):
    def member(comm):
        checked(comm, SIZES[-1])
        if comm.rank == 0:
            time.sleep(0.2)
            comm.synchronize()
            return caught(comm.barrier)
        comm.close()
        comm.close()
        assert "closed" in str(caught(checked, comm))
        die()

    error = run(2, member, deaths=[1])[0]
    assert_all([error], clique.PeerLostError, [1])
    assert "left the clique before call 2, barrier" in str(error)


def test_close_does_not_wait_for_queued_calls_which_still_finish(run, tmp_path):
    def member(comm):
        if comm.rank == 1:
            eventually((tmp_path / "closed").exists)
        works = [comm.all_reduce(data(comm.rank, count), async_op=True) for count in SIZES]
        comm.close()
        (tmp_path / "closed").touch()
        return [work.wait() for work in works]

    for results in run(2, member):
        for got, count in zip(results, SIZES, strict=True):
            assert_same_bits(got, expected(2, count))


def test_close_ends_the_waits_of_other_threads(run, tmp_path):
    def member(comm):
        if comm.rank == 1:
            return eventually((tmp_path / "done").exists)
        with ThreadPoolExecutor(2) as pool:
            waits = [pool.submit(caught, checked, comm) for _ in range(2)]
            eventually(lambda: comm.stats()["calls"] == 2)
            comm.close()
        (tmp_path / "done").touch()
        return [str(wait.result()) for wait in waits]

    assert run(2, member)[0] == ["the communicator is closed"] * 2


def test_threads_on_one_communicator_take_turns(run):
    def member(comm):
        # Threads pair up in any order, so each call's result says which calls met.
        def calls(thread):
            ramp = np.arange(40_000)
            for round in range(30):
                tag = (thread * 100 + round + 1) << 20 * comm.rank
                x = ramp + tag
                got = comm.all_reduce(x, async_op=True).wait() if round % 3 else comm.all_reduce(x)
                assert (got == 2 * ramp + got[0]).all()
                yield int(got[0])

        with ThreadPoolExecutor(3) as pool:
            return sorted(tag for tags in pool.map(list, map(calls, range(3))) for tag in tags)

    first, second = run(2, member)
    tags = [thread * 100 + round + 1 for thread in range(3) for round in range(30)]
    assert first == second
    assert sorted(tag >> 20 for tag in first) == sorted(tag % 2**20 for tag in first) == tags


def test_two_communicators_are_independent(run, name):
    def member(comm):
        with clique.init(name, rank=1 - comm.rank, size=2) as other:
            first, second = (comm, other) if comm.rank else (other, comm)
            work = first.all_reduce(data(first.rank, 9), async_op=True)
            assert_same_bits(second.all_reduce(data(second.rank, 9)), expected(2, 9))
            assert_same_bits(work.wait(), expected(2, 9))
            comm.barrier()
            if comm.rank == 0:
                other.abort()
            error = caught(other.barrier)
        checked(comm)
        return type(error)

    assert run(2, member) == [clique.AbortedError] * 2


@pytest.mark.parametrize("wrap", [2**31, 2**32])
def test_counters_wrap_with_one_late_rank(wrap):
    name = clique.unique_id()

    def member(rank):
        session.FIRST_COUNT = wrap - 10
        with clique.init(name, rank=rank, size=3, timeout=30) as comm:
            times = []
            for round in range(12):
                time.sleep(0.01 * (rank == round % 3))
                arrived = time.monotonic()
                comm.barrier()
                times.append((arrived, time.monotonic()))
                checked(comm, SIZES[round % 2], round)
            assert type(caught(comm.all_reduce, None)) is TypeError
            checked(comm, SIZES[-1])
            return times

    with harness.Ranks(3) as ranks:
        ranks.start_raw(member)
        times = np.array(ranks.results())
    assert (times[..., 0].max(axis=0) <= times[..., 1].min(axis=0)).all()


@pytest.mark.slow_on_two_nodes
def test_waiting_leaves_the_core_and_the_gil_to_others(run):
    def member(comm):
        if comm.rank == 1:
            time.sleep(5)
            return comm.barrier()
        ticked = []
        threading.Timer(1, lambda: ticked.append(time.monotonic())).start()
        cpu, start = time.process_time(), time.monotonic()
        comm.barrier()
        end = time.monotonic()
        return (time.process_time() - cpu) / (end - start), end - ticked[0]

    share, since_tick = run(2, member)[0]
    assert share < 0.05
    assert since_tick > 1


@pytest.mark.parametrize(
    ("size", "threads", "rounds"),
    [(8, 1, 300), pytest.param(64, 8, 6, marks=pytest.mark.one_node("4,032 connections"))],
)
@pytest.mark.slow_on_two_nodes
def test_more_ranks_than_cores_make_progress(Ranks, name, size, threads, rounds):
    cores = sorted(os.sched_getaffinity(0))[:2]
    counts = [3, 1500, 70_001]
    wanted = [expected(size, count, round=round) for round, count in enumerate(counts)]

    def member(rank):
        os.sched_setaffinity(0, cores)
        inputs = [data(rank, count, round=round) for round, count in enumerate(counts)]
        with clique.init(name, rank=rank, size=size, timeout=60) as comm:
            for round in range(rounds):
                assert_same_bits(comm.all_reduce(inputs[round % 3].copy()), wanted[round % 3])
            held = comm.stats()["shared_bytes"]
            comm.barrier()
            if rank == size - 1:
                comm.abort()
            return held, str(caught(comm.barrier))

    with Ranks(size, threads=threads) as ranks:
        ranks.start_raw(member)
        for held, message in ranks.results():
            assert held <= 16 << 20
            assert message.startswith(f"rank {size - 1} aborted")
