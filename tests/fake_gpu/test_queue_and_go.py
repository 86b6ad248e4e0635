"""No GPU call waits for a peer on the host, and ranks that disagree still find out why."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import clique_client as clique
import harness
import reference
import stand_in
from clique_proto.layout import LOGGED_CALLS
from stand_in_tools import COUNT, MIXED, PROCESSES, check, everywhere, mine


def uneven(comm, stream, **options):
    """Rank r sends rank p (r + 2p) % 4 values, each of which names both."""
    sends, receives = (
        [(a * comm.rank + b * p) % 4 for p in range(comm.size)] for a, b in ((1, 2), (2, 1))
    )
    x = stand_in.upload(np.repeat(10 * comm.rank + np.arange(comm.size), sends), stream, **options)
    out = stand_in.upload(np.zeros(sum(receives), int), stream, **options)
    comm.all_to_all(x, out=out, send_counts=sends, recv_counts=receives)
    return out, np.repeat(10 * np.arange(comm.size) + comm.rank, receives)


@pytest.mark.parametrize("late", [0, 2])
def test_calls_on_new_arrays_return_while_a_peer_is_stopped(run, late, tmp_path):
    def rank(comm, gpu, stream):
        pid = comm.broadcast(np.array([os.getpid()]), late)[0]
        comm.barrier()
        if comm.rank == late:
            os.kill(pid, signal.SIGSTOP)
        else:
            harness.eventually(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        arrays = [
            comm.all_reduce(mine(comm, stream, n, exportable=n != 1), "sum") for n in range(3)
        ]
        exchanged, want = uneven(comm, stream)
        (tmp_path / str(comm.rank)).touch()
        if comm.rank == 1:
            harness.eventually(lambda: len(list(tmp_path.iterdir())) == 2)
            os.kill(pid, signal.SIGCONT)
        for round, x in enumerate(arrays):
            check(comm, x, round)
        assert exchanged.host.tolist() == want.tolist()

    run(rank)


@everywhere
@pytest.mark.parametrize("exportable", [True, False])
def test_an_uneven_all_to_all_needs_only_each_ranks_own_counts(run, exportable):
    def rank(comm, gpu, stream):
        out, want = uneven(comm, stream, exportable=exportable or comm.rank != 2)
        comm.synchronize()
        assert out.host.tolist() == want.tolist()

    run(rank)


def test_a_rank_may_be_further_ahead_than_the_log_is_long(run):
    def rank(comm, gpu, stream):
        x, done = mine(comm, stream), np.zeros(1)
        if comm.rank != 1:
            comm.recv(done, 1)
        for _ in range(LOGGED_CALLS + 100):
            comm.all_reduce(x, "max")
        for peer in (0, 2) if comm.rank == 1 else ():
            comm.send(done, peer)
        comm.synchronize()
        reference.assert_same_bits(x.host, reference.expected(comm.size, COUNT, op="max"))

    run(rank)


ODD_CALLS = {
    "all_reduce(1001 x float32, max, cuda)": lambda comm, x: comm.all_reduce(x, "max"),
    "all_reduce(1001 x float32, sum, cpu)": lambda comm, x: comm.all_reduce(x.host),
    "barrier(cuda)": lambda comm, x: comm.barrier(device="cuda"),
    "which it refused": lambda comm, x: harness.caught(comm.all_reduce, x, "no such op"),
}


@everywhere
@pytest.mark.parametrize("odd", ODD_CALLS)
@pytest.mark.parametrize("then", ["synchronize", "barrier", "all_reduce"])
def test_a_mismatch_names_both_calls_whatever_follows_it(run, odd, then):
    def rank(comm, gpu, stream):
        x = mine(comm, stream)
        with pytest.raises(clique.MismatchError) as raised:
            comm.barrier()
            ODD_CALLS[odd](comm, x) if comm.rank == 1 else comm.all_reduce(x)
            getattr(comm, then)(*[x] * (then == "all_reduce"))
            comm.synchronize(), comm.barrier(), comm.synchronize(), comm.barrier()
        gpu.synchronize_stream(stream)
        reference.assert_same_bits(x.host, reference.data(comm.rank, COUNT))
        return str(raised.value)

    for message in run(rank):
        assert odd in message and "all_reduce(1001 x float32, sum, cuda)" in message


@pytest.mark.parametrize("giver", [1, 2])
def test_lengths_that_differ_in_an_all_to_all_are_named(run, giver):
    def rank(comm, gpu, stream):
        receives = [1 + (comm.rank == 2 and peer == giver) for peer in range(3)]
        x, out = (stand_in.upload(np.zeros(count), stream) for count in (3, sum(receives)))
        with pytest.raises(clique.MismatchError) as raised:
            comm.barrier()
            comm.all_to_all(x, out=out, send_counts=[1] * 3, recv_counts=receives)
            comm.synchronize()
        return str(raised.value)

    for message in run(rank):
        assert f"rank {giver} sends rank 2 8 B, but rank 2 expects 16 B" in message


def test_a_timeout_blames_the_end_of_a_chain_of_waits(run):
    def rank(comm, gpu, stream):
        comm.timeout = 0.3 if comm.rank == 0 else 30
        with pytest.raises(clique.CollectiveTimeoutError, match="all_reduce") as raised:
            if comm.rank == 1:
                comm.recv(np.zeros(1), 2)
            elif comm.rank == 2:
                harness.eventually(comm._dispatcher.session.member.halted)
            comm.all_reduce(mine(comm, stream)), comm.synchronize()
        return raised.value.ranks

    assert run(rank) == [[2]] * 3


def test_a_peer_that_closes_without_making_the_call_is_named(run):
    def rank(comm, gpu, stream):
        if comm.rank == 1:
            return comm.close()
        error = harness.caught(lambda: (comm.all_reduce(mine(comm, stream)), comm.synchronize()))
        assert isinstance(error, clique.PeerLostError) and "before call" in str(error)
        return error.ranks

    assert run(rank) == [[1], None, [1]]


def test_a_call_waits_on_the_gpu_for_its_array_to_be_mapped(run):
    def rank(comm, gpu, stream):
        gpu.may_open.clear()
        comm.barrier()
        x = comm.all_reduce(mine(comm, stream))
        comm.barrier()
        reference.assert_same_bits(x.host, reference.data(comm.rank, COUNT))
        comm.barrier()
        gpu.may_open.set()
        check(comm, x)

    run(rank)


def test_no_mapping_is_closed_while_the_gpu_waits_for_a_peer(run):
    """A real close would wait for the GPU, and hold up the launch that the peer is waiting for."""

    def rank(comm, gpu, stream):
        x, y, note = mine(comm, stream), mine(comm, stream), np.zeros(1)
        check(comm, comm.all_reduce(x))
        if comm.rank == 0:
            comm.all_reduce(y), comm.send(note, 1), comm.recv(note, 1)
            closed = comm.stats()["imports_closed"]
            comm.send(note, 1)
        elif comm.rank == 1:
            comm.recv(note, 0)
            del x
            harness.eventually(lambda: not comm.stats()["exports"])
            time.sleep(0.5)
            comm.send(note, 0), comm.recv(note, 0)
        if comm.rank:
            comm.all_reduce(y)
        check(comm, y)
        if comm.rank == 0:
            harness.eventually(lambda: comm.stats()["imports_closed"] > closed)
        comm.barrier()
        return closed if comm.rank == 0 else 0

    assert run(rank) == [0] * 3


def test_a_collective_may_be_crossed_with_a_message(run):
    def rank(comm, gpu, stream):
        x, y, side = mine(comm, None), mine(comm, stream), gpu.create_stream()
        if comm.rank == 1:
            comm.recv(y, 0), gpu.synchronize_stream(stream)
            reference.assert_same_bits(y.host, reference.data(0, COUNT))
        comm.all_reduce(x, stream=side)
        if comm.rank == 0:
            comm.send(y, 1)
        check(comm, x)

    run(rank)


def test_a_rank_that_is_further_ahead_than_its_log_still_times_out(run):
    def rank(comm, gpu, stream):
        x, halted = mine(comm, stream, count=4), comm._dispatcher.session.member.halted
        if comm.rank == 1:
            comm.timeout = 1
            comm.all_reduce(x), time.sleep(0.1)
            with contextlib.suppress(clique.CollectiveTimeoutError):
                for _ in range(LOGGED_CALLS + 50):
                    comm.all_reduce(x)
        harness.eventually(halted)
        return harness.caught(comm.synchronize).ranks

    assert run(rank) == [[0, 2]] * 3


def test_no_mapping_is_closed_while_a_call_that_all_have_made_is_behind_another(run):
    def rank(comm, gpu, stream):
        with pytest.MonkeyPatch.context() as patch, comm.split(0) as team:
            close = gpu.close_handle
            patch.setattr(gpu, "close_handle", lambda at: (gpu.synchronize(), close(at)))
            other = gpu.create_stream() if comm.rank == 0 else stream
            x, y, old = mine(comm, stream), mine(comm, other), mine(comm, stream)
            check(comm, comm.all_reduce(old)), team.barrier(device="cuda"), team.synchronize()
            comm.timeout = team.timeout = 5
            if comm.rank == 0:
                comm.all_reduce(x), time.sleep(1.5), team.all_reduce(y)
            else:
                team.all_reduce(y), comm.all_reduce(x)
                del old
            check(team, y), check(comm, x)

    run(rank)


@pytest.mark.parametrize("place", [PROCESSES, MIXED], ids=str)
def test_a_rank_that_is_always_ahead_closes_mappings_all_the_same(run):
    def rank(comm, gpu, stream):
        x, old, is_over = mine(comm, stream), mine(comm, stream), np.zeros(1)
        comm.all_reduce(old), comm.synchronize()
        del old
        start = time.monotonic()
        while not comm.all_reduce(is_over, "max")[0]:
            gpu.launch(lambda: time.sleep(0.02), stream)
            comm.all_reduce(x, "max"), time.sleep(0.015)
            is_over[0] = comm.stats()["imports_closed"] or time.monotonic() - start > 20
        closed = comm.stats()["imports_closed"]
        comm.synchronize()
        return closed

    assert run(rank)[0]


def test_a_failure_of_a_call_that_only_peers_have_made_is_not_this_ranks(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream)
        check(comm, comm.all_reduce(x))
        if comm.rank != 1:
            comm.all_reduce(mine(comm, stream)), comm.send(np.zeros(1), 1)
            return type(harness.caught(comm.synchronize))
        comm.recv(np.zeros(1), 0), comm.recv(np.zeros(1), 2)
        comm._dispatcher.session.member.abort("on purpose")
        time.sleep(0.3)
        return comm._dispatcher.has_failed_calls()

    assert run(rank) == [clique.AbortedError, False, clique.AbortedError]
