"""IPC handles, their caches, and staging where there are none."""

import gc
import random
import time

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference
from clique_kernels.shapes import EXPORT_ROWS

pytestmark = gpu.on(("processes", 2), ("mps", 2))
COUNT = 600_001  # in an allocation of over 2 MiB, and for the two-shot kernel


def unpooled(count, dtype="float32", allocator=None):
    """An array in an allocation of its own, which is freed with it."""
    cupy = gpu.cupy()
    with cupy.cuda.using_allocator(allocator or cupy.cuda.memory._malloc):
        return cupy.empty(count, dtype)


def keep_rows(comm, count):
    rows = comm._dispatcher.gpu._sharing.exports._free_rows
    while len(rows) > count:
        rows.pop()


def refill(comm, x, round):
    gpu.write(x, reference.data(comm.rank, x.size, x.dtype, round))
    return x


@pytest.mark.parametrize("reallocating", [{1}, {0, 1}], ids=["one", "all"])
def test_an_address_that_comes_back_is_a_cache_miss(ranks, reallocating):
    def rank(comm):
        x, addresses = unpooled(COUNT), []
        for round in range(6):
            if comm.rank in reallocating:
                del x
                x = unpooled(COUNT)
            addresses.append(x.data.ptr)
            gpu.check(comm, comm.all_reduce(refill(comm, x, round)), round)
            comm.synchronize()
        return addresses, comm.stats()

    addresses, stats = ranks.run(rank)[1]
    assert len(set(addresses)) < len(addresses)
    assert (stats["export_misses"], stats["staged_calls"]) == (6, 0)


def test_small_allocations_that_take_each_others_bytes_are_all_right(ranks):
    """The driver packs them into blocks, and will not open one over another that is still open."""

    def rank(comm):
        draw, live = random.Random(0), []
        for round in range(300):
            live.append(x := refill(comm, unpooled(draw.choice([128, 25_000, 200_000])), round))
            comm.broadcast(x, round % 2), comm.synchronize()
            reference.assert_same_bits(
                gpu.download(x), reference.data(round % 2, x.size, round=round)
            )
            while len(live) > draw.randrange(5):
                live.pop(draw.randrange(len(live)))
        return comm.stats()["staged_calls"]

    assert 0 < ranks.run(rank)[1] < 300


def test_arrays_at_different_offsets_of_one_block_share_a_handle(ranks):
    def rank(comm):
        host = reference.data(7, 4 * COUNT)
        block = unpooled(host.size)
        gpu.write(block, host)
        for round in range(3):
            start = round * (COUNT + 64) + 4 * comm.rank
            comm.all_reduce(refill(comm, block[start : start + COUNT], round))
            host[start : start + COUNT] = reference.expected(comm.size, COUNT, round=round)
        reference.assert_same_bits(gpu.download(block), host)
        return comm.stats()["export_misses"], comm.stats()["export_hits"]

    assert ranks.run(rank)[1] == (1, 2)


def test_ten_times_the_capacity_stays_bounded_and_every_mapping_is_closed_once(ranks):
    def rank(comm):
        comm.barrier(device="cuda")
        keep_rows(comm, 8)
        arrays = [unpooled(COUNT) for _ in range(80)]
        for round in range(len(arrays)):
            gpu.check(comm, comm.all_reduce(refill(comm, arrays[round], round)), round)
            assert comm.stats()["exports"] <= 8 < EXPORT_ROWS
        comm.synchronize()
        harness.eventually(lambda: comm.stats()["imports"] <= 8)
        comm.barrier()
        del arrays
        harness.eventually(lambda: comm.stats()["imports"] == comm.stats()["exports"] == 0)
        comm.barrier()
        return comm.stats()

    stats = ranks.run(rank)[0]
    assert (stats["imports_opened"], stats["imports_closed"], stats["staged_calls"]) == (80, 80, 0)


def test_a_live_graph_keeps_its_handles_and_the_rest_is_staged(ranks):
    def rank(comm):
        with gpu.new_stream():
            comm.barrier(device="cuda")
            keep_rows(comm, 2)
            *captured, other = (refill(comm, unpooled(COUNT), 0) for _ in range(3))
            graph = gpu.capture(comm, lambda: [comm.all_reduce(x) for x in captured])
            gpu.check(comm, comm.all_reduce(other))
            staged = comm.stats()["staged_calls"]
            graph.launch()
            for x in captured:
                gpu.check(comm, x)
            del graph
            gc.collect()
            harness.eventually(lambda: not comm._dispatcher.gpu._inflight.graphs)
            gpu.check(comm, comm.all_reduce(refill(comm, other, 1)), 1)
            return staged, comm.stats()["staged_calls"]

    assert ranks.run(rank)[1] == (1, 1)


