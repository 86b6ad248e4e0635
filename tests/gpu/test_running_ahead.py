"""A GPU call waits for no peer on the host, and no peer writes after it has ended."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference

pytestmark = gpu.on(("processes", 3), ("mps", 3))


def unpooled(comm, count, round=0, allocator=None):
    cupy = gpu.cupy()
    with cupy.cuda.using_allocator(allocator or cupy.cuda.memory._malloc):
        return gpu.mine(comm, count, round=round)


@pytest.mark.parametrize("late", [0, 2])
def test_calls_on_new_arrays_return_while_a_peer_is_stopped(ranks, late, tmp_path):
    pid = ranks.processes[late].pid

    def rank(comm):
        gpu.check(comm, comm.all_reduce(gpu.mine(comm, 250)))
        comm.broadcast(gpu.mine(comm, 250), 0), comm.synchronize()
        arrays = [unpooled(comm, count) for count in gpu.COUNTS]
        arrays.append(unpooled(comm, 9_000_001, allocator=gpu.cupy().cuda.malloc_async))
        sends = [(comm.rank + 2 * peer) % 3 * 700_000 for peer in range(3)]
        receives = [(peer + 2 * comm.rank) % 3 * 700_000 for peer in range(3)]
        x, out = gpu.upload(np.full(sum(sends), comm.rank)), gpu.upload(np.full(sum(receives), -1))
        gpu.download(x), comm.barrier()
        if comm.rank == late:
            os.kill(pid, signal.SIGSTOP)
        else:
            harness.eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        for each in arrays:
            comm.all_reduce(each)
        comm.all_to_all(x, out=out, send_counts=sends, recv_counts=receives)
        (tmp_path / str(comm.rank)).touch()
        if comm.rank == 1:
            harness.eventually(lambda: len(list(tmp_path.iterdir())) == 2)
            os.kill(pid, signal.SIGCONT)
        for each in arrays:
            gpu.check(comm, each)
        assert (gpu.download(out) == np.repeat(range(3), receives)).all()

    ranks.run(rank)


@pytest.mark.parametrize("rows", [1, 2_000_000])
def test_lengths_that_differ_in_an_all_to_all_are_named(ranks, rows):
    def rank(comm):
        comm.barrier(device="cuda")
        receives = [rows + (comm.rank == 2 and peer == 1) for peer in range(3)]
        x = gpu.mine(comm, 3 * rows)
        with pytest.raises(clique.MismatchError) as raised:
            comm.all_to_all(x, send_counts=[rows] * 3, recv_counts=receives), comm.synchronize()
        return str(raised.value)

    for message in ranks.run(rank):
        assert f"rank 1 sends rank 2 {4 * rows} B, but rank 2 expects {4 * rows + 4} B" in message


def test_a_timeout_blames_the_end_of_a_chain_of_waits(ranks):
    def rank(comm):
        x = comm.all_reduce(gpu.mine(comm, 250))
        comm.synchronize(), comm.barrier()
        comm.timeout = 0.3 if comm.rank == 0 else 30
        with pytest.raises(clique.CollectiveTimeoutError, match="all_reduce") as raised:
            if comm.rank == 1:
                comm.recv(np.zeros(1), 2)
            elif comm.rank == 2:
                harness.eventually(comm._dispatcher.session.member.halted)
            comm.all_reduce(x), comm.synchronize()
        return raised.value.ranks

    assert ranks.run(rank) == [[2]] * 3


@pytest.mark.parametrize("count", [gpu.COUNTS[2], 1 << 26], ids=["two-shot", "large"])
def test_no_peer_writes_an_array_after_its_failed_call_has_ended(ranks, count):
    """The array is used again at once after each call, as a caching allocator would have it."""

    def rank(comm):
        x, seen = (gpu.cupy().zeros(count, "float32") for _ in range(2))
        gpu.cupy().maximum(seen, x, out=seen), x.fill(1), seen.any()
        for round in range(10):
            comm.all_reduce(x), comm.synchronize(), comm.barrier()
            comm._dispatcher.gpu.aftermath.is_dealt_with = True  # marking would hide a late write
            if comm.rank == round % 3:
                threading.Timer(0.005 + round * 7e-4, comm.abort).start()
            with pytest.raises(clique.AbortedError):
                while True:
                    x.fill(1), comm.all_reduce(x), x.fill(0)
                    gpu.cupy().maximum(seen, x, out=seen)
            x.fill(0), time.sleep(0.01)
            assert not seen.any() and not x.any()
            comm = comm.shrink()
        comm.close()

    ranks.run(rank)


def test_a_collective_may_be_crossed_with_a_message(ranks):
    def rank(comm):
        x, y = gpu.mine(comm, gpu.COUNTS[2]), gpu.mine(comm, 250)
        comm.all_reduce(gpu.mine(comm, 250)), comm.synchronize()
        side = gpu.new_stream()
        if comm.rank == 1:
            reference.assert_same_bits(gpu.download(comm.recv(y, 0)), reference.data(0, 250))
        work = comm.all_reduce(x, stream=side, async_op=True)
        if comm.rank == 0:
            comm.send(y, 1)
        gpu.check(comm, work.wait())

    ranks.run(rank, timeout=5)


def test_a_graph_may_use_symmetric_memory_that_has_been_freed(ranks):
    def rank(comm):
        with gpu.new_stream():
            shared = comm.empty(gpu.COUNTS[2], "float32", device="cuda")
            x = shared if comm.rank == 1 else gpu.mine(comm, shared.size)
            graph = gpu.capture(comm, lambda: comm.all_reduce(x))
            comm.free(shared)
            del shared
            time.sleep(0.2), comm.barrier()
            gpu.write(x, reference.data(comm.rank, x.size))
            graph.launch()
            gpu.check(comm, x)

    ranks.run(rank)


def test_memory_may_be_freed_while_a_peer_needs_a_posted_recv(ranks):
    """The free waits for the GPU, and would hold up the launch that the sender is waiting for."""

    def rank(comm):
        x, y = gpu.mine(comm, 250), gpu.mine(comm, 250)
        comm.all_reduce(gpu.mine(comm, 250)), comm.synchronize(), comm.barrier()
        if comm.rank == 0:
            time.sleep(0.3), comm.send(y, 1)
        work = comm.recv(y, 0, async_op=True) if comm.rank == 1 else None
        comm.all_reduce(x)
        gpu.cupy().cuda.runtime.free(gpu.cupy().cuda.runtime.malloc(1))
        gpu.check(comm, x)
        if work:
            reference.assert_same_bits(gpu.download(work.wait()), reference.data(0, 250))

    ranks.run(rank, timeout=5)
