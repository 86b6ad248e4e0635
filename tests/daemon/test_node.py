"""What a job leaves behind on its node, and the forks and namespaces that it meets there."""

import gc
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clique_client as clique
import harness
from clique_client._bootstrap.daemon import Daemon
from clique_client._cli.monitor import is_serving
from clique_proto import layout
from harness import Ranks, caught, die, eventually, holdings, run
from node_tools import cliques, unshare
from reference import assert_same_bits, data, expected


def checked(comm, count=300_000):
    assert_same_bits(comm.all_reduce(data(comm.rank, count)), expected(comm.size, count))


def our_threads():
    """gRPC's pool comes and goes by itself, and names its threads."""
    names = []
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read().strip())
        except OSError:
            continue
    return sorted(name for name in names if name.startswith(("clique", "python")))


def named_segments():
    return {name for name in os.listdir("/dev/shm") if name.startswith("clique")}


def job_holdings(pid):
    return [held for held in holdings(pid) if re.search("/shm/clique|memfd:clique|pidfd", held)]


def test_close_returns_descriptors_mappings_and_threads():
    name = clique.unique_id()

    def member(rank):
        def job(ending):
            with clique.init(name, rank=rank, size=2, timeout=30) as comm:
                checked(comm)
                comm.all_reduce(data(rank, 5), async_op=True).wait()
                assert len(job_holdings("self")) >= 4
                if ending == "mismatch":
                    assert type(caught(checked, comm, rank)) is clique.MismatchError
            return comm

        def state():
            return job_holdings("self"), our_threads()

        gc.disable()
        before = state()
        closed = [job("well")]
        eventually(lambda: state() == before)
        descriptors = len(holdings())
        for ending in ["well", "mismatch"] * 5:
            closed.append(job(ending))
            caught(clique.init, f"{name}-{rank}", rank=0, size=2, timeout=0.01)
        return eventually(lambda: state() == before and len(holdings()) <= descriptors)

    with Ranks(2) as ranks:
        ranks.start_raw(member)
        assert ranks.results() == [True, True]


@pytest.mark.parametrize("victims", ["ranks", "daemon", "both"])
def test_sigkill_leaves_nothing_behind(tmp_path, victims):
    def member(comm):
        (tmp_path / f"joined{comm.rank}").touch()
        while not comm.all_reduce(bytearray([(tmp_path / "stop").exists()]))[0]:
            checked(comm)
        comm.close()
        return eventually(lambda: not job_holdings("self"))

    segments = named_segments()
    with harness.daemon(tmp_path) as daemon, Ranks(2, env={"CLIQUE_DIR": str(tmp_path)}) as ranks:
        before = holdings(daemon.pid)
        ranks.start(member)
        eventually(lambda: len(list(tmp_path.glob("joined*"))) == 2, 30)
        assert any("/dev/shm" in held for held in job_holdings(daemon.pid))
        if victims != "ranks":
            daemon.kill()
        if victims == "daemon":
            (tmp_path / "stop").touch()
            assert ranks.results() == [True, True]
        else:
            for how in (signal.SIGSTOP, signal.SIGKILL):
                for process in ranks.processes:
                    os.kill(process.pid, how)
            ranks.results(deaths=[0, 1])
        if victims == "ranks":
            eventually(lambda: holdings(daemon.pid) == before)
    eventually(lambda: named_segments() <= segments)