@pytest.mark.parametrize("unexportable", [{1}, {0, 1}], ids=["one", "all"])
def test_memory_that_cannot_be_exported_is_staged(ranks, unexportable):
    def rank(comm):
        allocator = gpu.cupy().cuda.malloc_async if comm.rank in unexportable else None
        for count in (COUNT, 9_000_001, 70_000_001):  # in the workspace, beyond it, in two rounds
            x = refill(comm, unpooled(count, allocator=allocator), 0)
            gpu.check(comm, comm.all_reduce(x))
        gpu.keep_busy(0)
        gpu.cupy().cuda.runtime.deviceSynchronize()
        return comm.stats()["staged_calls"], "cannot be exported" in comm.explain(x)

    # Rank 0's arrays need no handle where it works for all.
    staging = unexportable - ({0} if ranks.kind == "processes" else set())
    assert ranks.run(rank) == [(3, True) if r in staging else (0, False) for r in range(2)]


def test_where_handles_do_not_open_all_arrays_are_staged(ranks):
    def rank(comm):
        runtime = comm._dispatcher.gpu_on(0)._runtime
        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                export = runtime.export
                patch.setattr(runtime, "export", lambda at: (*export(at)[:2], b"\1" * 64))
                patch.setattr("clique_client._gpu.peer_access._known_words", {})
            for count in (COUNT, 9_000_001):
                gpu.check(comm, comm.all_reduce(refill(comm, unpooled(count), 0)))
        return comm.stats()["staged_calls"]

    assert ranks.run(rank)[1] == 2


def test_a_handle_that_does_not_open_after_its_call_is_queued_fails_the_clique(ranks):
    def rank(comm):
        comm.barrier(device="cuda")
        x, runtime = refill(comm, unpooled(COUNT), 0), comm._dispatcher.gpu._runtime
        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                export = runtime.export
                patch.setattr(runtime, "export", lambda at: (*export(at)[:2], b"\1" * 64))
                patch.setattr("clique_client._gpu.export.Export.pieces_mapped", lambda *_: [0])
            with pytest.raises(clique.AbortedError, match=r"rank 0 .* would not map a peer's"):
                comm.all_reduce(x), comm.synchronize()
        reference.assert_same_bits(gpu.download(x), reference.data(comm.rank, COUNT))

    ranks.run(rank)


def test_peer_access_that_does_not_work_sends_all_ranks_through_host_memory(ranks):
    def rank(comm):
        from clique_client._runtime.cuda import CudaRuntime

        real = CudaRuntime.map

        def map_other_memory(runtime, address, nbytes, fd):
            with open(runtime.allocate_shareable(nbytes), "rb", buffering=0) as other:
                real(runtime, address, nbytes, other.fileno())

        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                patch.setattr(CudaRuntime, "map", map_other_memory)
            gpu.check_every_algorithm(comm)
            held = comm.stats()
            time.sleep(0.3 * comm.rank)
            joined = comm.all_gather(gpu.mine(comm, 3_000_000))  # it needs more
            unpooled(1)  # whose free waits for the GPU
            joined = gpu.download(joined)
            reference.assert_same_bits(joined[3_000_000:], reference.data(1, 3_000_000))
        return held, comm.explain(gpu.mine(comm, COUNT))

    for stats, path in ranks.run(rank):
        assert (stats["host_fallback"], stats["device_bytes"]) == (1, 0)
        assert stats["shared_bytes"] <= 16 << 20
        assert "through host memory" in path and "does not work" in path


def test_an_array_of_over_four_gibibytes(ranks):
    def rank(comm):
        piece = 1 << 20
        x = unpooled((1 << 32) + 3 * piece, "uint8")
        starts = [0, (1 << 31) - piece // 2, (1 << 32) - piece // 2, x.size - piece]
        for round, start in enumerate(starts):
            refill(comm, x[start : start + piece], round)
        comm.all_reduce(x)
        for round, start in enumerate(starts):
            gpu.check(comm, x[start : start + piece], round)
        comm.synchronize()
        return np.array([comm.stats()["device_bytes"], comm.stats()["shared_bytes"]])

    assert all((held <= [64 << 20, 16 << 20]).all() for held in ranks.run(rank))


@pytest.mark.parametrize("room", [True, False], ids=["on the GPU", "on the host if that is full"])
def test_messages_that_cannot_be_exported_are_staged(ranks, room):
    counts = (5, 9_000_001, COUNT)

    def rank(comm):
        from clique_client._runtime.cuda import CudaRuntime

        peer, real = 1 - comm.rank, CudaRuntime.allocate
        comm.barrier(device="cuda")
        before = comm.stats()["device_bytes"]
        sent = [
            refill(comm, unpooled(n, allocator=gpu.cupy().cuda.malloc_async), 0) for n in counts
        ]
        with pytest.MonkeyPatch.context() as patch:
            if not room:
                patch.setattr(
                    CudaRuntime, "allocate", lambda self, n: real(self, n << 20 * (n > 1e6))
                )
            works = [comm.send(x, peer, async_op=True) for x in sent]
            for count in counts:
                x = comm.recv(unpooled(count), peer)
                reference.assert_same_bits(gpu.download(x), reference.data(peer, count))
            for work in works:
                work.wait()
        gpu.cupy().cuda.runtime.deviceSynchronize()
        return comm.stats()["device_bytes"] - before

    assert [held >= 4 * sum(counts) for held in ranks.run(rank)] == [room] * 2
