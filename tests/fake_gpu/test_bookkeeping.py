"""The GPU engine's order, holds, caches and failures, on the stand-in in `stand_in.py`."""

import signal
import time
import weakref

import numpy as np
import pytest

import clique_client as clique
import harness
import reference
import stand_in
from clique_kernels.shapes import EXPORT_ROWS
from stand_in_tools import COUNT, check, everywhere, let_run, mine


def outlives_a_sweep(held):
    time.sleep(0.5)
    return held() is not None


@everywhere
def test_a_call_does_not_overtake_one_on_another_stream(run):
    def rank(comm, gpu, stream):
        other = gpu.create_stream()
        x, y, z = (mine(comm, None, round) for round in range(3))
        release = gpu.hold(stream)
        comm.all_reduce(x, out=y, stream=stream)
        comm.all_reduce(y, "max", out=z, stream=other)
        let_run(comm, gpu, stream, other)
        release()
        check(comm, z)

    run(rank)


@everywhere
def test_a_call_runs_after_its_arrays_producer_and_before_whoever_waits_for_it(run):
    def rank(comm, gpu, stream):
        other = gpu.create_stream()
        x, values = mine(comm, stream), reference.data(comm.rank, COUNT, round=1)
        release = gpu.hold(stream) if comm.rank == comm.size - 1 else lambda: None
        gpu.launch(lambda: np.copyto(x.host, values), stream)
        comm.all_reduce(x, stream=other, async_op=True).wait()
        seen = gpu.launch(x.host.copy, stream)
        let_run(comm, gpu, stream, other)
        release()
        check(comm, stand_in.Array(seen.result()), 1)

    run(rank)


@everywhere
def test_a_dropped_array_lives_until_its_call_ends_and_no_longer(run):
    def rank(comm, gpu, stream):
        outs, inputs, releases = [mine(comm, stream, 9) for _ in range(2)], [], []
        for round, out in enumerate(outs):
            releases.append(gpu.hold(stream))
            comm.all_reduce(x := mine(comm, stream, round), out=out)
            inputs.append(weakref.ref(x.host))
            del x
        for round, out in enumerate(outs):
            assert inputs[round]() is not None
            releases[round]()
            harness.eventually(lambda round=round: inputs[round]() is None)
            reference.assert_same_bits(out.host, reference.expected(comm.size, COUNT, round=round))

    run(rank)


@everywhere
def test_closing_does_not_cut_off_queued_calls_and_then_lets_go(run):
    def rank(comm, gpu, stream):
        release = gpu.hold(stream)
        x = comm.all_reduce(mine(comm, stream))
        comm.close()
        release()
        gpu.synchronize_stream(stream)
        reference.assert_same_bits(x.host, reference.expected(comm.size, COUNT))
        held = weakref.ref(x.host)
        del x
        harness.eventually(lambda: held() is None and not gpu.opened)

    run(rank)


def test_an_address_that_comes_back_is_not_taken_for_the_old_memory(run):
    def rank(comm, gpu, stream):
        addresses = set()
        for round in range(4):
            x = mine(comm, stream, round, 5 * COUNT)  # of a length that no other test frees
            addresses.add(x.host.ctypes.data)
            for half in np.array_split(x.host, 2):
                comm.all_reduce(stand_in.Array(half, stream))
            check(comm, x, round)
            del x, half
            harness.eventually(lambda: not any(map(gpu.buffer_id, addresses)))
        stats = comm.stats()
        return len(addresses), stats["export_misses"], stats["export_hits"], stats["staged_calls"]

    assert run(rank) == [(1, 0, 0, 0), (1, 4, 4, 0), (1, 4, 4, 0)]  # rank 0 works for all


def test_a_full_table_evicts_and_every_mapping_is_closed_once(run):
    def rank(comm, gpu, stream):
        arrays = [mine(comm, stream, round) for round in range(EXPORT_ROWS + 20)]
        for round in range(len(arrays)):
            check(comm, comm.all_reduce(arrays[round]), round)
        arrays[0].host[:] = reference.data(comm.rank, COUNT)
        check(comm, comm.all_reduce(arrays[0]))  # it has been evicted
        assert comm.stats()["exports"] == EXPORT_ROWS * bool(comm.rank)
        harness.eventually(lambda: len(gpu.opened) <= 2 * EXPORT_ROWS + 2)  # and the probes
        comm.barrier()
        del arrays
        harness.eventually(lambda: comm.stats()["imports"] == comm.stats()["exports"] == 0)
        comm.barrier()
        return comm.stats()["imports_closed"], comm.stats()["staged_calls"]

    assert run(rank) == [(2 * (EXPORT_ROWS + 21), 0), (0, 0), (0, 0)]


