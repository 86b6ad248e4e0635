"""Settings that a process has from its start, and what is left after its end."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference

pytestmark = pytest.mark.gpu


def nvidia_smi(query):
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("kind", ["processes", "mps", "threads"])
def test_blocking_launches(kind):
    with gpu.placed(kind, 2, lambda _: {"CUDA_LAUNCH_BLOCKING": "1"}) as start:
        start().run(gpu.check_every_algorithm)


@pytest.mark.parametrize("kind", ["processes", "mps"])
def test_messages_behind_a_collective_with_one_hardware_queue(kind):
    def rank(comm):
        with gpu.new_stream():
            move = [comm.send, comm.recv][comm.rank]
            comm.all_reduce(gpu.mine(comm, 250)), move(gpu.mine(comm, 250), 1 - comm.rank)
            for ahead in (0, 1):
                x, y = gpu.mine(comm, 250), gpu.mine(comm, 250)
                gpu.download(y), comm.barrier()
                if comm.rank == ahead:
                    comm.all_reduce(x)
                work = move(y, 1 - comm.rank, async_op=True)
                if comm.rank != ahead:
                    time.sleep(0.2), comm.all_reduce(x)
                reference.assert_same_bits(gpu.download(work.wait()), reference.data(0, 250))
                gpu.check(comm, x)

    with gpu.placed(kind, 2, lambda _: {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}) as start:
        start().run(rank, timeout=5)


def test_devices_are_known_by_uuid_and_no_home_is_needed():
    names = ["0", nvidia_smi("uuid")]

    def env(rank):
        return {"CUDA_VISIBLE_DEVICES": names[rank], "CLIQUE_CACHE_DIR": "/dev/null/cache"}

    def rank(comm):
        x = comm.all_reduce(gpu.mine(comm, gpu.COUNTS[2]))
        gpu.check(comm, x)
        return comm.explain(x)

    with gpu.placed("processes", 2, env) as start:
        assert all("share a GPU" in path for path in start().run(rank))


def test_closing_and_dying_give_back_gpu_memory_descriptors_and_threads():
    names = [clique.unique_id() for _ in range(8)]

    def held():
        cupy = gpu.cupy()
        cupy.get_default_memory_pool().free_all_blocks()
        free, total = cupy.cuda.runtime.memGetInfo()
        return total - free, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def rank(number):
        from clique_client._core.process_state import present

        for index, name in enumerate(names):
            with clique.init(name, rank=number, size=2) as comm:
                gpu.check_every_algorithm(comm)
                if index == len(names) - 1:
                    comm.barrier()
                    if number == 1:
                        harness.die()
                    with pytest.raises(clique.PeerLostError):
                        comm.barrier()
            harness.eventually(lambda: not present)
            if index == 0:
                before = held()
        harness.eventually(lambda: all(now <= b for now, b in zip(held(), before, strict=True)))

    with gpu.placed("processes", 2) as start:
        ranks = start()
        ranks.start_raw(rank)
        ranks.results(deaths=[1])


def test_a_process_that_exits_after_its_last_call_finishes_its_queued_work(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
        import os
        import clique_client as clique
        import gpu_tools as gpu

        comm = clique.init()
        gpu.keep_busy(0)
        x = comm.all_reduce(gpu.mine(comm, gpu.COUNTS[2]))
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        gpu.keep_busy(0.5 * comm.rank)
        comm.all_reduce(x, "max")
        if comm.rank == 1:
            comm.synchronize()
            gpu.check(comm, x)
            print("right")
        """)
    )
    done = run_job(2, sys.executable, script)
    assert (done.returncode, done.stdout) == (0, "right\n"), done.stderr


def test_a_process_may_exit_the_moment_that_its_rank_has_left(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
        import time
        import clique_client as clique
        import gpu_tools as gpu
        from clique_client._core.process_state import present

        with clique.init() as comm:
            comm.all_reduce(gpu.mine(comm, gpu.COUNTS[3]))
            comm.synchronize()
        while present:
            time.sleep(2e-4)
        """)
    )
    done = run_job(4, sys.executable, script)
    assert done.returncode == 0, done.stderr


LAST_CALL = """
import clique_client as clique
import gpu_tools as gpu

comm = clique.init()
gpu.keep_busy(0)
x = comm.all_reduce(gpu.mine(comm, 250))
comm.synchronize()
"""


@pytest.mark.parametrize("ending", ["", "comm.close()"])
def test_failure_of_the_last_call_sets_the_exit_status(ending):
    late = "comm.timeout = 0.1; gpu.keep_busy(0.5 * comm.rank); comm.all_reduce(x)"
    done = run_job(2, sys.executable, "-c", f"{LAST_CALL}{late}; {ending}")
    assert done.returncode == 1, done.stderr
    assert done.stderr.count("nothing raised it: CollectiveTimeoutError: rank 1") == 2, done.stderr


def test_exit_drops_a_gpu_recv_that_no_peer_matches():
    recv = "comm.recv(x, 1 - comm.rank, async_op=True); comm.barrier()"
    done = run_job(2, sys.executable, "-c", LAST_CALL + recv)
    assert (done.returncode, done.stderr) == (0, "")


def test_calls_of_58_ranks_at_gates():
    """From 57, the mask of the ranks at the gates has bits in its top byte."""

    def rank(comm):
        for round in range(4):
            gpu.check(comm, comm.all_reduce(gpu.mine(comm, 1000, round=round)), round)
        return comm.stats()["gpu_calls"]

    if (free := gpu.total_bytes()) < 58 << 30:
        pytest.skip(f"58 CUDA contexts may not fit in {free >> 30} GiB")
    with gpu.placed("processes", 58) as start:
        assert start().run(rank, timeout=120, seconds=150) == [4] * 58


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean():
    job = Path(__file__).with_name("memcheck_job.py")
    done = run_job(2, "compute-sanitizer", "--error-exitcode=9", sys.executable, job)
    assert done.returncode == 0, done.stdout[:6000] + done.stderr[-3000:]
    assert done.stdout.count("ERROR SUMMARY: 0 errors") == done.stdout.count("checked") == 2


def run_job(size, *command):
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", str(size), "--"]
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [*launcher, *command],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=150,
    )
