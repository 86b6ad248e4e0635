"""Types, array libraries and streams, for each kind of barrier."""

import threading
import time

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import reference

pytestmark = gpu.on(("processes", 3), ("mps", 3), ("threads", 3))


def test_every_type_and_op_in_every_algorithm(ranks):
    sizes = list(gpu.BYTES.values())[:3] if ranks.kind == "mps" else [40_004]

    def rank(comm):
        for dtype, op in reference.REDUCTIONS:
            inputs = [reference.data(peer, 997, dtype) for peer in range(comm.size)]
            if dtype in reference.FLOATS:
                special = (reference.special(peer, comm.size, dtype) for peer in range(comm.size))
                inputs = [np.concatenate(pair) for pair in zip(special, inputs, strict=True)]
            want = reference.reduce(inputs, op)
            for nbytes in sizes:
                count = max(nbytes // dtype.itemsize, 400)
                x = comm.all_reduce(gpu.upload(np.resize(inputs[comm.rank], count)), op)
                reference.assert_same_bits(gpu.download(x), np.resize(want, count), (dtype, op))

    ranks.run(rank)


def test_torch_tensors_on_torchs_stream_and_in_its_graphs(ranks):
    torch = pytest.importorskip("torch")
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")

    def rank(comm):
        import torch

        def data(count, round):
            values = reference.data(comm.rank, count, reference.BFLOAT16, round)
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)

        def check(x, round):
            want = reference.expected(comm.size, x.numel(), reference.BFLOAT16, round)
            reference.assert_same_bits(x.view(torch.int16).cpu().numpy(), want.view(np.int16))

        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            tensors = [data(2 * count, 0).cuda() for count in gpu.COUNTS]
            for x in tensors:
                torch.cuda._sleep(2_000_000)
                assert comm.all_reduce(x) is x
                check(x, 0)
            comm.barrier()
            graph = torch.cuda.CUDAGraph()
            threaded = len(set(comm._dispatcher.session.processes)) == 1
            if threaded:  # torch captures one graph at a time
                return comm.stats()["staged_calls"]
            with torch.cuda.graph(graph, stream=stream):
                sums = [comm.all_reduce(x.clone()) for x in tensors]
            for round in (1, 2):
                for x in tensors:
                    x.copy_(data(x.numel(), round))
                graph.replay()
                for x in sums:
                    check(x, round)
        return comm.stats()["staged_calls"]

    assert ranks.run(rank) == [0] * 3


def test_arrays_that_offer_only_a_protocol_are_ordered_after_their_producer(ranks):
    class Interface:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    class Pack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def rank(comm):
        gpu.keep_busy(0)
        other = gpu.new_stream()
        for wrap in (Interface, Pack):
            with gpu.new_stream():
                values, x = gpu.mine(comm, 400_000), gpu.mine(comm, 400_000, round=9)
                gpu.keep_busy(0.02)
                x.data.copy_from_async(values.data, x.nbytes)
                wrapped = wrap(x)
                assert comm.all_reduce(wrapped, stream=other) is wrapped
                comm.synchronize()
                gpu.check(comm, x)

    ranks.run(rank)


def test_a_running_producer_and_an_allocator_that_reuses_the_input(ranks):
    def rank(comm):
        cupy, side = gpu.cupy(), gpu.new_stream()
        gpu.keep_busy(0)
        for count in gpu.COUNTS:
            values, result = gpu.mine(comm, count), cupy.empty(count, "float32")
            x = cupy.empty(count, "float32")
            gpu.download(values)
            with side:
                gpu.keep_busy(0.01 * (comm.rank + 1))
                x.data.copy_from_async(values.data, x.nbytes)
            work = comm.all_reduce(x, out=result, stream=side, async_op=True)
            del x
            gpu.poison(cupy.empty(count, "float32"))  # would be x's block, were it free
            assert work.wait() is result
            gpu.check(comm, result)

    ranks.run(rank)


def test_calls_on_two_streams_run_in_call_order(ranks):
    def rank(comm):
        streams = [gpu.new_stream(), gpu.new_stream()]
        gpu.keep_busy(0)
        for count in gpu.COUNTS:
            x = gpu.mine(comm, count)
            gpu.download(x)
            for call in range(4):
                with streams[(call + comm.rank) % 2]:
                    gpu.keep_busy(0.005 * (call == 0))
                    comm.all_reduce(x)
            comm.synchronize()
            want = reference.expected(comm.size, count)
            for _ in range(3):
                want = reference.reduce([want] * comm.size)
            reference.assert_same_bits(gpu.download(x), want)

    ranks.run(rank)


