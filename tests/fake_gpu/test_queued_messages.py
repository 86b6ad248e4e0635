"""send and recv on the stand-in GPU: matching, staging, holding, failure and closing."""

import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clique_client as clique
import harness
import stand_in
from clique_proto.layout import P2P_SLOTS
from reference import assert_same_bits, data
from stand_in_tools import COUNT, everywhere, mine


def halted(comm):
    harness.eventually(comm._dispatcher.session.member.halted)


def array(values, stream, kind):
    if kind != "strided":
        return stand_in.upload(values, stream, exportable=kind == "plain")
    return stand_in.Array(stand_in.upload(values.repeat(2)).host[::2], stream)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("kind", ["plain", "strided"])
def test_a_blocking_call_returns_before_the_peer_has_made_its_own(run, first, kind):
    def rank(comm, gpu, stream):
        arrays = [array(data(comm.rank, COUNT, round=n), stream, kind) for n in range(40)]
        if comm.rank != first:
            comm.barrier()
        for x in arrays if comm.rank < 2 else ():
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
        if comm.rank == first:
            comm.barrier()
        comm.synchronize()
        for round, x in enumerate(arrays if comm.rank < 2 else ()):
            assert_same_bits(x.host.copy(), data(0, COUNT, round=round))
        return comm.stats()["staged_calls"]

    assert run(rank) == [40 * (kind != "plain")] * 2 + [0]


@everywhere
@pytest.mark.parametrize("seed", range(3))
def test_any_traffic_is_matched_by_peer_and_tag_in_order(run, seed):
    def rank(comm, gpu, stream):
        shared, own = random.Random(seed), random.Random(seed * 100 + comm.rank)
        channels = {}
        for round in range(60):
            ends = shared.randrange(comm.size), shared.randrange(comm.size), shared.randrange(3)
            count = shared.choice([0, 1, COUNT, 20_000])
            for sends in (True, False):
                if ends[not sends] == comm.rank:
                    channels.setdefault((sends, *ends), []).append((count, round))
        posted = []
        while channels := {key: rest for key, rest in channels.items() if rest}:
            sends, sender, receiver, tag = key = own.choice(sorted(channels))
            count, round = channels[key].pop(0)
            want = data(sender, count, round=round)
            kind = own.choice(["plain", "strided", "private"]) if count else "plain"
            x = array(want if sends else want * 0, stream, kind)
            call, peer = (comm.send, receiver) if sends else (comm.recv, sender)
            posted.append((call(x, peer, tag, async_op=True), x, want))
        own.shuffle(posted)
        for work, *_ in posted[::2]:
            work.wait()
        comm.synchronize()
        for _, x, want in posted:
            assert_same_bits(x.host.copy(), want)
        return len(posted)

    assert sum(run(rank)) == 120


def test_a_posted_message_holds_up_no_stream(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream)
        work = comm.recv(x, (comm.rank + 1) % 3, async_op=True)
        gpu.synchronize_stream(stream), comm.barrier()
        comm.send(mine(comm, stream), (comm.rank - 1) % 3), work.wait()
        gpu.synchronize_stream(stream)
        assert_same_bits(x.host, data((comm.rank + 1) % 3, COUNT))

    run(rank)


