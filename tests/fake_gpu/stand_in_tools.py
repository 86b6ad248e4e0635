"""Placements on the stand-in, and what the ranks use."""

import pytest

import harness
import reference
import stand_in

COUNT = 1001
PROCESSES, THREADS, MIXED = (3, 1), (3, 3), (4, 2)  # ranks, and how many share a process
everywhere = pytest.mark.parametrize("place", [PROCESSES, THREADS, MIXED], ids=str)


def mine(comm, stream, round=0, count=COUNT, **options):
    return stand_in.upload(reference.data(comm.rank, count, round=round), stream, **options)


def check(comm, x, round=0):
    comm.synchronize()
    reference.assert_same_bits(x.host, reference.expected(comm.size, x.host.size, round=round))


def let_run(comm, gpu, *streams):
    """Until whatever is free to run too early has done so. It may pass through several ranks."""
    for _ in range(4):
        harness.eventually(lambda: all(map(gpu.stands_still, streams)))
        comm.barrier()