def test_two_communicators_at_once_are_independent(ranks):
    names = [clique.unique_id(), clique.unique_id()]

    def rank(number):
        # Both are set up first: loading kernels and mapping memory wait for the whole GPU.
        comms = [clique.init(name, rank=number, size=3, timeout=20) for name in names]
        for comm in comms:
            gpu.check_every_algorithm(comm)
        finished = []

        def drive(comm, first):
            with gpu.new_stream():
                for round in range(first, first + 3):
                    gpu.check_every_algorithm(comm, round)
            finished.append(comm)

        threads = [threading.Thread(target=drive, args=(c, 5 * i)) for i, c in enumerate(comms)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for comm in comms:
            comm.close()
        return len(finished)

    ranks.start_raw(rank)
    assert ranks.results() == [2] * 3


def test_a_call_and_close_return_while_the_gpu_is_busy_and_the_result_still_comes(ranks):
    def rank(comm):
        with gpu.new_stream() as stream:
            gpu.keep_busy(0)
            gpu.check_every_algorithm(comm)
            arrays = [comm.all_reduce(gpu.mine(comm, count)) for count in gpu.COUNTS]
            for x in arrays:
                gpu.write(x, reference.data(comm.rank, x.size, round=1))
            comm.synchronize()
            comm.barrier()
            gpu.keep_busy(0.5 * (comm.rank == 1))
            for x in arrays:
                comm.all_reduce(x)
            comm.close()
            assert not stream.done
            for x in arrays:
                gpu.check(comm, x, 1)

    ranks.run(rank)


def test_a_barrier_on_the_device_holds_the_stream_and_not_the_host(ranks):
    def rank(comm):
        with gpu.new_stream() as stream:
            gpu.keep_busy(0)
            comm.barrier(device="cuda")
            comm.synchronize()
            comm.barrier()
            gpu.keep_busy(0.4 * (comm.rank == 2))
            comm.barrier(device="cuda:0")
            time.sleep(0.1)
            held = not stream.done
            comm.synchronize()
            return held, stream.done

    assert ranks.run(rank) == [(True, True)] * 3


def test_a_late_rank_can_fill_the_gpu_while_the_others_wait(ranks):
    def rank(comm):
        with gpu.new_stream():
            gpu.keep_busy(0)
            gpu.check_every_algorithm(comm)
            for count in [*gpu.COUNTS, 1 << 20]:
                x = gpu.mine(comm, count)
                if comm.rank == 0:
                    gpu.keep_busy(0.01)
                    gpu.keep_busy(1e-4, blocks=2000, threads=1024)
                gpu.check(comm, comm.all_reduce(x))

    ranks.run(rank)


def test_counters_wrap_with_a_late_rank(ranks):
    names = {2**31 - 6: clique.unique_id(), 2**32 - 6: clique.unique_id()}

    def rank(number):
        from clique_client._bootstrap import session

        gpu.keep_busy(0)
        for first, name in names.items():
            with clique.init(name + "/before", rank=number, size=3) as everybody:
                session.FIRST_COUNT = first
                comm = clique.init(name, rank=number, size=3, timeout=20)
                everybody.barrier()
                session.FIRST_COUNT = 0
                everybody.barrier()
            with comm:
                for round in range(8):
                    gpu.keep_busy(0.002 * (round % 3 == number))
                    gpu.check_every_algorithm(comm, round)

    ranks.start_raw(rank)
    ranks.results()


def test_bad_arguments_are_refused_and_the_clique_goes_on(ranks):
    def rank(comm):
        x = gpu.mine(comm, 8)
        with pytest.raises(ValueError, match="overlaps itself"):
            comm.all_reduce(gpu.cupy().broadcast_to(x, (2, 8)))
        with pytest.raises(ValueError, match="different devices"):
            comm.all_reduce(x, out=np.empty(8, "float32"))
        with pytest.raises(TypeError, match="stream"):
            comm.all_reduce(x, stream="default")
        with pytest.raises(ValueError, match="no CUDA device 99"):
            comm.barrier(device="cuda:99")
        gpu.check(comm, comm.all_reduce(x))

    ranks.run(rank)
