"""Ctrl-C ends every wait, and a process exits whatever its calls are doing."""

import os
import signal
import threading
import time

import pytest

import clique_client as clique
import harness
from harness import Ranks, caught, eventually, run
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
def test_ctrl_c_ends_a_call_and_tells_the_peers(wait):
    def member(comm):
        if comm.rank == 1:
            return caught(eventually, comm.synchronize)
        assert interrupted(WAITS[wait], comm) < 1
        return caught(comm.barrier)

    for error in run(2, member):
        assert type(error) is clique.AbortedError
        assert "rank 0" in str(error) and "interrupt" in str(error).lower()


def test_ctrl_c_ends_a_wait_for_queued_work_which_goes_on(tmp_path):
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

    with Ranks(1) as ranks:
        ranks.start_raw(member)
        [(seconds, size)] = ranks.results()
    assert seconds < 1
    assert size == 1


def test_interrupt_at_any_moment_never_strands_later_calls():
    def member(_):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        outcomes = set()

        def call_until_interrupted(comm, seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # a finalizer may swallow one
            while True:
                comm.barrier(device="cpu")  # this way is through Python, where signals arrive

        for round in range(60):
            with clique.init(clique.unique_id(), rank=0, size=1) as comm:
                caught(call_until_interrupted, comm, 1e-3 + round * 1e-6)
                signal.setitimer(signal.ITIMER_REAL, 0)
                try:
                    outcomes.add(comm.barrier())
                except clique.AbortedError:
                    outcomes.add("aborted")
        return outcomes

    with Ranks(1) as ranks:
        ranks.start_raw(member)
        assert "aborted" in ranks.results(seconds=30)[0]


def test_call_from_a_signal_handler_is_refused_in_the_middle_of_another():
    def member(comm):
        if comm.rank == 1:
            return caught(eventually, comm.synchronize)
        signal.signal(signal.SIGALRM, lambda *_: comm.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        return caught(comm.barrier)

    assert all("signal handler" in str(error) for error in run(2, member))


EXITS = {
    "ctrl-c with queued work": (
        "comm.all_reduce(numpy.ones(3), async_op=True); raise KeyboardInterrupt",
        -signal.SIGINT,
        clique.AbortedError,
    ),
    "daemon threads in calls": (
        "[threading.Thread(target=quietly, daemon=True).start() for _ in range(4)];"
        "time.sleep(0.2); sys.setswitchinterval(1)",
        0,
        clique.PeerLostError,
    ),
    "without closing": ("pass", 0, clique.PeerLostError),
}


@pytest.mark.parametrize("case", EXITS)
def test_exit_does_not_wait_for_a_peer_or_crash(case):
    ending, status, kind = EXITS[case]
    name = clique.unique_id()
    source = f"""
        import contextlib, sys, threading, time, numpy, clique_client as clique
        comm = clique.init(sys.argv[1], rank=0, size=2)
        def quietly():
            with contextlib.suppress(clique.CliqueError):
                comm.all_reduce(numpy.ones(3))
        {ending}
    """
    finished = []
    process = threading.Thread(target=lambda: finished.append(harness.script(source, name)))
    process.start()
    with clique.init(name, rank=1, size=2, timeout=60) as comm:
        process.join()
        assert finished[0].returncode == status, finished[0].stderr
        assert type(caught(lambda: [comm.all_reduce(data(1, 3, "f8")) for _ in range(2)])) is kind


def test_exit_finishes_queued_work_that_a_peer_needs():
    name = clique.unique_id()
    source = """
        import sys, clique_client as clique, reference
        comm = clique.init(sys.argv[1], rank=0, size=2)
        comm.all_reduce(reference.data(0, 300_000), async_op=True)
    """
    process = threading.Thread(target=harness.script, args=(source, name))
    process.start()
    with clique.init(name, rank=1, size=2, timeout=60) as comm:
        time.sleep(0.3)
        assert_same_bits(comm.all_reduce(data(1, 300_000)), expected(2, 300_000))
    process.join()


def test_exit_does_not_crash_while_a_daemon_thread_unmaps_a_clique():
    done = harness.script("""
        import mmap, sys, threading, time
        from clique_kernels._host import Member

        class Slow(mmap.mmap):
            def __del__(self, sleep=time.sleep):
                while True:
                    sleep(0.001)

        class Late:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        threading.Thread(target=lambda: Member(Slow(-1, 1 << 20), 0, 1, 0), daemon=True).start()
        time.sleep(0.05)
        sys.late = Late()
    """)
    assert done.returncode == 0, done.stderr