def test_a_message_is_read_only_when_both_streams_have_reached_it(run):
    def rank(comm, gpu, stream):
        for late in (0, 1):
            x = mine(comm, stream)
            if comm.rank == late:
                go_on = gpu.hold(stream)
                gpu.launch(lambda x=x: x.host.fill(7 + comm.rank), stream)
            elif comm.rank == 0:
                x.host.fill(7)
            if comm.rank < 2:
                (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
            comm.barrier(), time.sleep(0.05)
            if comm.rank == late:
                go_on()
            comm.synchronize()
            assert comm.rank == 2 or (x.host == 7).all()

    run(rank)


def test_an_array_is_held_until_its_message_is_through(run):
    def rank(comm, gpu, stream):
        if comm.rank == 0:
            held = weakref.ref(x := mine(comm, stream))
            comm.send(x, 1)
            del x
            time.sleep(0.3)
            assert held()
        comm.barrier()
        if comm.rank == 0:
            harness.eventually(lambda: not held())
        if comm.rank == 1:
            x = comm.recv(mine(comm, stream), 0)
            comm.synchronize(), assert_same_bits(x.host, data(0, COUNT))

    run(rank)


def test_a_host_that_runs_ahead_needs_staging_for_one_message(run):
    def rank(comm, gpu, stream):
        x, before = mine(comm, stream, count=1 << 18, exportable=False), comm.stats()
        if comm.rank:
            comm.barrier()
        for _ in range(30 * (comm.rank < 2)):
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
        if not comm.rank:
            comm.barrier()
        comm.synchronize()
        return comm.stats()["device_bytes"] - before["device_bytes"]

    assert run(rank) == [2 << 20, 2 << 20, 0]


def test_more_messages_than_slots_wait_for_room(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream, count=1)
        time.sleep(0.5 * comm.rank)
        for _ in range((P2P_SLOTS + 50) * (comm.rank < 2)):
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank, async_op=True)
        comm.synchronize()
        assert comm.rank == 2 or x.host == data(0, 1)

    run(rank)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("sent", ["longer", "on the host", "refused"])
def test_a_message_that_differs_is_a_mismatch_that_names_both(run, first, sent):
    def rank(comm, gpu, stream):
        time.sleep(0.1 * (comm.rank != first))
        with pytest.raises(clique.MismatchError) as raised:
            if comm.rank == 1:
                comm.recv(mine(comm, stream), 0), comm.synchronize()
                pytest.fail("the recv has succeeded")
            elif comm.rank == 0 and sent == "refused":
                harness.caught(comm.send, "no array", 1), comm.send(mine(comm, stream), 1)
            elif comm.rank == 0:
                comm.send(
                    mine(comm, stream, count=COUNT + 1) if sent == "longer" else data(0, 9), 1
                )
            halted(comm), comm.synchronize()
        return str(raised.value)

    assert all("send(" in text and f"recv({COUNT} x" in text for text in run(rank))


@pytest.mark.parametrize("call", ["send", "recv"])
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("fault", [clique.CollectiveTimeoutError, clique.PeerLostError])
def test_a_message_whose_peer_never_comes_ends_and_names_it(run, call, async_op, fault):
    def rank(comm, gpu, stream):
        if comm.rank:
            return time.sleep(0.1) if fault is clique.PeerLostError else halted(comm)
        comm.timeout = 30 if fault is clique.PeerLostError else 0.3
        with pytest.raises(fault, match=call) as raised:
            getattr(comm, call)(mine(comm, stream), 1, async_op=async_op)
            comm.synchronize()
        gpu.synchronize_stream(stream)
        return raised.value.ranks

    assert run(rank)[0] == [1]


