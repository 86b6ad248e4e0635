"""A process exits whatever its calls are doing, and loses neither a matched call nor a failure."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import clique_client as clique
import harness
from harness import caught
from reference import assert_same_bits, data, expected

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


PRELUDE = """
import multiprocessing, os, sys, time, numpy, clique_client as clique, reference
def main():
    comm = clique.init(sys.argv[1], rank=0, size={size})
    x = reference.data(0, 300_000)
    {body}
    print(flush=True)
"""
WAYS = {
    "script": "main()",
    "child": "child = multiprocessing.get_context('fork').Process(target=main)\n"
    "child.start(), child.join(), sys.exit(child.exitcode)",
    "child's thread": "import threading\n"
    "start = lambda: threading.Timer(0.05, main).start()\n"
    "child = multiprocessing.get_context('fork').Process(target=start)\n"
    "child.start(), child.join(), sys.exit(child.exitcode)",
}


@contextmanager
def exiting(body, way="script", size=2):
    """Rank 0 runs the body in another process, and exits. Yields it, and this one's ranks."""
    name, source = clique.unique_id(), PRELUDE.format(body=body, size=size) + WAYS[way]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source, name], **pipes) as process:
        try:
            with ThreadPoolExecutor(size) as pool:
                comms = list(
                    pool.map(lambda r: clique.init(name, rank=r, size=size), range(1, size))
                )
            yield process, *comms
        finally:
            process.kill()


def ending(process):
    """Its status and its last words. The clique's timeout is ten minutes."""
    return process.wait(20), process.stderr.read()


UNMATCHED = {
    "recv": "comm.recv(x, 1, async_op=True)",
    "recv and close": "comm.recv(x, 1, async_op=True); comm.close()",
    "send": "comm.send(x, 1, async_op=True)",
    "collectives": "[comm.all_reduce(x, async_op=True) for _ in range(30)]",
    "all": "comm.send(x, 1, async_op=True); comm.all_gather(x, async_op=True); comm.close()",
}


@pytest.mark.parametrize("way", ["script", "child"])
@pytest.mark.parametrize("case", UNMATCHED)
def test_exit_drops_a_call_that_no_peer_matches(case, way):
    with exiting(UNMATCHED[case], way) as (process, comm):
        status, said = ending(process)
        assert status == 0 and ("has dropped" in said) == ("recv" not in case), said
        assert type(caught(comm.recv, np.zeros(300_000, "float32"), 0)) is clique.PeerLostError


@pytest.mark.parametrize("way", WAYS)
def test_exit_serves_a_peer_that_keeps_coming(way):
    body = "[comm.send(x, 1, async_op=True) for _ in range(4)]; comm.close()"
    with exiting(body, way) as (process, comm):
        process.stdout.readline()
        for _ in range(4):
            time.sleep(0.3)
            assert_same_bits(comm.recv(np.empty(300_000, "float32"), 0), data(0, 300_000))
        assert ending(process) == (0, "")


def test_exit_waits_for_a_collective_that_one_peer_has_matched():
    with exiting("comm.all_reduce(x, async_op=True)", size=3) as (process, punctual, late):
        work = punctual.all_reduce(data(1, 300_000), async_op=True)
        process.stdout.readline()
        time.sleep(1.2)
        for got in (late.all_reduce(data(2, 300_000)), work.wait()):
            assert_same_bits(got, expected(3, 300_000))
        assert ending(process) == (0, "")


def test_exit_waits_for_a_receiver_that_has_matched_and_is_stopped():
    def member(comm):
        work = comm.recv(np.empty(300_000, "float32"), 0, async_op=True)
        comm.barrier()
        psutil.Process().suspend()
        return work.wait()

    name = clique.unique_id()
    body = "comm.barrier(); time.sleep(0.2); comm.send(x, 1, async_op=True)"
    source = PRELUDE.format(body=body, size=2) + "main()"
    with (
        harness.Ranks(1) as ranks,
        subprocess.Popen([sys.executable, "-c", source, name], stdout=subprocess.PIPE) as process,
    ):
        ranks.start_raw(lambda _: member(clique.init(name, rank=1, size=2)))
        process.stdout.readline()
        time.sleep(1.2)
        os.kill(ranks.processes[0].pid, signal.SIGCONT)
        assert_same_bits(ranks.results()[0], data(0, 300_000))
    assert process.returncode == 0


FAILING = "work = comm.all_reduce(x, async_op=True); time.sleep(0.3)"


