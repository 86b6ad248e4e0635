"""Calls that leave their arrays to torch's allocator, as `torch_ops` makes them."""

import os
import weakref

import pytest

import harness
import stand_in
from clique_kernels import _host
from stand_in_tools import MIXED, PROCESSES, check, mine


@pytest.mark.parametrize("place", [PROCESSES, MIXED], ids=str)
def test_a_graph_then_holds_no_array_unless_ranks_are_threads(run):
    def rank(comm, gpu, stream):
        check(comm, comm.all_reduce(mine(comm, stream)))
        memory = [mine(comm, stream, round) for round in range(2)]
        alive = []
        gpu.begin_capture(stream)
        for ordered, x in zip((True, False), memory, strict=True):
            tensor = stand_in.Array(x.host, stream)
            tensor.untyped_storage = lambda host=x.host: host
            _host.set_frees_are_ordered(ordered)
            comm.all_reduce(tensor)
            alive.append(weakref.ref(tensor))
        del tensor
        graph = gpu.end_capture(stream)
        held = [each() is not None for each in alive]
        gpu.replay(graph, stream)
        gpu.synchronize_stream(stream)
        for round, x in enumerate(memory):
            check(comm, x, round)
        gpu.destroy_graph(graph)
        harness.eventually(lambda: alive[1]() is None)
        return os.getpid(), held

    processes, held = zip(*run(rank), strict=True)
    assert list(held) == [[len(set(processes)) < len(processes), True]] * len(held)