def test_eviction_spares_an_array_that_is_in_constant_use(run):
    def rank(comm, gpu, stream):
        often, *others = (mine(comm, stream) for _ in range(EXPORT_ROWS + 5))
        for x in others:
            comm.all_reduce(often, "max"), comm.all_reduce(x), comm.synchronize()
        return comm.stats()["export_misses"]

    assert run(rank) == [0, EXPORT_ROWS + 5, EXPORT_ROWS + 5]


def test_eviction_spares_what_queued_calls_use(run):
    def rank(comm, gpu, stream):
        release = gpu.hold(stream)
        arrays = [comm.all_reduce(mine(comm, stream, round)) for round in range(EXPORT_ROWS + 5)]
        release()
        for round, x in enumerate(arrays):
            check(comm, x, round)
        return comm.stats()["staged_calls"]

    assert run(rank) == [0, 5, 5]


def test_a_graph_holds_its_arrays_until_it_is_destroyed(run):
    def rank(comm, gpu, stream):
        x, out = mine(comm, stream), mine(comm, stream, 1)
        gpu.begin_capture(stream)
        comm.all_reduce(x, out=out)
        graph, held = gpu.end_capture(stream), weakref.ref(x.host)
        del x
        assert outlives_a_sweep(held)
        gpu.replay(graph, stream)
        check(comm, out)
        gpu.destroy_graph(graph)
        harness.eventually(lambda: held() is None)

    run(rank)


@pytest.mark.parametrize("count", [COUNT, 9_000_001], ids=["in the workspace", "beyond it"])
def test_only_the_rank_whose_memory_has_no_handle_stages(run, count):
    def rank(comm, gpu, stream):
        check(comm, comm.all_reduce(mine(comm, stream, count=count, exportable=comm.rank != 1)))
        return comm.stats()["staged_calls"]

    assert run(rank) == [0, 1, 0]


def test_where_handles_do_not_open_at_set_up_all_arrays_are_staged(run):
    def rank(comm, gpu, stream):
        gpu.opens_handles = False
        try:
            with comm.split(0) as team:
                for count in (COUNT, 9_000_001):
                    check(team, team.all_reduce(mine(comm, stream, count=count)))
                return team.stats()["staged_calls"]
        finally:
            gpu.opens_handles = True

    assert run(rank) == [0, 2, 2]


def test_a_handle_that_does_not_open_later_fails_the_clique_and_writes_nothing(run):
    def rank(comm, gpu, stream):
        gpu.opens_handles = False
        x = mine(comm, stream)
        gpu.may_open.clear(), comm.barrier(), comm.all_reduce(x), comm.barrier()
        gpu.may_open.set()
        error = harness.caught(comm.synchronize)
        gpu.opens_handles = True
        assert "rank 0 aborted the clique: the driver would not map" in str(error)
        reference.assert_same_bits(x.host, reference.data(comm.rank, COUNT))

    run(rank)


@everywhere
def test_staging_leaves_the_gaps_of_a_strided_array_alone(run):
    def rank(comm, gpu, stream):
        whole, want = mine(comm, stream).host, reference.data(comm.rank, COUNT)
        comm.all_reduce(stand_in.Array(whole[::-3], stream))
        comm.synchronize()
        want[::-3] = reference.expected(comm.size, COUNT)[::-3]
        reference.assert_same_bits(whole, want)

    run(rank)


