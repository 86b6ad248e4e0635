"""Expandable segments, staging that grows, and mappings that outlive their tensors."""

import ctypes
import threading
import weakref

import numpy as np
import pytest

import harness
import reference
import stand_in
from clique_client._core.process_state import Finalizer
from stand_in import PIECE_BYTES
from stand_in_tools import check, mine

PIECES = 20  # more than go to the peers in one turn
PER_PIECE = PIECE_BYTES // 4


class Segment:
    def __init__(self, gpu):
        self.base = gpu.reserve(PIECES * PIECE_BYTES)
        self.starts = range(self.base, self.base + PIECES * PIECE_BYTES, PIECE_BYTES)
        for start in self.starts:
            gpu.map_piece(start)
        self.free = Finalizer(self, list, map(gpu.unmap_piece, self.starts))

    def array(self, comm, stream, start, count, round):
        host = np.frombuffer(
            (ctypes.c_float * count).from_address(self.base + 4 * start), "float32"
        )
        host[:] = reference.data(comm.rank, count, round=round)
        return stand_in.Array(host, stream)


def until_in_place(comm, make):
    """Every call is right, whichever ranks still stage it."""
    for round in range(2000):
        before = comm.stats()["staged_calls"]
        check(comm, comm.all_reduce(make(round)), round)
        if not comm.all_reduce(np.array([comm.stats()["staged_calls"] - before]))[0]:
            return round
    raise AssertionError("the array is still being staged")


def test_a_segment_is_staged_until_it_is_mapped_and_then_used_in_place(run):
    def rank(comm, gpu, stream):
        segment, count = Segment(gpu), (PIECES - 1) * PER_PIECE
        assert until_in_place(comm, lambda n: segment.array(comm, stream, 100, count, n)) > 0
        # Any array within the same pieces needs nothing new.
        assert (
            until_in_place(comm, lambda n: segment.array(comm, stream, 3 * PER_PIECE - 1, 9, n))
            == 0
        )
        misses = comm.stats()["export_misses"]
        segment.free()
        harness.eventually(lambda: comm.stats()["exports"] == comm.stats()["imports"] == 0)
        comm.barrier()
        return misses

    assert run(rank) == [0, 1, 1]


@pytest.mark.parametrize("piece", [0, 1, 2])
def test_a_piece_that_is_mapped_anew_is_not_taken_for_the_old(run, piece):
    def rank(comm, gpu, stream):
        segment = Segment(gpu)
        for _ in range(3):
            until_in_place(comm, lambda n: segment.array(comm, stream, 5, 2 * PER_PIECE + 5, n))
            gpu.map_piece(segment.starts[piece])

    run(rank)


def test_a_piece_is_exported_only_in_a_call_on_an_array_that_lies_in_it(run):
    """At any other time its allocator may be unmapping it, which crashes the driver."""

    def rank(comm, gpu, stream):
        from clique_client._gpu import exports

        segment, real, caller = Segment(gpu), gpu.descriptor_of, threading.current_thread()
        pieces, exported = range(PIECES), []

        def descriptor_of(piece):
            exported.append(
                threading.current_thread() is caller and segment.starts.index(piece) in pieces
            )
            return real(piece)

        def array(round):
            return segment.array(comm, stream, 0, len(pieces) * PER_PIECE, round)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "descriptor_of", descriptor_of)
            patch.setattr(exports, "_OPEN_DESCRIPTORS", 3)
            check(comm, comm.all_reduce(array(0)))
            for count in (2, PIECES):
                pieces = range(count)
                until_in_place(comm, array)
        return exported

    for exported in run(rank)[1:]:
        assert len(exported) >= PIECES and all(exported)


def test_a_graph_keeps_its_export_when_another_of_its_pieces_is_freed(run):
    def rank(comm, gpu, stream):
        segment = Segment(gpu)
        until_in_place(comm, lambda n: segment.array(comm, stream, 0, 3 * PER_PIECE, n))
        staged = comm.stats()["staged_calls"]
        gpu.begin_capture(stream)
        comm.all_reduce(x := segment.array(comm, stream, 0, 100, 7))
        graph = gpu.end_capture(stream)
        gpu.unmap_piece(segment.starts[2])
        for _ in range(2):
            comm._dispatcher.gpu._sharing.sweep(), comm.barrier()
        gpu.replay(graph, stream)
        check(comm, x, 7)
        gpu.destroy_graph(graph)
        harness.eventually(lambda: comm.stats()["exports"] == comm.stats()["imports"] == 0)
        comm.barrier()
        return comm.stats()["staged_calls"] - staged

    assert run(rank) == [0] * 3


