"""send and recv on the GPU."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference

pytestmark = gpu.on(("processes", 3), ("mps", 3), ("threads", 3), ("mixed", 4))


def move(comm, x, **options):
    """From rank 0 to the last."""
    last = comm.size - 1
    if comm.rank in (0, last):
        return (comm.recv if comm.rank else comm.send)(x, last - comm.rank, **options)


def check(comm, x, dtype="float32", round=0):
    if comm.rank == comm.size - 1:
        reference.assert_same_bits(gpu.download(x), reference.data(0, x.size, dtype, round))


@pytest.mark.parametrize("first", [0, 2])
def test_a_blocking_call_returns_before_the_peer_has_made_its_own(ranks, first):
    if ranks.kind in ("threads", "mixed"):
        pytest.skip("threads wait on the host")

    def rank(comm):
        comm.barrier(device="cuda"), move(comm, gpu.mine(comm, 9)), comm.synchronize()
        arrays = [gpu.mine(comm, count) for count in gpu.COUNTS * 5]
        gpu.download(arrays[0])
        comm.rank == first or comm.barrier()
        for x in arrays:
            move(comm, x)
        comm.rank != first or comm.barrier()
        for x in arrays:
            check(comm, x)

    ranks.run(rank, timeout=10)


def test_any_length_and_alignment_whichever_kernel_copies(ranks):
    def rank(comm):
        draw = random.Random(1)
        with gpu.new_stream():
            gpu.keep_busy(0), comm.barrier(device="cuda")
            for round, nbytes in enumerate([0, 1, 15, 16, 32768, 32769, 70_001, 20_000_003] * 4):
                starts = [draw.choice([0, 0, 16, 4, 1]) for _ in range(comm.size)]
                whole, start = gpu.upload(np.full(nbytes + 48, 7, "uint8")), starts[comm.rank]
                x = whole[start : start + nbytes]
                gpu.write(x, reference.data(comm.rank, nbytes, "uint8", round))
                gpu.keep_busy(0.005 * (bool(comm.rank) == draw.choice([False, True])))
                move(comm, x), check(comm, x, "uint8", round)
                around = np.delete(gpu.download(whole), slice(start, start + nbytes))
                assert (around == 7).all()

    ranks.run(rank, timeout=20)


@pytest.mark.parametrize("count", [4, 40_000])
@pytest.mark.parametrize("captured", [False, True])
def test_kernels_that_start_together_copy_once(ranks, count, captured):
    """Each rank overwrites its array as soon as the message is through, and passes it back."""

    def rank(comm):
        last, rounds = comm.size - 1, 2000 if ranks_kind == "mps" else 200
        with gpu.new_stream() as stream:
            x, y = gpu.upload(np.zeros(count, "int32")), gpu.upload(np.zeros(count, "int32"))
            gpu.cupy().add(y, 0, out=x)
            comm.barrier(device="cuda"), comm.synchronize(), comm.barrier()

            def step():
                if comm.rank in (0, last):
                    work = comm.recv(y, last - comm.rank, async_op=True)
                    comm.send(x, last - comm.rank), work.wait()
                    gpu.cupy().add(y, 1, out=x)

            graph = gpu.capture(comm, step) if captured else None
            for _ in range(rounds):
                graph.launch() if captured else step()
            stream.synchronize(), comm.barrier()
            assert (gpu.download(x) == rounds * (comm.rank in (0, last))).all()

    ranks_kind = ranks.kind
    ranks.run(rank, timeout=20)


def test_a_graph_that_never_waits_for_its_message_is_an_error(ranks):
    def rank(comm):
        with gpu.new_stream() as stream:
            x = gpu.mine(comm, 9)
            comm.barrier(device="cuda"), move(comm, x), comm.synchronize()
            graph = gpu.capture(comm, lambda: move(comm, x, async_op=True))
            for _ in range(2 * (comm.rank == 0)):
                graph.launch()
            stream.synchronize()
            harness.eventually(comm._dispatcher.session.member.halted)
            return str(harness.caught(comm.synchronize))

    assert all("had not been waited for" in text for text in ranks.run(rank))


def test_messages_need_no_third_rank_and_no_wait_for_the_gpu(ranks):
    def rank(comm):
        if comm.rank >= 2:
            return
        with gpu.new_stream() as stream:
            gpu.keep_busy(0)
            arrays = [gpu.mine(comm, count, round=tag) for tag, count in enumerate(gpu.COUNTS)]
            for late in (0, 0.5):
                gpu.keep_busy(late * (comm.rank == 0))
                if comm.rank == 0:
                    works = [comm.send(x, 1, tag, async_op=True) for tag, x in enumerate(arrays)]
                    for work in works:
                        work.wait()
                else:
                    for tag, x in reversed(list(enumerate(arrays))):
                        gpu.poison(x)
                        comm.recv(x, 0, tag)
                assert not (late and stream.done)
                for tag, x in enumerate(arrays):
                    reference.assert_same_bits(
                        gpu.download(x), reference.data(0, x.size, round=tag)
                    )

    ranks.run(rank)


@pytest.mark.parametrize("fault", ["absent", "other graph"])
def test_replayed_messages_never_hang(ranks, fault):
    def rank(comm):
        with gpu.new_stream() as stream:
            arrays = [gpu.mine(comm, count) for count in (100, 200)]
            post = [lambda x: comm.send(x, 1), lambda x: comm.recv(x, 0), lambda x: 0][
                min(comm.rank, 2)
            ]
            graphs = [gpu.capture(comm, lambda x=x: post(x)) for x in arrays]
            comm.timeout = 0.3
            if comm.rank == 1 or (comm.rank == 0 and fault != "absent"):
                graphs[comm.rank].launch()
            stream.synchronize()
            harness.eventually(comm._dispatcher.session.member.halted)
            with pytest.raises(clique.CliqueError) as raised:
                comm.synchronize()
            return raised.value

    error = ranks.run(rank)[1]
    assert isinstance(error, clique.CollectiveTimeoutError) and " x float32" in str(error)
    assert error.ranks == [0] or fault != "absent"


def test_blocking_messages_from_several_threads_mix_with_queued_ones(ranks):
    def rank(comm):
        if comm.rank >= 2:
            return
        peer = 1 - comm.rank

        def converse(tag):
            with gpu.new_stream():
                for round in range(20):
                    x, got = gpu.mine(comm, 1000 + tag, round=round), gpu.mine(comm, 1000 + tag)
                    if (round + tag) % 3 == 0:
                        work = comm.send(x, peer, tag, async_op=True)
                        comm.recv(got, peer, tag)
                        work.wait()
                    else:
                        for call, array in [(comm.send, x), (comm.recv, got)][:: peer * 2 - 1]:
                            call(array, peer, tag)
                    reference.assert_same_bits(
                        gpu.download(got), reference.data(peer, got.size, round=round)
                    )

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(converse, range(3)))

    ranks.run(rank)


def test_a_blocking_message_times_out_on_its_peer(ranks):
    def rank(comm):
        comm.timeout = 0.3
        if comm.rank:
            return harness.eventually(comm._dispatcher.session.member.halted)
        with pytest.raises(clique.CollectiveTimeoutError) as raised:
            comm.send(gpu.mine(comm, 9), 1), comm.synchronize()
        assert raised.value.ranks == [1]

    ranks.run(rank)