@everywhere
def test_an_abort_leaves_queued_inputs_whole_or_marked_and_refused(run):
    def rank(comm, gpu, stream):
        direct = mine(comm, stream)
        reduced, received = (stand_in.Array(mine(comm, stream).host[::2], stream) for _ in range(2))
        release = gpu.hold(stream)
        comm.all_reduce(direct), comm.all_reduce(reduced), comm.broadcast(received, 0)
        comm.barrier()
        comm.abort("on purpose")
        release()
        with pytest.raises(clique.AbortedError, match="on purpose") as raised:
            comm.synchronize()
        reference.assert_same_bits(direct.host, reference.data(comm.rank, COUNT))
        reference.assert_same_bits(reduced.host, reference.data(comm.rank, COUNT)[::2])
        assert ("begun to overwrite" in str(raised.value)) == bool(comm.rank)
        with comm.shrink() as survivors, survivors.split(min(comm.rank, 1)) as team:
            if comm.rank:
                assert "not been filled" in str(harness.caught(team.all_reduce, received))
            received.host[:] = reference.data(comm.rank, received.host.size)
            check(survivors, survivors.all_reduce(received))

    run(rank)


def test_after_a_failure_arrays_live_until_a_late_worker_is_done(run, tmp_path):
    def rank(comm, gpu, stream):
        release = gpu.hold(stream) if comm.rank == 0 else None
        held = weakref.ref(comm.all_reduce(mine(comm, stream)).host)
        let_run(comm, gpu, stream)
        if release:
            harness.eventually(lambda: len(list(tmp_path.iterdir())) == 2, 20)
            release()
        else:
            comm.timeout = 0.2
        try:
            assert harness.caught(comm.synchronize).ranks == [0]
            assert release or outlives_a_sweep(held)
        finally:
            (tmp_path / str(comm.rank)).touch()
        harness.eventually(lambda: held() is None)

    run(rank)


def test_different_lengths_are_a_mismatch_before_anything_is_written(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream, count=COUNT + (comm.rank == 1))
        with pytest.raises(clique.MismatchError, match=rf"all_reduce\({COUNT + 1} x float32"):
            comm.all_reduce(x), comm.synchronize()
        gpu.synchronize_stream(stream)
        reference.assert_same_bits(x.host, reference.data(comm.rank, x.host.size))

    run(rank)


def test_a_mismatch_of_replays_names_both_calls(run):
    def rank(comm, gpu, stream):
        graphs = []
        for count in (100, 200):
            gpu.begin_capture(stream)
            comm.all_reduce(mine(comm, stream, count=count))
            graphs.append(gpu.end_capture(stream))
        gpu.replay(graphs[comm.rank == 2], stream)
        with pytest.raises(clique.MismatchError) as raised:
            gpu.synchronize_stream(stream)
            comm.synchronize()
        for graph in graphs:
            gpu.destroy_graph(graph)
        assert all(f"all_reduce({count} x" in str(raised.value) for count in (100, 200))

    run(rank)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_frees_the_streams_that_wait_at_gates(run, victim):
    def rank(comm, gpu, stream):
        if comm.rank == victim:
            gpu.hold(stream)
        x = comm.all_reduce(mine(comm, stream))
        with pytest.raises(clique.PeerLostError) as raised:
            comm.barrier()
            if comm.rank == victim:
                harness.die()
            comm.synchronize()
        gpu.synchronize_stream(stream)
        with comm.shrink() as survivors:
            reference.assert_same_bits(x.host, reference.data(comm.rank, COUNT))
            check(survivors, survivors.all_reduce(mine(survivors, stream)))
        return raised.value.ranks

    results = run(rank, deaths=[victim])
    assert results.pop(victim) == harness.Died(-signal.SIGKILL)
    assert results == [[victim]] * 2


@pytest.mark.parametrize("place", [(64, 64), (64, 16)], ids=str)
def test_64_ranks_overflow_no_mask_and_no_kernels_argument(run):
    def rank(comm, gpu, stream):
        x = comm.all_reduce(mine(comm, stream, exportable=comm.rank != 63))
        pieces = 100 * comm.rank + np.arange(64)
        swapped, joined = (stand_in.upload(0 * pieces, stream) for _ in range(2))
        comm.all_to_all(stand_in.upload(pieces, stream), out=swapped)
        comm.all_gather(stand_in.upload(pieces[:1], stream), out=joined)
        check(comm, x)
        assert (swapped.host == 100 * np.arange(64) + comm.rank).all()
        assert (joined.host == 100 * np.arange(64)).all()

    run(rank)
