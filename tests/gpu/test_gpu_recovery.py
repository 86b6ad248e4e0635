"""After a failure on the GPU: it is not lost, and no torn input is used again."""

import contextlib
import itertools
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference
from calls import members
from interrupting import interrupting_at, require_whole_with_statements

pytestmark = gpu.on(("processes", 3), ("mps", 3), ("threads", 3))


def unexportable(count):
    cupy = gpu.cupy()
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        return cupy.empty(count, "float32")


ARRAYS = {
    "push": lambda: gpu.cupy().empty(3000, "float32"),
    "two-shot": lambda: gpu.cupy().empty(gpu.COUNTS[2], "float32"),
    "large": lambda: gpu.cupy().empty(1 << 26, "float32"),
    "staged": lambda: unexportable(1 << 24),
    "strided": lambda: gpu.cupy().empty((1 << 14, 1 << 10), "float32")[::2],
}


def until_it_fails(comm, x):
    """Returns the error, after checking that it is right about x."""
    while True:
        try:
            failed_earlier = False
            x.fill(1)
            comm.all_reduce(x)
            failed_earlier = comm._dispatcher.session.member.halted()
            comm.synchronize()
            assert x.min() == x.max() == comm.size
        except clique.CliqueError as error:
            gpu.cupy().cuda.get_current_stream().synchronize()
            if "begun to overwrite" in str(error):
                assert gpu.cupy().isnan(x).all()
                with clique.init(rank=0, size=1) as alone:
                    assert "not been filled" in str(harness.caught(alone.all_reduce, x))
                    x.fill(np.nan)
                    alone.all_reduce(x)
            else:
                assert x.min() == x.max() and (x.max() == 1 or failed_earlier), x
            return error


@pytest.mark.parametrize("array", ARRAYS)
def test_input_is_whole_or_said_to_be_torn_and_refused(ranks, array):
    def rank(comm):
        torn = 0
        with gpu.new_stream():
            x = ARRAYS[array]()
            x.fill(1), gpu.cupy().isnan(x).all(), x.min() == x.max(), x.max() == 1
            for round in range(8):
                for _ in range(3):
                    comm.all_reduce(x, "max")
                comm.all_reduce(x), comm.synchronize(), comm.barrier()
                if comm.rank == round % 3:
                    threading.Timer(0.01 + round * 3e-4, comm.abort).start()
                torn += "overwrite" in str(until_it_fails(comm, x))
                comm = comm.shrink()
                x.fill(1)
        comm.close()
        return torn

    print("torn:", ranks.run(rank))


def test_failure_between_two_rounds_of_a_staged_call_marks_its_input(ranks):
    def rank(comm):
        x = gpu.cupy().ones(2 * 600_000_000, "float32")[::2]  # for 9 rounds
        comm.all_reduce(x, "max"), comm.synchronize()
        gpu.keep_busy(0), comm.barrier()

        def abort_after_the_first():
            deadline = time.monotonic() + 10
            with gpu.new_stream():
                while x[0].get() == 1 and time.monotonic() < deadline:
                    pass
            comm.abort("on purpose")

        if comm.rank == 1:
            threading.Thread(target=abort_after_the_first).start()
        error = harness.caught(lambda: (comm.all_reduce(x), comm.synchronize(), comm.barrier()))
        assert "begun to overwrite" in str(error)
        with comm.shrink() as survivors:
            start = x[:1000]
            assert "not been filled" in str(harness.caught(survivors.all_reduce, start))
            start.fill(1)
            assert (survivors.all_reduce(start) == 3).all()

    ranks.run(rank)


def test_death_of_the_rank_that_works_for_all(ranks):
    if ranks.kind != "processes":
        pytest.skip("only there may a rank die with work in flight")

    def rank(comm):
        x = ARRAYS["large"]()
        x.fill(1), gpu.cupy().isnan(x).all(), x.min() == x.max(), x.max() == 1
        comm.all_reduce(x), comm.synchronize(), comm.barrier()
        if comm.rank == 0:
            threading.Timer(0.05, harness.die).start()
        return until_it_fails(comm, x).ranks

    assert ranks.run(rank, deaths=[0])[1:] == [[0], [0]]


def test_call_that_finished_before_the_failure_keeps_its_result(ranks):
    def rank(comm):
        arrays = [gpu.mine(comm, count) for count in gpu.COUNTS for _ in range(3)]
        works = [comm.all_reduce(x, async_op=True) for x in arrays]
        gpu.cupy().cuda.runtime.deviceSynchronize()
        comm.barrier()
        if comm.rank == 1:
            comm.abort()
        harness.eventually(comm._dispatcher.session.member.halted)
        for work in works:
            gpu.check(comm, work.wait())
        if comm.rank == 0:
            assert "overwrite" not in str(harness.caught(comm.barrier))
            for x in arrays:
                gpu.check(comm, x)

    ranks.run(rank)  # rank 2 leaves its `with` block, and has nothing to raise