@pytest.mark.parametrize("way", ["script", "child"])
@pytest.mark.parametrize(
    ("then", "status", "words"),
    [
        ("pass", 1, "nothing raised it: MismatchError"),
        ("comm.close()", 1, "nothing raised it: MismatchError"),
        ("sys.exit(0)", 1, "nothing raised it: MismatchError"),
        ("sys.exit(3)", 3, "nothing raised it: MismatchError"),
        ("comm.__exit__(None, None, None)", 1, "Traceback"),
        ("comm.close(); __import__('harness').caught(work.wait)", 0, ""),
        ("comm.abort()", 0, ""),
    ],
)
def test_failure_that_nothing_has_raised_is_not_lost(then, status, words, way):
    with exiting(f"{FAILING}; {then}", way) as (process, comm):
        assert type(caught(comm.barrier)) is clique.MismatchError
        got, said = ending(process)
    assert got == status and words in said and ("nothing raised" in said) == ("nothing" in words)


def test_failure_after_the_last_call_is_not_this_ranks():
    body = "comm.all_reduce(x, async_op=True); comm.barrier(); time.sleep(0.3)"
    with exiting(body) as (process, comm):
        comm.all_reduce(data(1, 300_000)), comm.barrier(), comm.abort()
        assert ending(process) == (0, "")


def test_other_exit_handlers_still_run_when_a_failure_sets_the_status(tmp_path):
    done = harness.script(f"""
        import atexit; atexit.register(print, "still")
        import time, numpy, clique_client as clique
        file = open({str(tmp_path / "kept")!r}, "w"); file.write("kept")
        comm = clique.init(timeout=0.05)
        comm.send(numpy.ones(1 << 20), 0, async_op=True); comm.close(); time.sleep(0.4)
    """)
    assert (done.returncode, done.stdout) == (1, "still\n"), done.stderr
    assert (tmp_path / "kept").read_text() == "kept"


def test_exit_of_a_torch_job_drops_an_unmatched_call(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            import torch, torch.distributed as dist
            dist.init_process_group("clique")
            if dist.get_rank():
                dist.all_reduce(torch.ones(9), async_op=True)
            dist.irecv(torch.ones(9), 1 - dist.get_rank())
        """)
    )
    command = [sys.executable, "-m", "clique_client", "run", "-n", "2", tmp_path / "job.py"]
    assert subprocess.run(command, timeout=60).returncode == 0


@pytest.mark.parametrize("then", ["pass", "harness.caught(work.wait)"])
def test_failure_of_a_torch_call_that_nobody_waits_for_is_not_lost(then):
    pytest.importorskip("torch")
    job = f"""
        import harness, torch, torch.distributed as dist
        dist.init_process_group("clique")
        work = dist.all_reduce(torch.ones(9 + dist.get_rank()), async_op=True)
        {then}
    """
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "2"]
    done = harness.script(job, prefix=launcher)
    assert done.returncode == (then == "pass") == ("nothing raised it" in done.stderr)


@pytest.mark.parametrize(
    "call",
    [
        "comm.all_reduce(slow(), async_op=True)",
        "comm.recv(slow(), 0, async_op=True)",
        "comm.recv(slow(), 0, async_op=True); comm.send(numpy.ones(3), 0)",
        "comm.recv(slow(), 0, async_op=True); harness.caught(comm.recv, None, 0)",
    ],
)
def test_exit_waits_until_background_threads_have_let_go_of_their_arrays(call):
    """A thread that is ended in a tensor's destructor aborts the process."""
    done = harness.script(f"""
        import os, threading, time, weakref, numpy, harness, clique_client as clique

        def free(_):
            os.write(1, b"freeing ")
            time.sleep(0.3)
            os.write(1, b"freed")

        def slow():
            references.append(weakref.ref(x := numpy.ones(3), free))
            return x

        comm, references = clique.init(), []
        {call}
    """)
    assert (done.returncode, done.stdout) == (0, "freeing freed"), done.stderr


def test_no_thread_of_ours_can_upset_the_programs_finalizers_at_exit():
    """`weakref.finalize` skips them all if its table changes while it is being read."""
    source = """
        import weakref, clique_client as clique
        clique.init(rank=0, size=1).close()  # whatever gRPC and imports register, they have now
        before = set(weakref.finalize._registry)
        with clique.init(rank=0, size=1) as comm:
            x = comm.empty(5, "int8")
            assert set(weakref.finalize._registry) <= before
    """
    done = harness.script(source)
    assert done.returncode == 0, done.stderr


def test_exit_is_not_upset_by_threads_that_start_meanwhile():
    source = """
        import sys, threading
        from clique_client._core import process_state
        sys.setswitchinterval(1e-6)
        threads = [threading.Thread(target=process_state.join_at_exit) for _ in range(500)]
        starter = threading.Thread(target=lambda: [thread.start() for thread in threads])
        starter.start()
        while starter.is_alive():
            assert not process_state._leave_all(None)
    """
    done = harness.script(source)
    assert done.returncode == 0, done.stderr
