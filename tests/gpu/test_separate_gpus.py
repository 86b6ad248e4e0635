"""What ranks do with a GPU each, rehearsed on one GPU by giving them different UUIDs."""

import copy

import pytest

import gpu_tools as gpu
import harness
import mix
import reference

pytestmark = gpu.on(("mps", 2), ("threads", 2))
COUNT = gpu.COUNTS[3]


def apart(comm):
    """Before the first GPU call. Returns the rank's own runtime."""
    gpu.keep_busy(0)
    engine = comm._dispatcher.gpu_on(0)
    runtime = engine._runtime = copy.copy(engine._runtime)
    runtime.uuid = bytes([comm.rank + 1]) * 16
    comm._dispatcher.session.usage.gpu[:] = runtime.uuid
    comm.barrier()
    return runtime


def messages_each_way(comm):
    for sender in (0, 1, 0):
        x = gpu.mine(comm, COUNT)
        comm.send(x, 1 - sender) if comm.rank == sender else comm.recv(x, sender)
        reference.assert_same_bits(gpu.download(x), reference.data(sender, COUNT))
    return comm.stats()["staged_calls"]


def test_large_calls_work_on_the_arrays_themselves(ranks):
    def rank(comm):
        apart(comm)
        with gpu.new_stream():
            arrays = [gpu.mine(comm, count) for count in (*gpu.COUNTS, 3_000_001)]
            gpu.download(arrays[0]), comm.barrier()
            for x in arrays:
                gpu.check(comm, comm.all_reduce(x))
            comm.barrier()
        return comm.stats()["staged_calls"], comm.explain(x)

    for staged, path in ranks.run(rank):
        assert not staged and "a GPU of its own" in path and "no copy" in path


def test_a_random_mix_of_calls_matches_numpy(ranks):
    if ranks.kind == "threads":
        pytest.skip("in one context, a thread that frees memory holds up a spinning peer")

    def rank(comm):
        apart(comm)
        mix.Mix(comm, gpu.OnGpu(), seed=7, longest=6_000_000).run(1000)
        return comm.stats()["gpu_calls"]

    assert all(ranks.run(rank))


def test_a_pipeline_that_makes_no_collective_sends_directly(ranks):
    def rank(comm):
        apart(comm)
        return messages_each_way(comm)

    assert ranks.run(rank) == [0, 0]


def test_messages_avoid_peer_access_that_does_not_work_and_warn_once(ranks):
    def rank(comm):
        from clique_client._gpu import peer_access

        runtime = apart(comm)
        if comm.rank == 1:
            zeros = gpu.cupy().zeros(1, "uint32")
            gpu.download(zeros)
            runtime.open_handle = runtime.reach_own = lambda _: zeros.data.ptr
            runtime.close_handle = lambda _: None
            peer_access._warned.clear()
        return messages_each_way(comm), peer_access._warned

    (sent, _), (received, warnings) = ranks.run(rank)
    assert sent == received == 3
    assert warnings == ["peer access to rank 0 does not work"]


def test_one_ranks_setting_turns_peer_access_off(ranks):
    if ranks.kind == "threads":
        pytest.skip("threads have one environment")

    def rank(comm):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CLIQUE_PEER_ACCESS", "no")
            assert "must be 0 or 1" in str(harness.caught(comm.barrier, device="cuda"))
            patch.setenv("CLIQUE_PEER_ACCESS", str(comm.rank))
            apart(comm)
        staged = messages_each_way(comm)
        gpu.check_every_algorithm(comm)
        return staged, comm.stats()["host_fallback"], comm.explain(gpu.mine(comm, COUNT))

    for staged, fallback, path in ranks.run(rank):
        assert (staged, fallback) == (3, 1) and "rank 0: CLIQUE_PEER_ACCESS is 0" in path
