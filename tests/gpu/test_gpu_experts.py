"""all_reduce with a codec, and expert dispatch and combine, wherever the ranks are."""

import numpy as np
import pytest

import clique_client as clique
import codec_checks
import expert_checks as checks
import gpu_tools as gpu
import harness
import logfmt_model
import torch_ranks
from expert_checks import Shape
from reference import assert_same_bits

pytestmark = gpu.on(("processes", 4), ("mps", 4), ("threads", 3))


def on_own_streams(ranks, function):
    def work(comm):
        with gpu.new_stream():
            return function(comm)

    return ranks.run(work, timeout=15)


def test_all_reduce_with_a_codec_gives_the_bits_of_the_host(ranks):
    def work(comm):
        for count in (0, 1, 129, 400, 100_001):
            codec_checks.all_reduce_is_exact(comm, gpu, count)
        codec_checks.all_reduce_is_exact(comm, gpu, 20_001, "avg", limit=1.0)
        codec_checks.all_reduce_takes_any_layout(comm, gpu)
        codec_checks.stats_count_what_is_sent(comm, gpu)
        x = np.tile(logfmt_model.gaussian(1_000_001, comm.rank), 17)  # more than the staging holds
        there = comm.all_reduce(gpu.upload(x), codec="logfmt10")
        assert_same_bits(gpu.download(there), comm.all_reduce(x, codec="logfmt10"))

    on_own_streams(ranks, work)


def test_every_option_matches_the_model(ranks):
    on_own_streams(ranks, lambda comm: checks.every_option(comm, gpu))


def test_ids_and_weights_of_any_type_and_arrays_of_any_layout(ranks):
    on_own_streams(ranks, lambda comm: checks.any_types_and_layouts(comm, gpu))


def test_dispatch_fills_the_arrays_that_it_is_given(ranks):
    on_own_streams(ranks, lambda comm: checks.into_given_arrays(comm, gpu))


def test_a_buffer_is_not_reused_while_a_peer_reads_it(ranks):
    def work(comm):
        gpu.keep_busy(0)
        checks.several_in_flight(comm, gpu, lambda: gpu.keep_busy(0.005))

    on_own_streams(ranks, work)


def test_a_layer_matches_one_process(ranks):
    ranks.run(lambda comm: checks.layer_matches_one_process(comm, "cuda"))


def test_graphs_replay_with_new_routes_between_eager_calls(ranks):
    def work(comm):
        shape = Shape(2 * comm.size, 384, 8, 3)
        exchange, made = clique.ExpertExchange(comm, *shape), []

        def everybody(round):
            return [checks.batch(shape, rank, round, 8) for rank in range(comm.size)]

        inputs = x, ids, weights = [gpu.upload(array) for array in everybody(0)[comm.rank]]
        y = gpu.upload(checks.answers(comm, shape, everybody(0)))

        def calls():  # the exchange's first, so that its buffers are made during the capture
            made.append(exchange.dispatch(x, ids, fp8=True))
            made.append(exchange.dispatch(x, ids))
            made.append(exchange.combine(y, weights, made[1], codec="logfmt10"))
            comm.all_reduce(x, codec="logfmt10")

        comm.barrier(device="cuda")
        comm.synchronize()
        graph = gpu.capture(comm, calls)
        for round in range(1, 6):
            batches = everybody(round)
            answers = checks.answers(comm, shape, batches)
            for there, array in zip([*inputs, y], [*batches[comm.rank], answers], strict=True):
                gpu.write(there, array)
            comm.barrier()
            graph.launch(gpu.cupy().cuda.get_current_stream())
            checks.check_dispatched(comm, gpu, shape, batches, made[0], fp8=True)
            checks.check_dispatched(comm, gpu, shape, batches, made[1])
            assert_same_bits(gpu.download(made[2]), checks.combined(batches[comm.rank], np.inf))
            total = codec_checks.expected_sum([batch.x for batch in batches])
            assert_same_bits(gpu.download(x).ravel(), total)
            comm.barrier()
            if round % 2:
                checks.round_trip(comm, gpu, exchange, shape, round)

    on_own_streams(ranks, work)


@pytest.mark.parametrize(("wrong", "words"), [(2**40, "out of range"), (1, "that token has twice")])
def test_a_wrong_id_fails_the_clique_with_its_place_and_the_survivors_go_on(ranks, wrong, words):
    def work(comm):
        shape = Shape(2 * comm.size, 128, 4, 2)
        x, ids, _ = checks.batch(shape, comm.rank, 0, 4)
        ids[2] = (1, wrong if comm.rank == 1 else 0)

        def dispatch():
            clique.ExpertExchange(comm, *shape).dispatch(gpu.upload(x), gpu.upload(ids))
            comm.synchronize()

        error = harness.caught(dispatch)
        with comm.shrink() as survivors:
            checks.round_trip(survivors, gpu, clique.ExpertExchange(survivors, *shape), shape, 0)
        return error

    for error in on_own_streams(ranks, work):
        assert isinstance(error, clique.AbortedError), error
        assert f"rank 1 aborted the clique: topk_idx[2, 1] is expert {wrong}, which" in str(error)
        assert words in str(error)


@torch_ranks.needs_torch
def test_ddp_hook_averages_gradients_with_the_codec(ranks):
    if ranks.kind == "threads":
        pytest.skip("a process has one default group")
    torch_ranks.in_group(4, lambda: codec_checks.ddp_hook_averages("cuda", None), ranks=ranks)


def test_without_peer_access_everything_goes_through_host_memory(ranks):
    def work(comm):
        from clique_client._runtime.base import DeviceError
        from clique_client._runtime.cuda import CudaRuntime

        def refuse(*_):
            raise DeviceError("no peer access")

        with pytest.MonkeyPatch.context() as patch:
            if comm.rank == 1:
                patch.setattr(CudaRuntime, "map", refuse)
            codec_checks.stats_count_what_is_sent(comm, gpu)
        codec_checks.all_reduce_is_exact(comm, gpu, 10_001)
        shape = Shape(2 * comm.size, 256, 7, 3)
        checks.round_trip(comm, gpu, clique.ExpertExchange(comm, *shape), shape, 0, True, np.inf)
        return comm.stats()["host_fallback"]

    assert all(on_own_streams(ranks, work))