def test_after_a_failure_a_late_sender_writes_nothing(run):
    def rank(comm, gpu, stream):
        x = mine(comm, stream)
        go_on = gpu.hold(stream) if comm.rank == 0 else None
        if comm.rank < 2:
            (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
        if comm.rank == 1:
            comm.timeout = 0.3
        halted(comm), time.sleep(0.1)
        go_on and go_on()
        gpu.synchronize_stream(stream), time.sleep(0.1)
        assert_same_bits(x.host, data(comm.rank, COUNT))
        return comm._dispatcher.has_failed_calls(), harness.caught(comm.synchronize).ranks

    assert run(rank) == [(True, [0]), (True, [0]), (False, [0])]


@pytest.mark.parametrize("kind", ["plain", "strided"])
def test_messages_outlast_close(run, kind):
    def rank(comm, gpu, stream):
        x = array(data(comm.rank, COUNT), stream, kind)
        for first in (0, 1):
            team = comm.split(0)
            team.barrier(device="cuda"), team.synchronize()
            time.sleep(0.1 * (comm.rank != first))
            if comm.rank < 2:
                x.host[...] = data(comm.rank, COUNT)
                (team.recv if comm.rank else team.send)(x, 1 - comm.rank, async_op=True)
            team.close()
            harness.eventually(lambda: comm.rank == 2 or (x.host == data(0, COUNT)).all())
            comm.barrier()

    run(rank)


@everywhere
@pytest.mark.parametrize("blocking", [False, True])
def test_a_pair_needs_no_collective_and_is_soon_direct(run, blocking):
    def rank(comm, gpu, stream):
        with comm.split(0) as team:
            peer, staged = team.size - 1 - team.rank, []
            for round in range(4 * (team.rank in (0, team.size - 1))):
                x = mine(team, stream, round)
                time.sleep(0.1 * (team.rank and not round))
                (team.recv if team.rank else team.send)(x, peer, async_op=not blocking)
                team.synchronize(), assert_same_bits(x.host, data(0, COUNT, round=round))
                staged.append(team.stats()["staged_calls"])
            comm.barrier()
            return staged

    for staged in filter(None, run(rank)):
        assert staged[1] == staged[-1] <= 2 * (not blocking)


def test_a_pair_that_cannot_open_handles_goes_through_the_host(run):
    def rank(comm, gpu, stream):
        gpu.opens_handles = comm.rank != 1
        with comm.split(0) as team:
            for round in range(3 * (team.rank < 2)):
                x, y = mine(team, stream, round), mine(team, stream)
                work = team.send(x, 1 - team.rank, async_op=True)
                team.recv(y, 1 - team.rank), work.wait(), team.synchronize()
                assert_same_bits(y.host, data(1 - team.rank, COUNT, round=round))
            gpu.opens_handles = True
            comm.barrier()
            return team.stats()["staged_calls"]

    assert run(rank) == [6, 6, 0]


def test_threads_that_share_a_stream_may_wait_for_each_others_messages(run):
    def rank(comm, gpu, stream):
        x, y = mine(comm, stream), mine(comm, stream)
        if comm.rank == 1:
            comm.recv(y, 0), comm.send(x, 0)
        if comm.rank == 0:
            with ThreadPoolExecutor(2) as pool:
                waiting = pool.submit(comm.recv, y, 1)
                time.sleep(0.2), pool.submit(comm.send, x, 1).result(), waiting.result()
        comm.synchronize()
        assert comm.rank == 2 or (y.host == data(1 - comm.rank, COUNT)).all()

    run(rank, timeout=5)


@pytest.mark.parametrize("kind", ["plain", "strided"])
def test_a_captured_message_is_sent_at_every_replay(run, kind):
    def rank(comm, gpu, stream):
        if comm.rank == 2:
            return
        x = array(data(comm.rank, COUNT), stream, kind)
        gpu.begin_capture(stream)
        (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
        graph = gpu.end_capture(stream)
        for round in range(20):
            x.host[...] = data(comm.rank, COUNT, round=round)
            gpu.replay(graph, stream), gpu.synchronize_stream(stream)
            assert_same_bits(x.host.copy(), data(0, COUNT, round=round))
        held = weakref.ref(x)
        del x
        assert held()
        gpu.destroy_graph(graph)
        harness.eventually(lambda: not held())

    run(rank)


def test_a_wait_in_a_capture_for_an_eager_message_is_refused(run):
    def rank(comm, gpu, stream):
        x = stand_in.upload(np.ones(3), stream)
        works = [call(x, comm.rank, async_op=True) for call in (comm.send, comm.recv)]
        gpu.begin_capture(stream)
        assert "both be captured" in str(harness.caught(works[0].wait))
        gpu.destroy_graph(gpu.end_capture(stream))
        [work.wait() for work in works], comm.synchronize()

    run(rank)
