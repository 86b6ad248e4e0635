"""A recv that takes its message from whichever rank sends one."""

import time

import numpy as np
import pytest

import clique_client as clique
import harness
from harness import caught, eventually
from reference import assert_same_bits, data


@pytest.mark.parametrize("count", [0, 5, 300_001])
@pytest.mark.parametrize("late", ["senders", "receiver"])
def test_each_message_arrives_once_and_in_its_senders_order(run, count, late):
    def rank(comm):
        time.sleep(0.1 * ((late == "receiver") == (comm.rank == 0)))
        if comm.rank:
            other = comm.send(data(comm.rank, count, round=9), 0, 8, async_op=True)
            for round in range(3):
                comm.send(data(comm.rank, count, round=round), 0, 7)
            return other.wait() is None
        arrays = [np.empty(2 * count, np.float32)[:: 1 + n % 2][:count] for n in range(6)]
        senders = [work.wait() for work in [comm._recv_from_any(x, 7) for x in arrays]]
        for index, (x, sender) in enumerate(zip(arrays, senders, strict=True)):
            assert_same_bits(x, data(sender, count, round=senders[:index].count(sender)))
        for peer in (1, 2):
            assert_same_bits(comm.recv(arrays[0], peer, 8), data(peer, count, round=9))
        return sorted(senders)

    assert run(3, rank)[0] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("any_first", [False, True])
def test_the_recv_that_was_posted_first_gets_the_first_message(run, any_first):
    def rank(comm):
        if comm.rank:
            comm.barrier()
            return comm.rank == 1 and [comm.send(np.array([number]), 0) for number in (1, 2)]
        first, second = np.zeros(1, int), np.zeros(1, int)
        posts = [lambda x: comm.recv(x, 1, async_op=True), lambda x: comm._recv_from_any(x, 0)]
        works = [posts[any_first](first), posts[not any_first](second)]
        comm.barrier(), [work.wait() for work in works]
        return first[0], second[0]

    assert run(2, rank)[0] == run(3, rank)[0] == (1, 2)


def test_it_fails_when_all_peers_have_left_and_not_before(run):
    def rank(comm):
        if comm.rank == 2:
            time.sleep(0.2), comm.send(np.ones(1), 0)
        if comm.rank == 0:
            assert comm._recv_from_any(np.zeros(1), 0).wait() == 2
            return caught(lambda: comm._recv_from_any(np.zeros(1), 0).wait())

    error = run(3, rank)[0]
    assert isinstance(error, clique.PeerLostError) and "any peer, tag 0" in str(error)


@pytest.mark.parametrize("error", [clique.CollectiveTimeoutError, clique.MismatchError])
def test_it_names_a_peer_that_sends_nothing_or_something_else(run, error):
    def rank(comm):
        if comm.rank:
            error is clique.MismatchError and comm.send(np.ones(2), 0, async_op=True)
            return caught(eventually, comm.synchronize)
        comm.timeout = 0.3 if error is clique.CollectiveTimeoutError else 30
        with pytest.raises(error, match="rank 1"):
            comm._recv_from_any(np.zeros(1), 0).wait()

    run(2, rank)


def test_a_probe_finds_a_message_and_leaves_it():
    def rank(comm):
        member = comm._dispatcher.session.member
        if comm.rank:
            return comm.send(data(1, 300_001), 0, 3), comm.send(data(1, 5), 0, 4)
        eventually(lambda: member.probe(4) == 1)
        assert member.probe(5) == -1
        assert_same_bits(comm.recv(np.empty(5, np.float32), 1, 4), data(1, 5))
        assert_same_bits(comm.recv(np.empty(300_001, np.float32), 1, 3), data(1, 300_001))
        assert member.probe(4) == -1

    harness.run(2, rank)


def test_a_sender_knows_that_its_message_is_matched_and_so_would_not_drop_it_at_exit():
    def rank(comm):
        x, seen = np.ones(1 << 27, "uint8"), []
        work = comm._recv_from_any(x, 0) if comm.rank else None
        comm.barrier()
        work = work or comm.send(x, 1, async_op=True)
        while comm.rank == 0 and not comm._dispatcher._p2p.idle():
            seen.append(comm._dispatcher.member.matched(1)), time.sleep(0.001)
        work.wait()
        return any(seen)

    assert harness.run(2, rank)[0]