@pytest.mark.parametrize("count", gpu.COUNTS, ids=list(gpu.BYTES))
def test_leaving_a_with_block_raises_the_failure_of_the_last_call(ranks, count):
    if ranks.kind == "threads":
        pytest.skip("one thread queues the work of all, so no stream can be late")

    def rank(comm):
        gpu.keep_busy(0)
        x = comm.all_reduce(gpu.mine(comm, count), "max")
        comm.synchronize()
        try:
            with comm:
                comm.timeout = 0.1
                gpu.keep_busy(0.5 * (comm.rank == 2))
                comm.all_reduce(x, "max")
        except clique.CollectiveTimeoutError as error:
            return error.ranks
        gpu.check(comm, x, op="max")  # the late rank may find its peers' data waiting

    assert ranks.run(rank)[:2] == [[2]] * 2


def test_sent_array_is_held_until_it_is_read_also_after_repeated_collectives(ranks):
    def rank(comm):
        with gpu.new_stream():
            gpu.keep_busy(0)
            x = gpu.mine(comm, 250)
            for _ in range(50):
                comm.all_reduce(x, "max")
            y = gpu.mine(comm, gpu.COUNTS[2])
            comm.synchronize()
            if comm.rank == 0:
                sent = weakref.ref(y)
                comm.send(y, 1, async_op=True)
                del y
                time.sleep(0.45)
                assert sent() is not None
                comm.synchronize()
                gpu.poison(gpu.mine(comm, gpu.COUNTS[2]))
            elif comm.rank == 1:
                gpu.keep_busy(0.8)
                comm.recv(y, 0)
                reference.assert_same_bits(gpu.download(y), reference.data(0, y.size))
            comm.barrier()

    ranks.run(rank)


def test_roots_and_counts_in_arrays_count_at_every_call(ranks):
    def rank(comm):
        import torch

        for root in (0, 1, 2, 0):
            x = torch.full((6,), float(comm.rank), device="cuda")
            assert comm.broadcast(x, torch.tensor(root)).tolist() == [root] * 6
            counts = np.roll([1, 2, 3], root) if root else np.array([2, 2, 2])
            for given in (torch.tensor(counts), gpu.upload(counts)):
                assert len(comm.reduce_scatter(x, counts=given)) == counts[comm.rank]

    ranks.run(rank)


def test_time_spent_suspended_does_not_count_on_the_gpu(ranks, tmp_path):
    def rank(comm):
        with gpu.new_stream():
            x = gpu.mine(comm, 250)
            graph = gpu.capture(comm, lambda: comm.all_reduce(x))
            comm.timeout = 0.7
            if comm.rank == 2:
                harness.eventually((tmp_path / "resumed").exists)
            graph.launch()
            (tmp_path / f"launched{comm.rank}").touch()
            gpu.check(comm, x)
            comm.timeout = 30
            comm.barrier()

    ranks.start(rank)
    harness.eventually(lambda: len(list(tmp_path.iterdir())) == 2, 60)
    for number, seconds in [(0, 0.1), (signal.SIGSTOP, 1), (signal.SIGCONT, 0.05)]:
        for process in ranks.processes:
            os.kill(process.pid, number)
        time.sleep(seconds)
    (tmp_path / "resumed").touch()
    ranks.results()


def test_interrupt_at_points_all_through_gpu_calls_and_then_shrink(ranks):
    require_whole_with_statements()
    if ranks.kind == "threads":
        pytest.skip("signals go to the main thread")

    def calls(comm, x, y):
        comm.all_reduce(x, "max"), comm.all_reduce(x, "max", async_op=True).wait()
        work = comm.send(x, (comm.rank + 1) % 3, async_op=True)
        comm.recv(y, (comm.rank - 1) % 3), work.wait(), comm.synchronize()

    def rank(comm):
        from clique_client._core.process_state import present

        for point in itertools.count(0, 41):
            x, y = (gpu.mine(comm, gpu.COUNTS[2]) for _ in range(2))
            gpu.check(comm, comm.all_reduce(gpu.mine(comm, 250)))
            comm.barrier()
            landed = []
            with contextlib.suppress(clique.AbortedError, KeyboardInterrupt):
                if comm.rank:
                    calls(comm, x, y)
                else:
                    with interrupting_at(point) as landed:
                        calls(comm, x, y)
            comm = comm.shrink()
            if not any(members(comm, len(landed))) or point > 1500:
                break
        comm.close()
        harness.eventually(lambda: not present)
        return point

    assert min(ranks.run(rank)) > 200
