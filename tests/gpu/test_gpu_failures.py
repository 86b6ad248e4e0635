"""GPU work never hangs, and writes nothing after a failure."""

import os
import signal
import threading
import time
import weakref

import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import reference

pytestmark = gpu.on(("processes", 3), ("mps", 3), ("threads", 3))


def assert_gpu_is_usable():
    values = reference.data(0, 1000)
    gpu.keep_busy(0)
    reference.assert_same_bits(gpu.download(gpu.upload(values)), values)


@pytest.mark.parametrize(
    "odd_call",
    [
        lambda comm: comm.all_reduce(gpu.mine(comm, 3_000_000, "float16")),
        lambda comm: comm.all_reduce(gpu.mine(comm, 100, reference.BFLOAT16)),
        lambda comm: comm.all_reduce(gpu.mine(comm, 100, "float16"), "max"),
        lambda comm: comm.all_reduce(reference.data(0, 100, "float16")),
        lambda comm: comm.barrier(device="cuda"),
    ],
    ids=["count", "type", "op", "device", "collective"],
)
def test_different_calls_are_a_mismatch(ranks, odd_call):
    def rank(comm):
        comm.barrier(device="cuda")
        with pytest.raises(clique.MismatchError, match=r"all_reduce\(100 x float16, sum, cuda\)"):
            odd_call(comm) if comm.rank == 1 else comm.all_reduce(gpu.mine(comm, 100, "float16"))
            comm.synchronize()
        assert_gpu_is_usable()

    ranks.run(rank)


@pytest.mark.parametrize("counts", [(250, 250), (250, gpu.COUNTS[2]), gpu.COUNTS[1::2]], ids=str)
def test_replaying_different_graphs_is_a_mismatch(ranks, counts):
    def rank(comm):
        with gpu.new_stream() as stream:
            arrays = [gpu.mine(comm, count) for count in counts]
            graphs = [gpu.capture(comm, lambda x=x: comm.all_reduce(x)) for x in arrays]
            graphs[comm.rank == 2].launch()
            stream.synchronize()
            with pytest.raises(clique.MismatchError) as raised:
                comm.synchronize()
            return str(raised.value)

    for message in ranks.run(rank):
        assert all(f"all_reduce({count} x float32" in message for count in counts)


@pytest.mark.parametrize("count", gpu.COUNTS, ids=list(gpu.BYTES))
def test_a_rank_that_does_not_replay_is_named_after_the_timeout(ranks, count):
    def rank(comm):
        with gpu.new_stream() as stream:
            x = gpu.mine(comm, count)
            graph = gpu.capture(comm, lambda: comm.all_reduce(x))
            comm.timeout = 0.2
            if comm.rank == 1:
                harness.eventually(comm._dispatcher.session.member.halted)
            for _ in range(20):
                graph.launch()
            stream.synchronize()
            with pytest.raises(clique.CollectiveTimeoutError, match="all_reduce") as raised:
                comm.synchronize()
            return raised.value.ranks

    assert ranks.run(rank) == [[1]] * 3


def test_a_rank_that_is_only_slow_passes(ranks):
    def rank(comm):
        with gpu.new_stream():
            x = gpu.mine(comm, 250)
            graph = gpu.capture(comm, lambda: comm.all_reduce(x, "max"))
            comm.timeout = 0.6
            for _ in range(4):
                time.sleep(0.25 * (comm.rank == 1))
                graph.launch()
            gpu.check(comm, x, op="max")
            comm.timeout = 30
            comm.barrier()

    ranks.run(rank)


def test_queued_kernels_write_nothing_after_a_failure(ranks):
    def rank(comm):
        with gpu.new_stream():
            gpu.keep_busy(0)
            arrays = [comm.all_reduce(gpu.mine(comm, count)) for count in gpu.COUNTS[2:]]
            comm.synchronize()
            comm.barrier()
            gpu.keep_busy(0.3 * (comm.rank == 0))
            for x in arrays:
                comm.all_reduce(x)
            comm.barrier()
            if comm.rank == 1:
                comm.abort("on purpose")
            with pytest.raises(clique.AbortedError, match="on purpose"):
                comm.synchronize()
            time.sleep(0.4)
            for x in arrays:
                gpu.check(comm, x)

    ranks.run(rank)


def test_arrays_stay_referenced_until_a_stopped_peer_acknowledges(ranks):
    if ranks.kind == "threads":
        pytest.skip("a thread cannot be stopped alone")
    peer = ranks.processes[2].pid

    def rank(comm):
        x = gpu.mine(comm, gpu.COUNTS[2])
        gpu.check(comm, comm.all_reduce(x))
        comm.synchronize()
        if comm.rank == 2:
            os.kill(peer, signal.SIGSTOP)
        else:
            comm.timeout = 0.3
        with pytest.raises(clique.CollectiveTimeoutError) as raised:
            comm.all_reduce(x), comm.synchronize()
        assert raised.value.ranks == [2]
        if comm.rank == 0:
            exposed = weakref.ref(x)
            del x, raised
            comm.close()
            time.sleep(0.4)
            held = exposed() is not None
            os.kill(peer, signal.SIGCONT)
            assert held
            harness.eventually(lambda: exposed() is None)

    ranks.run(rank)


def test_ctrl_c_interrupts_synchronize(ranks):
    if ranks.kind == "threads":
        pytest.skip("signals go to the main thread")

    def rank(comm):
        gpu.keep_busy(0)
        x = comm.all_reduce(gpu.mine(comm, 250))
        gpu.keep_busy(1.0 * (comm.rank == 0))
        comm.all_reduce(x, "max")
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            comm.synchronize()
        assert not gpu.cupy().cuda.get_current_stream().done
        gpu.check(comm, x)

    ranks.run(rank)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_releases_the_survivors_streams(ranks, victim):
    if ranks.kind == "threads":
        pytest.skip("threads die together")
    in_flight = ranks.kind != "mps"  # under MPS, such a death would break the other clients

    def rank(comm):
        with gpu.new_stream() as stream:
            gpu.keep_busy(0)
            arrays = [gpu.mine(comm, count) for count in gpu.COUNTS]
            graph = gpu.capture(comm, lambda: [comm.all_reduce(x) for x in arrays])
            if comm.rank == victim:
                for _ in range(10 * in_flight):
                    graph.launch()
                time.sleep(0.01)
                harness.die()
            for _ in range(40):
                graph.launch()
            stream.synchronize()
            with pytest.raises(clique.PeerLostError) as raised:
                comm.synchronize()
            assert_gpu_is_usable()
            return raised.value.ranks

    results = ranks.run(rank, deaths=[victim])
    assert results.pop(victim) == harness.Died(-signal.SIGKILL)
    assert results == [[victim]] * 2
