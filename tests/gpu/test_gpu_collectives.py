"""The calls besides all_reduce: graphs, staging, messages, symmetric memory, teams and recovery."""

import gc
import random
import time

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference

pytestmark = gpu.on(("processes", 3), ("mps", 3), ("threads", 3))


def everybody(count, round=0):
    return [reference.data(rank, count, round=round) for rank in range(3)]


def expected(rank, count, round=0):
    """What `every_call` gives this rank."""
    inputs = everybody(count, round)
    total = reference.reduce(inputs)
    return {
        "reduce": total if rank == 1 else None,
        "all_gather": np.concatenate(inputs),
        "reduce_scatter": np.split(total, 3)[rank],
        "all_to_all": np.concatenate([np.split(x, 3)[rank] for x in inputs]),
        "gather": np.concatenate(inputs) if rank == 2 else None,
        "scatter": np.split(inputs[0], 3)[rank],
        "ring": inputs[rank - 1],
        "broadcast": inputs[2],
    }


def every_call(comm, x, outs):
    comm.reduce(x, root=1, out=outs["reduce"])
    comm.all_gather(x, out=outs["all_gather"])
    comm.reduce_scatter(x, out=outs["reduce_scatter"])
    comm.all_to_all(x, out=outs["all_to_all"])
    comm.gather(x, 2, out=outs["gather"])
    comm.scatter(x if comm.rank == 0 else None, 0, out=outs["scatter"])
    sending = comm.send(x, (comm.rank + 1) % 3, async_op=True)
    comm.recv(outs["ring"], (comm.rank - 1) % 3)
    sending.wait()
    comm.broadcast(x, 2)


def outputs(comm, x):
    wanted = expected(comm.rank, x.size)
    empty = gpu.cupy().empty
    outs = {name: None if w is None else empty(w.shape, w.dtype) for name, w in wanted.items()}
    return outs | {"broadcast": x}


def check(comm, outs, count, round=0):
    for name, want in expected(comm.rank, count, round).items():
        if want is not None:
            reference.assert_same_bits(gpu.download(outs[name]), want, f"{name}, round {round}")


@pytest.mark.parametrize("count", [999, 1_200_003])
def test_every_call_replays_in_a_graph(ranks, count):
    def rank(comm):
        with gpu.new_stream():
            x = gpu.mine(comm, count)
            outs = outputs(comm, x)
            graph = gpu.capture(comm, lambda: every_call(comm, x, outs))
            for round in range(20 if count < 1000 else 3):
                gpu.write(x, reference.data(comm.rank, count, round=round))
                every_call(comm, x, outs) if round % 3 == 1 else graph.launch()
                check(comm, outs, count, round)
            comm.barrier()
            return comm.stats()["staged_calls"]

    assert ranks.run(rank) == [0] * 3


@pytest.mark.parametrize("count", [999, 30_000, 300_000, 1_200_000])
def test_calls_are_right_whichever_arrays_and_streams_each_rank_brings(ranks, count):
    def rank(comm):
        streams, own = [gpu.new_stream(), gpu.new_stream()], random.Random(comm.rank)
        arrays = [gpu.mine(comm, count), gpu.mine(comm, count), gpu.mine(comm, count + 1)[1:]]
        outs = outputs(comm, arrays[0])
        gpu.download(arrays[0])
        for round in range(12):
            x = own.choice(arrays) if round > 3 else arrays[0]
            with own.choice(streams):
                gpu.write(x, reference.data(comm.rank, count, round=round))
                total = comm.all_reduce(x, out=gpu.cupy().empty_like(x), async_op=round % 2)
                every_call(comm, x, outs)
                check(comm, outs | {"broadcast": x}, count, round)
                gpu.check(comm, total.wait() if round % 2 else total, round)

    ranks.run(rank)


def test_every_call_is_staged_in_rounds_where_memory_cannot_be_exported(ranks):
    count = 3 * 1_500_001

    def rank(comm):
        cupy = gpu.cupy()
        pool = cupy.get_default_memory_pool()
        with cupy.cuda.using_allocator(cupy.cuda.malloc_async if comm.rank else pool.malloc):
            x = gpu.mine(comm, count)
            outs = outputs(comm, x)
        every_call(comm, x, outs)
        check(comm, outs, count)
        return comm.stats()["staged_calls"]

    assert ranks.run(rank)[1] == (0 if ranks.kind == "threads" else 9)


def test_torch_tensors_come_back_as_tensors_and_use_symmetric_memory(ranks):
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CUDA build of torch")

    def rank(comm):
        import torch

        array = comm.empty((4, 1 << 18), "float32", "cuda")
        x = torch.as_tensor(array, device="cuda")
        assert x.data_ptr() == array.data.ptr
        x.copy_(torch.from_numpy(reference.data(comm.rank, x.numel())).view(4, -1))
        gathered = comm.all_gather(x)
        assert isinstance(gathered, torch.Tensor)
        want = np.concatenate(everybody(x.numel()))
        reference.assert_same_bits(gathered.cpu().numpy().ravel(), want)
        theirs = comm.peer(x[1].view(torch.bfloat16), 2)
        want = everybody(x.numel())[2].reshape(4, -1)[1]
        reference.assert_same_bits(theirs.view(torch.float32).cpu().numpy(), want)
        comm.barrier()

    ranks.run(rank)