def test_forked_child_cannot_use_or_harm_the_communicator():
    name = clique.unique_id()
    source = """
        import os, subprocess, sys, time, warnings, numpy, clique_client as clique
        from harness import caught, holdings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, on forks with threads

        def child():
            global work
            for call in (comm.barrier, work.wait, lambda: comm.all_reduce(numpy.ones(2))):
                assert "forked" in str(caught(call))
            comm.close()
            del work  # it refers to the clique's memory
            held = str(holdings())
            assert "pidfd" not in held, held
            assert in_a_call or "clique" not in held, held  # a lost thread's frame stays
            with clique.init(rank=0, size=1, timeout=30) as own:
                own.barrier()

        with clique.init(sys.argv[1], rank=0, size=2, timeout=30) as comm:
            for in_a_call in (True, False, True):
                work = comm.all_reduce(numpy.ones(2), async_op=True)
                if not in_a_call:
                    work.wait(), time.sleep(0.1)
                if not (pid := os.fork()):
                    sys.exit(child())
                print(os.waitpid(pid, 0)[1], subprocess.run(["true"]).returncode, work.wait())
                sys.stdout.flush()
    """
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(harness.script, source, name)
        with clique.init(name, rank=1, size=2, timeout=60) as comm:
            for _ in range(3):
                time.sleep(0.2)
                comm.all_reduce(np.full(2, 2.0))
    done = running.result()
    assert (done.stdout, done.returncode) == ("0 0 [3. 3.]\n" * 3, 0), done.stderr
    assert not done.stderr


def test_forked_child_does_not_keep_a_dead_parents_place(tmp_path):
    def member(comm):
        if comm.rank == 1:
            error = caught(comm.barrier)
            (tmp_path / "noticed").touch()
            return error
        if not os.fork():
            try:
                eventually((tmp_path / "noticed").exists, 60)
            finally:
                os._exit(0)
        die()

    _, error = run(2, member, deaths=[0])
    assert (type(error), error.ranks) == (clique.PeerLostError, [0])


POD = ("--pid", "--ipc", "--net", "--kill-child", "--mount-proc")


def with_own_shm(size):
    return ["sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]


def test_ranks_in_separate_namespaces_share_only_the_daemons_directory():
    read_only = 'mount --bind -o ro "$CLIQUE_DIR" "$CLIQUE_DIR" && exec "$@"'
    prefix = [*unshare(*POD), *with_own_shm("4k"), "sh", "-c", read_only, "sh"]
    source = """
        import os, sys, time, clique_client as clique
        from reference import *
        rank = int(sys.argv[2])
        with clique.init(sys.argv[1], rank=rank, size=2, timeout=30) as comm:
            time.sleep(0.3 * rank)
            assert_same_bits(comm.all_reduce(data(rank, 300_000)), expected(2, 300_000))
            print(os.getpid(), flush=True)
            if rank == 1:
                os._exit(0)
            try:
                comm.barrier()
            except clique.PeerLostError as error:
                print(error.ranks)
    """
    name = clique.unique_id()
    with ThreadPoolExecutor(2) as pool:
        done = list(pool.map(lambda r: harness.script(source, name, r, prefix=prefix), (0, 1)))
    assert [(rank.stdout, rank.stderr) for rank in done] == [("1\n[1]\n", ""), ("1\n", "")]


def test_small_dev_shm_takes_large_calls_and_a_full_one_says_what_it_needs(tmp_path, monkeypatch):
    """The daemon has namespaces of its own, so it also has to do without the ranks' pids."""
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    room = layout.block_bytes(2) + 8192
    command = [*unshare(*POD), *with_own_shm(room), sys.executable, "-m", "clique_daemon"]
    name = clique.unique_id()

    def member(comm):
        checked(comm, 4_000_000)
        assert [rank["pid"] for found in cliques().values() for rank in found["ranks"]] == [0, 0]
        comm.barrier()
        eventually(lambda: not is_serving(Daemon.find(), 30))
        return caught(clique.init, name, rank=comm.rank, size=2)

    with subprocess.Popen([*command, "--stall-seconds", "0.1"], stderr=subprocess.PIPE) as daemon:
        try:
            assert b"serving" in daemon.stderr.readline()
            with Ranks(2) as ranks:
                for error in ranks.run(member):
                    assert type(error) is clique.DaemonError
                    assert f"need {layout.block_bytes(2)} bytes" in str(error)
                eventually(lambda: not cliques())
                assert ranks.run(checked) == [None, None]
        finally:
            daemon.kill()