@pytest.mark.parametrize("room", [True, False], ids=["on the GPU", "on the host if that is full"])
def test_staging_grows_with_the_calls_and_goes_when_it_is_idle(run, room):
    def rank(comm, gpu, stream):
        from clique_client._gpu import staging
        from clique_client._runtime.base import DeviceError

        def held():
            return comm.stats()["device_bytes" if room else "shared_bytes"]

        def full(nbytes):
            raise DeviceError("out of memory")

        before, most = held(), 0
        with pytest.MonkeyPatch.context() as patch:
            if not room:
                patch.setattr(gpu, "allocate", full)
            for count in (3_000_000, 4_000_000):
                out = stand_in.upload(np.zeros(3 * count, "float32"), stream, comm.rank != 1)
                comm.all_gather(mine(comm, stream, count=count), out=out), comm.synchronize()
                want = np.concatenate([reference.data(r, count) for r in range(3)])
                reference.assert_same_bits(out.host, want)
                most = held() - before
            patch.setattr(staging, "_IDLE_SECONDS", 0)
            harness.eventually(lambda: held() == before)
        comm.barrier()
        return most >= 48_000_000

    assert run(rank) == [False, True, False]


def test_a_long_all_reduce_goes_in_rounds_whoever_stages_it(run):
    def rank(comm, gpu, stream):
        from clique_client._gpu import executor

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(executor, "ROUND_BYTES", 1024)
            with comm.split(0) as team:
                check(team, team.all_reduce(mine(comm, stream, exportable=comm.rank != 1)))
                x = team.broadcast(mine(comm, stream, exportable=comm.rank != 2), 1)
                team.synchronize()
        reference.assert_same_bits(x.host, reference.data(1, x.host.size))

    run(rank)


def test_peers_unmap_a_large_allocation_before_its_dropped_tensor_is_freed(run):
    class Storage:
        pass

    def rank(comm, gpu, stream):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "memory_bytes", 8 << 20)
            patch.setattr("clique_client._gpu.exports._UNMAPPING_SECONDS", 10)
            arrays = [mine(comm, stream, count=count) for count in (1000, 1 << 19)]
            storages = [Storage(), Storage()]
            for x, storage in zip(arrays, storages, strict=True):
                x.untyped_storage = weakref.ref(storage)
                check(comm, comm.all_reduce(x))
            del storage
            comm.barrier()
            opened, counts = len(gpu.opened), []
            for index in range(2):
                storages[index] = None
                comm.barrier()
                counts.append(opened - len(gpu.opened))
                comm.barrier()
        return counts

    assert run(rank)[0] == [0, 4]


def test_a_small_allocation_is_staged_until_the_one_before_it_is_closed(run):
    def rank(comm, gpu, stream):
        from clique_client._gpu import frees

        staged = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("clique_client._gpu.small_allocations._BLOCK_BYTES", 2 << 20)
            patch.setitem(frees.at_rest, "the test", lambda: len(staged) >= 2)
            for round in range(3):
                x = mine(comm, stream, round, 7777)
                address = x.host.ctypes.data
                check(comm, comm.all_reduce(x), round)
                staged.append(comm.stats()["staged_calls"])
                del x
                harness.eventually(lambda at=address: not gpu.buffer_id(at))
                if round:
                    harness.eventually(lambda: not comm.stats()["imports"])
                comm.barrier()
        return staged

    assert run(rank) == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_an_export_that_one_rank_refuses_holds_up_no_later_one(run):
    def rank(comm, gpu, stream):
        from clique_client._runtime.base import DeviceError

        def refuse(*_):
            raise DeviceError("refused")

        sharing, segment = comm._dispatcher.gpu._sharing, Segment(gpu)
        with pytest.MonkeyPatch.context() as patch:
            if comm.rank != 1:  # rank 0 is too slow to see the descriptors
                patch.setattr(sharing.imports, "_map", refuse if comm.rank else lambda *_: None)
            comm.barrier()
            if comm.rank == 1:
                sharing.exports.find(segment.base, 400, 0b101, segment, False)
                harness.eventually(lambda: not sharing.exports._passing)
            comm.barrier()
        later = Segment(gpu)
        until_in_place(comm, lambda n: later.array(comm, stream, 0, 100, n))

    run(rank)


def test_through_host_memory_every_length_is_right(run):
    def rank(comm, gpu, stream):
        from clique_client._runtime.base import DeviceError

        def refuse(_):
            raise DeviceError("no room")

        with pytest.MonkeyPatch.context() as patch, comm.split(0) as team:
            patch.setattr("clique_client._gpu.peer_access._warned", ["already"])
            with pytest.MonkeyPatch.context() as set_up:
                set_up.setattr(gpu, "allocate_shareable", refuse)
                team.barrier(device="cuda")
            for count in (10, 1_500_000):
                out = stand_in.upload(np.zeros(3 * count, "float32"), stream)
                team.all_gather(x := mine(comm, stream, count=count), out=out)
                check(team, team.all_reduce(x))
                want = np.concatenate([reference.data(r, count) for r in range(3)])
                reference.assert_same_bits(out.host, want)
            return team.stats()["host_fallback"]

    assert run(rank) == [1] * 3