def test_symmetric_memory_is_reduced_in_place_and_reached_one_sidedly(ranks):
    def rank(comm):
        count = gpu.COUNTS[3]
        x = comm.empty(count, "float32", "cuda")
        assert x.data.ptr % 256 == 0
        gpu.write(comm.peer(x, (comm.rank + 1) % 3), reference.data((comm.rank + 1) % 3, count))
        comm.barrier(device="cuda")
        gpu.check(comm, comm.all_reduce(x))
        stats = comm.stats()
        tail = comm.peer(x[-5:], 0)
        comm.free(x)
        with pytest.raises(ValueError, match="freed"):
            comm.peer(x, 0)
        comm.close()
        del x
        gc.collect()
        time.sleep(0.1)
        reference.assert_same_bits(gpu.download(tail), reference.expected(3, count)[-5:])
        return [stats[n] for n in ("symmetric_calls", "staged_calls", "export_misses", "imports")]

    assert ranks.run(rank) == [[1, 0, 0, 0]] * 3


def test_symmetric_memory_that_does_not_fit_or_differs_raises_on_all(ranks):
    def rank(comm):
        with pytest.raises(clique.CliqueError, match="out of memory"):
            comm.empty(1 << 40, "uint8", "cuda")
        gpu.check_every_algorithm(comm)
        with pytest.raises(clique.MismatchError, match="empty"):
            comm.empty(8 + comm.rank, "uint8", "cuda")

    ranks.run(rank)


def test_a_team_that_closes_leaves_its_parents_mappings_open(ranks):
    def rank(comm):
        x = comm.all_reduce(gpu.mine(comm, gpu.COUNTS[2]))
        with comm.split(0) as team:
            gpu.write(x, reference.data(comm.rank, x.size, round=1))
            gpu.check(team, team.all_reduce(x), 1)
        time.sleep(0.2)
        gpu.write(x, reference.data(comm.rank, x.size, round=2))
        gpu.check(comm, comm.all_reduce(x), 2)

    ranks.run(rank)


@pytest.mark.parametrize(
    "call",
    [
        lambda comm, x: comm.broadcast(x, comm.rank % 2),
        lambda comm, x: comm.all_gather(x) if comm.rank else comm.gather(x),
        lambda comm, x: comm.all_to_all(x, send_counts=[3, 3, 3], recv_counts=[3, 3, 4]),
        lambda comm, x: comm.recv(x[1:], 1) if comm.rank == 0 else comm.send(x, 0),
    ],
    ids=["root", "collective", "counts", "message"],
)
def test_different_calls_are_a_mismatch(ranks, call):
    def rank(comm):
        with pytest.raises(clique.MismatchError):
            call(comm, gpu.mine(comm, 9)), comm.synchronize()

    ranks.run(rank)


def test_survivors_shrink_and_go_on(ranks):
    dies = ranks.kind != "threads"

    def rank(comm):
        gpu.check_every_algorithm(comm)
        comm.barrier()
        if comm.rank == 0:
            return harness.die() if dies else None  # its GPU is idle
        with pytest.raises(clique.PeerLostError):
            x = gpu.mine(comm, 9)
            comm.recv(x, 0) if comm.rank == 1 else comm.all_reduce(x), comm.synchronize()
        with comm.shrink() as survivors:
            gpu.check_every_algorithm(survivors)
            return survivors.rank, survivors.size

    assert ranks.run(rank, deaths=[0] * dies)[1:] == [(0, 2), (1, 2)]


@pytest.mark.parametrize("count", [999, 1_200_000])
def test_replays_and_eager_calls_on_any_streams_run_in_the_order_made(ranks, count):
    def rank(comm):
        streams, own = [gpu.new_stream() for _ in range(3)], random.Random(comm.rank)
        arrays = [gpu.mine(comm, count) for _ in streams]
        outs = [outputs(comm, x) for x in arrays]
        gpu.keep_busy(0), gpu.download(arrays[0])
        calls = [lambda i=i: every_call(comm, arrays[i], outs[i]) for i in range(3)]
        for index in range(2):
            with streams[index]:
                calls[index] = gpu.capture(comm, calls[index]).launch
        for round in range(12):
            order = random.Random(round).sample(range(3), 3)
            for index in order:
                with streams[index]:
                    gpu.write(arrays[index], reference.data(comm.rank, count, round=round + index))
            comm.barrier()
            for index in order:
                with streams[index]:
                    gpu.keep_busy(own.random() * 2e-3)
                    calls[index]()
            for index in order:
                with streams[index]:
                    check(comm, outs[index], count, round + index)
        comm.barrier()

    if ranks.kind == "threads":
        pytest.skip("the ranks' streams would outnumber the hardware queues")
    ranks.run(rank)
