"""Ctrl-C ends every wait, and wherever it lands the rank can shrink and go on."""

import contextlib
import gc
import itertools
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import clique_client as clique
import harness
from clique_client._core import process_state
from harness import caught, eventually
from interrupting import interrupting_at, require_whole_with_statements
from reference import assert_same_bits, data, expected


def interrupted(function, *arguments, **options):
    """How many seconds after Ctrl-C the call ended."""
    pressed = []

    def press():
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.3, press).start()
    assert type(caught(function, *arguments, **options)) is KeyboardInterrupt
    return time.monotonic() - pressed[0]


def behind_another_call(comm):
    comm.all_reduce(data(0, 5), async_op=True)
    comm.barrier()


WAITS = {
    "barrier": lambda comm: comm.barrier(),
    "small": lambda comm: comm.all_reduce(data(0, 5)),
    "large": lambda comm: comm.all_reduce(data(0, 200_000)[::2]),
    "turn": behind_another_call,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_call_and_tells_the_peers(run, wait):
    def member(comm):
        if comm.rank == 1:
            return caught(eventually, comm.synchronize)
        assert interrupted(WAITS[wait], comm) < 1
        return caught(comm.barrier)

    for error in run(2, member):
        assert type(error) is clique.AbortedError
        assert "rank 0" in str(error) and "interrupt" in str(error).lower()


def test_ctrl_c_ends_a_wait_for_queued_work_which_goes_on(run, tmp_path):
    def member(comm):
        if comm.rank == 1:
            eventually((tmp_path / "interrupted").exists)
            return comm.all_reduce(data(1, 5))
        work = comm.all_reduce(data(0, 5), async_op=True)
        assert interrupted(work.wait) < 1
        assert interrupted(comm.synchronize) < 1
        (tmp_path / "interrupted").touch()
        return work.wait()

    for got in run(2, member):
        assert_same_bits(got, expected(2, 5))


def test_ctrl_c_ends_a_join_and_frees_the_name():
    name = clique.unique_id()

    def member(rank):
        seconds = interrupted(clique.init, name, rank=0, size=2)
        with clique.init(name, rank=0, size=1) as comm:
            return seconds, comm.size

    with harness.Ranks(1) as ranks:
        ranks.start_raw(member)
        [(seconds, size)] = ranks.results()
    assert seconds < 1
    assert size == 1


def ring(comm):
    works = [comm.send(data(comm.rank, 5), 1 - comm.rank, async_op=True)]
    works.append(comm.recv(np.empty(10, "float32")[::2], 1 - comm.rank, async_op=True))
    assert_same_bits([work.wait() for work in works][1], data(1 - comm.rank, 5))


def queued(comm):
    works = [comm.all_reduce(data(comm.rank, 5), async_op=True) for _ in range(2)]
    assert_same_bits(works[0].wait(), expected(2, 5))
    comm.synchronize()


def symmetric(comm):
    comm.free(comm.empty(5, "int8"))


def refused(comm):
    with contextlib.suppress(TypeError):
        comm.all_reduce(None)
    with contextlib.suppress(TypeError):
        (comm.recv if comm.rank else comm.send)(None, 1 - comm.rank)


def strided(comm):
    x = np.repeat(data(comm.rank, 5), 2)[::2]
    assert_same_bits(comm.all_reduce(x), expected(2, 5))


CALLS = {
    "strided": strided,
    "queued": queued,
    "messages": ring,
    "refused": refused,
    "symmetric": symmetric,
    "split": lambda comm: comm.split(0).close(),
    "shrink": lambda comm: comm.shrink(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow_on_two_nodes
def test_interrupt_at_every_point_of_a_call_and_then_shrink(run, call):
    require_whole_with_statements()

    def member(comm):
        comm = comm.shrink()
        process = psutil.Process()
        before = process.num_fds()
        for point in itertools.count():
            landed = []
            with contextlib.suppress(clique.AbortedError, KeyboardInterrupt):
                if comm.rank:
                    CALLS[call](comm)
                else:
                    with interrupting_at(point) as landed:
                        CALLS[call](comm)
            comm = comm.shrink()
            if not comm.all_reduce(np.array([len(landed)]), async_op=True).wait():
                break
        comm.close()
        gc.collect()
        eventually(lambda: not process_state.present)
        return point, process.num_fds() - before

    for points, leaked in run(2, member, timeout=20, seconds=170):
        # A descriptor is lost if the interrupt lands between its making and its owner's.
        assert points > 10 and leaked < (25 if call == "symmetric" else 5)


def test_interrupt_at_every_point_of_init_and_close_leaves_no_rank_behind():
    require_whole_with_statements()

    def member(_):
        gc.freeze()  # which makes the collections quick
        for point in itertools.count():
            comm = None
            with contextlib.suppress(KeyboardInterrupt), interrupting_at(point) as landed:
                comm = clique.init(rank=0, size=1)
                comm.all_reduce(data(0, 5), async_op=True)
                comm.close()
            if comm:
                comm.close()
            eventually(lambda: not process_state.present or gc.collect() < 0)
            if not landed:
                return point

    with harness.Ranks(1) as ranks:
        ranks.start_raw(member)
        assert ranks.results(seconds=170)[0] > 50


def test_call_from_a_signal_handler_is_refused_in_the_middle_of_another(run):
    def member(comm):
        if comm.rank == 1:
            return caught(eventually, comm.synchronize)
        signal.signal(signal.SIGALRM, lambda *_: comm.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        return caught(comm.barrier)

    for error in run(2, member):
        assert isinstance(error, clique.CliqueError) and "signal handler" in str(error)
