"""Teams are cheap, dropped ones are freed, and a limit is an exception that names it."""

import gc
import os
import resource
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import clique_client as clique
import harness
import node_tools as node
from clique_proto.lease import SYSTEM_DIR
from harness import Ranks, eventually, holdings, run

JOB = """
import numpy, psutil, clique_client as clique
comm, process = clique.init(), psutil.Process()
teams = [comm.split(0)]
before = process.num_fds()
teams += [comm.split(0) for _ in range(299)]
assert [team.all_reduce(numpy.array([1]))[0] for team in teams] == [comm.size] * 300
assert process.num_fds() - before < 320 and process.num_threads() < 60
"""


@pytest.mark.skipif(os.path.isdir(SYSTEM_DIR), reason="ranks would start no private daemon")
def test_300_live_teams_fit_in_1024_descriptors_and_so_does_their_daemon(tmp_path):
    env = os.environ | {"CLIQUE_DIR": "", "XDG_RUNTIME_DIR": str(tmp_path), "CLIQUE_IDLE_EXIT": "1"}
    job = [sys.executable, "-m", "clique_client", "run", "-n", "4", sys.executable, "-c", JOB]
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *job]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_dropped_communicators_are_closed_and_freed():
    def member(comm):
        gc.disable()
        comm.split(0).close()
        before = len(holdings()), threading.active_count()
        for round in range(20):
            team = comm.split(0)
            work = team.all_reduce(np.ones(3), async_op=True) if round % 2 else None
            del team
            assert not work or work.wait().tolist() == [2, 2, 2]
        del work
        eventually(lambda: len(holdings()) <= before[0] and threading.active_count() <= before[1])
        team = comm.split(0)
        if comm.rank:
            del team
            return comm.barrier()
        with pytest.raises(clique.PeerLostError, match="rank 1 left"):
            team.barrier()
        comm.barrier()

    run(2, member)


def in_use(limit):
    process = psutil.Process()
    if limit == resource.RLIMIT_NOFILE:
        return process.num_fds()
    return process.memory_info().vms if limit == resource.RLIMIT_AS else process.num_threads()


@pytest.mark.parametrize(
    ("limit", "step", "words"),
    [
        (resource.RLIMIT_NOFILE, 1, "descriptors (RLIMIT_NOFILE, ulimit -n)"),
        (resource.RLIMIT_AS, 12 << 20, "address space (RLIMIT_AS, ulimit -v)"),
        pytest.param(resource.RLIMIT_NPROC, 1, "(RLIMIT_NPROC, ulimit -u)", marks=node.needs_root),
    ],
    ids=["descriptors", "address space", "threads"],
)
def test_running_out_at_any_point_names_the_limit_and_never_aborts(limit, step, words):
    def member(_):
        if limit == resource.RLIMIT_NPROC:
            node.become(61003)  # root has no such limit
        usual, errors, kept = resource.getrlimit(limit), [], []
        for room in range(200):
            resource.setrlimit(limit, (in_use(limit) + room * step, usual[1]))
            try:
                kept.append(comm := clique.init(rank=0, size=1))
                kept.append(team := comm.split(0))
                team.all_reduce(np.ones(3), async_op=True).wait()
                team.send(np.ones(3), 0, async_op=True).wait()
                return errors
            except clique.CliqueError as error:
                errors.append((type(error), str(error)))
            finally:
                resource.setrlimit(limit, usual)
                kept.clear()
                comm = team = None
        raise AssertionError(errors[-1])

    with node.own_daemon(), Ranks(1) as ranks:
        ranks.start_raw(member)
        (errors,) = ranks.results()
    assert errors and all(kind is clique.ResourceError and words in text for kind, text in errors)


def test_daemon_out_of_descriptors_says_so_and_keeps_the_cliques_that_it_has():
    with node.own_daemon() as daemon, clique.init("kept", rank=0, size=1) as kept:
        usual = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        with clique.init("other", rank=0, size=1) as other:
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
            with pytest.raises(clique.DaemonError, match="run out of descriptors: its limit is 3"):
                other.empty(5, "int8")
            resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, usual)
        assert kept.empty(5, "int8").shape == (5,)


def test_threads_that_look_for_room_together_do_not_take_each_others():
    done = harness.script("""
        import resource, sys
        from concurrent.futures import ThreadPoolExecutor
        from clique_client._core.limits import require_room_for_grpc

        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: require_room_for_grpc(), range(200)))
    """)
    assert done.returncode == 0, done.stderr
