"""GPU messages beside what else a rank does: frees, synchronize, close, and running out of room."""

import contextlib
import threading
import time

import numpy as np
import pytest

import clique_client as clique
import harness
from clique_client._core import process_state
from clique_client._runtime.base import DeviceError
from clique_proto.layout import P2P_SLOTS
from stand_in_tools import mine


def halted(comm):
    harness.eventually(comm._dispatcher.session.member.halted)


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_the_first_synchronize_raises_for_a_posted_recv_that_fails_in_it(run, where):
    def rank(comm, gpu, stream):
        if comm.rank:
            return halted(comm)
        comm.timeout = 0.3
        comm.recv(mine(comm, stream) if where == "gpu" else np.zeros(3), 1, async_op=True)
        with pytest.raises(clique.CollectiveTimeoutError):
            comm.synchronize()

    run(rank)


def test_a_free_in_the_background_does_not_wait_behind_a_gate(run):
    def rank(comm, gpu, stream):
        side, x, y = gpu.create_stream(), mine(comm, None), mine(comm, stream)
        engine = comm._dispatcher.gpu
        staging = engine._sharing.message_staging
        staging.lease(1, False, 0)  # as an earlier staged message leaves it
        if comm.rank == 1:
            comm.recv(y, 0)
            staging.close()  # as 10 s without use do
            time.sleep(0.2)
        comm.all_reduce(x, stream=side)
        gpu.synchronize_stream(side)
        if comm.rank == 0:
            comm.send(y, 1)
        comm.synchronize(), comm.barrier()

    run(rank, timeout=3)


def test_a_blocking_recv_returns_once_the_message_through_the_host_is_matched(run):
    def rank(comm, gpu, stream):
        with comm.split(0) as team:
            x = mine(team, stream)
            if team.rank == 1:
                work = team.recv(x, 0, async_op=True)  # a first one: through host memory
            team.barrier()
            if team.rank == 0:
                work = team.send(x, 1, async_op=True)
            if team.rank < 2:
                work.wait(), gpu.synchronize_stream(stream)
            if team.rank == 1:
                team.recv(x, 0)
            team.barrier()
            if team.rank == 0:
                team.send(x, 1)
            team.synchronize()

    run(rank, timeout=3)


def test_staged_receives_that_have_run_give_up_their_slots(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream, count=1, exportable=comm.rank == 0)
        if comm.rank == 1:  # many leases take long, so most slots go to messages that stay
            plain = mine(comm, stream, count=1)
            for _ in range(P2P_SLOTS - 8):
                comm.recv(plain, 2, async_op=True)
        comm.barrier()
        comm.timeout = 2 if comm.rank == 1 else 30
        for _ in range(12 * (comm.rank < 2)):
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank, async_op=True)
        comm.timeout = 30
        comm.barrier()
        for _ in range((P2P_SLOTS - 8) * (comm.rank == 2)):
            comm.send(x, 1)
        comm.synchronize()

    run(rank)


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_leaving_a_with_block_does_not_wait_for_a_recv_posted_in_case(run, where):
    def rank(comm, gpu, stream):
        with comm.split(0) as team:
            team.barrier(device="cuda"), team.synchronize()
            team.timeout = 3
            x = mine(team, stream) if where == "gpu" else np.zeros(3)
            team.recv(x, (team.rank + 1) % 3, async_op=True)
            start = time.monotonic()
        return time.monotonic() - start

    assert max(run(rank)) < 2


def test_close_in_another_thread_frees_nothing_that_a_message_is_about_to_use(run):
    def rank(comm, gpu, stream):
        team = comm.split(0)
        team.barrier(device="cuda"), team.synchronize()
        if comm.rank == 0:
            engine, x = team._dispatcher.gpu, mine(team, stream)
            p2p, find = engine.start_p2p(), engine._sharing.exports.find

            def slow_find(*arguments):
                found = find(*arguments)
                threading.Thread(target=team.close).start(), time.sleep(0.7)
                return found

            engine._sharing.exports.find = slow_find
            with contextlib.suppress(clique.CliqueError):
                team.send(x, 1, async_op=True)
            verdict = engine.p2p is None and len(p2p.queue)
        comm.barrier(), team.close()
        assert comm.rank or not verdict, "a kernel was launched after the engine was freed"

    run(rank)


def test_a_closed_rank_with_an_unmatched_send_sees_that_its_peer_has_left(run):
    def rank(comm, gpu, stream):
        team = comm.split(0)
        team.barrier(device="cuda"), team.synchronize()
        engine = team._dispatcher
        team.timeout = 6
        if comm.rank == 0:
            team.send(mine(team, stream), 1, async_op=True)
            engine._told = True
        comm.barrier(), team.close()
        harness.eventually(lambda: engine not in process_state.present, 3)

    run(rank)


def test_staging_on_the_host_is_reused_when_the_gpu_is_full(run):
    def rank(comm, gpu, stream):
        def full(*_):
            raise DeviceError("out of memory")

        def pin(address, nbytes):  # with a buffer id, as the driver's pinned memory has
            gpu._pages[address // 4096] = (next(gpu._numbers), address, nbytes, None)
            return address

        x, gpu.pin = mine(comm, stream, exportable=False), pin
        comm._dispatcher.gpu._sharing.message_staging._on_device = full
        before = comm.stats()["shared_bytes"]
        for _ in range(10 * (comm.rank < 2)):
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank), comm.synchronize()
        del gpu.pin
        return (comm.stats()["shared_bytes"] - before) >> 20

    assert run(rank) == [2, 2, 0]
