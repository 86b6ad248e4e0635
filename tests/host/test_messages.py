"""send and recv on the host."""

import itertools
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clique_client as clique
import harness
from calls import blamed, checked
from harness import caught, die, eventually
from nodes import node_engine
from reference import BFLOAT16, assert_same_bits, data

LARGE = 300_001  # float32 elements: several times a ring
WAYS = {
    "blocking": lambda call, *arguments: call(*arguments),
    "queued": lambda call, *arguments: call(*arguments, async_op=True).wait(),
}


@pytest.fixture(scope="module")
def pair(Ranks):
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def three(Ranks):
    with Ranks(3) as ranks:
        yield ranks


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def blank(count=5):
    return np.full(count, np.nan, "float32")


def test_messages_of_every_length_arrive_in_order_though_the_sender_runs_ahead(pair, way):
    def member(comm):
        ring = node_engine(comm).host.plan.ring_bytes
        edges = [1, 16, 64, ring // 8, ring - 64, ring, 3 * ring]
        lengths = [edge + more for edge in edges for more in (-1, 0, 1)] * 2
        for round, length in enumerate(lengths):
            x = data(0, length, "uint8", round)
            if comm.rank == 0:
                assert way(comm.send, x, 1) is x
                x[:] = 0xFF
                continue
            time.sleep(5e-4)
            padded = np.zeros(length + 2, "uint8")
            assert_same_bits(way(comm.recv, padded[1:-1], 0), x)
            assert padded[0] == padded[-1] == 0
        return comm.stats()["messages"], comm.stats()["calls"]

    assert pair.run(member) == [(42, 0)] * 2


def test_layouts_and_kinds_of_array_may_differ(pair, way):
    def member(comm):
        x = data(0, 6000, BFLOAT16).reshape(3, -1)
        if comm.rank == 0:
            way(comm.send, np.asfortranarray(x), 1)
            way(comm.send, b"bytes", 1, 2**63 - 1)
            return None
        wide = np.zeros((3, 4000), BFLOAT16)
        assert_same_bits(way(comm.recv, wide[:, ::-2], 0), x)
        assert not wide[:, ::2].any()
        return way(comm.recv, bytearray(5), 0, 2**63 - 1)

    assert pair.run(member)[1] == b"bytes"


@pytest.mark.parametrize("count", [3, LARGE])
def test_ring_completes_in_every_order_of_posting(three, count):
    def member(comm):
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        orders = list(itertools.permutations(range(4)))
        sent = [data(comm.rank, count, round=tag) for tag in (0, 1)]
        wanted = [data(before, count, round=tag) for tag in (0, 1)]
        for round in range(len(orders)):
            boxes = [blank(count), blank(count)]
            posts = [(comm.send, sent[tag] + round, after, tag) for tag in (0, 1)]
            posts += [(comm.recv, boxes[tag], before, tag) for tag in (0, 1)]
            order = orders[round * (1, 5, 7)[comm.rank] % len(orders)]
            for work in [posts[i][0](*posts[i][1:], async_op=True) for i in order]:
                work.wait()
            for box, want in zip(boxes, wanted, strict=True):
                assert_same_bits(box, want + round, f"order {order}")

    three.run(member)


def test_any_traffic_is_matched_by_peer_and_tag_in_order(three):
    rank, drawn = st.integers(0, 2), []
    message = st.tuples(rank, rank, st.integers(0, 2), st.sampled_from([0, 1, 900, 70_000]))

    @settings(max_examples=40)
    @given(st.lists(message, min_size=1, max_size=14), st.integers(0, 1000))
    def draw(messages, seed):
        drawn.append((messages, seed))

    def exchange(comm, messages, seed):
        queues, random = {}, np.random.default_rng([seed, comm.rank])
        for index, (sender, receiver, tag, count) in enumerate(messages):
            x = data(sender, count, round=index)
            if comm.rank == sender:
                queues.setdefault((comm.send, receiver, tag), []).append((x.copy(), x))
            if comm.rank == receiver:
                queues.setdefault((comm.recv, sender, tag), []).append((blank(count), x))
        turns = [key for key, queue in queues.items() for _ in queue]
        works = []
        for turn in random.permutation(len(turns)):
            call, peer, tag = turns[turn]
            x, want = queues[call, peer, tag].pop(0)
            works.append((call(x, peer, tag, async_op=True), want))
        for work, want in works[::-1]:
            assert_same_bits(work.wait(), want, str(messages))

    draw()
    three.run(lambda comm: [exchange(comm, *case) for case in drawn])


def test_messages_move_while_their_ranks_are_in_collectives_and_on_other_threads(pair):
    def member(comm):
        peer = 1 - comm.rank

        def volley(tag):
            for round in range(20):
                count = [3, 70_000][round % 2]
                if comm.rank == tag % 2:
                    comm.send(data(tag, count, round=round), peer, tag)
                else:
                    got = comm.recv(blank(count), peer, tag)
                    assert_same_bits(got, data(tag, count, round=round))

        if comm.rank == 0:
            comm.send(data(0, LARGE), 1, 9, async_op=True)
        else:
            assert_same_bits(comm.recv(blank(LARGE), 0, 9), data(0, LARGE))
        with ThreadPoolExecutor(4) as pool:
            volleys = pool.map(volley, range(4))
            for round in range(20):
                checked(comm, "all_to_all", round=round)
            return len(list(volleys))

    assert pair.run(member) == [4, 4]


def test_synchronize_waits_for_messages_which_then_let_go_of_their_arrays(pair):
    def member(comm):
        x = blank(LARGE) if comm.rank else data(0, LARGE)
        time.sleep(0.02 * (comm.rank == 0))
        (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank, async_op=True)
        comm.synchronize()
        assert_same_bits(x, data(0, LARGE))
        held = weakref.ref(x)
        del x
        eventually(lambda: held() is None)
        eventually(lambda: "clique-p2p" not in [t.name for t in threading.enumerate()])

    pair.run(member)


def test_blocking_messages_do_not_keep_the_p2p(pair):
    def member(comm):
        peer, stays = 1 - comm.rank, np.ones(LARGE, "float32")
        (comm.recv if comm.rank else comm.send)(data(0, 5), peer, async_op=True).wait()
        deadline = time.monotonic() + 5
        while stays[0] and time.monotonic() < deadline:
            own = np.full_like(stays, "clique-p2p" in [t.name for t in threading.enumerate()])
            for call, x in [(comm.send, own), (comm.recv, stays)][:: peer * 2 - 1]:
                call(x, peer)
            stays[0] += own[0]
        assert not stays[0]

    pair.run(member)


@pytest.mark.parametrize("early", [False, True], ids=["awaited", "set aside"])
@pytest.mark.parametrize(
    ("box", "words"),
    [(blank(4), "4 x float32"), (blank(LARGE), f"{LARGE} x"), (np.int32([0] * 5), "int32")],
)
def test_message_that_does_not_fit_is_a_mismatch_and_writes_nothing(pair, way, box, words, early):
    def member(comm):
        if comm.rank == 0:
            for tag in (3, 4)[: 1 + early]:
                comm.send(data(0, 5), 1, tag, async_op=True)
            return caught(eventually, comm.synchronize)
        if early:
            comm.recv(blank(), 0, 4)
        x = box.copy()
        error = caught(way, comm.recv, x, 0, 3)
        assert_same_bits(x, box)
        return error

    errors = pair.run(member)
    assert blamed(errors) == (clique.MismatchError,)
    assert all(w in str(errors[0]) for w in ("send(5 x float32, peer 1, tag 3", "recv(", words))


def test_wrong_tag_times_out_and_the_message_has_the_tag_that_came(pair, way):
    def member(comm):
        if comm.rank == 0:
            comm.send(data(0, 5), 1, 3)
        comm.barrier()
        if comm.rank == 0:
            return caught(eventually, comm.synchronize)
        comm.timeout = 0.05
        return caught(way, comm.recv, blank(), 0, 4)

    errors = pair.run(member)
    assert blamed(errors) == (clique.CollectiveTimeoutError, 0)
    assert "recv(5 x float32, peer 0, tag 4" in str(errors[0])
    assert "no recv has taken its message with tag 3" in str(errors[0])


def test_send_that_nobody_receives_times_out(pair, way):
    def member(comm):
        if comm.rank == 0:
            return caught(eventually, comm.synchronize)
        comm.timeout = 0.05
        return caught(way, comm.send, data(0, LARGE), 0)

    errors = pair.run(member)
    assert blamed(errors) == (clique.CollectiveTimeoutError, 0) and "send(" in str(errors[0])


@pytest.mark.parametrize(
    "calls", [("recv", "recv"), ("barrier", "recv"), ("recv", "barrier")], ids="-".join
)
def test_timeout_names_the_stalled_rank_and_not_one_that_waits_for_it(three, way, calls, tmp_path):
    def member(comm):
        if comm.rank == 2:
            return caught(eventually, comm.synchronize)
        if comm.rank == 0:
            eventually((tmp_path / "waiting").exists)
            comm.timeout = 0.01
        else:
            threading.Timer(0.3, (tmp_path / "waiting").touch).start()
        if calls[comm.rank] == "barrier":
            return caught(comm.barrier)
        return caught(way, comm.recv, blank(), comm.rank + 1)

    assert blamed(three.run(member)) == (clique.CollectiveTimeoutError, 2)


def test_ranks_that_wait_for_each_other_time_out(pair, way):
    def member(comm):
        comm.barrier()
        comm.timeout = 30 if comm.rank else 0.1
        return caught(way, comm.recv, blank(), 1 - comm.rank)

    assert blamed(pair.run(member)) == (clique.CollectiveTimeoutError, 1)


def test_timeout_runs_only_while_somebody_waits(pair):
    def member(comm):
        if comm.rank == 0:
            time.sleep(0.2)
            comm.send(data(0, 5), 1)
            return comm.barrier()
        comm.timeout = 0.01
        work = comm.recv(blank(), 0, async_op=True)
        time.sleep(0.15)
        comm.timeout = 30
        assert_same_bits(work.wait(), data(0, 5))
        return comm.barrier()

    pair.run(member)


def test_bad_arguments_say_what_is_wrong_and_leave_collectives_alone(pair, way):
    def member(comm):
        for kind, words, *call in [
            (ValueError, "peer must be a rank", comm.send, blank(), 2),
            (ValueError, "peer must be a rank", comm.recv, blank(), -1),
            (TypeError, "peer must be an integer", comm.recv, blank(), None),
            (ValueError, "tag must not be negative", comm.send, blank(), 0, -1),
            (ValueError, "64 bits", comm.send, blank(), 0, 2**63),
            (TypeError, "tag must be an integer", comm.send, blank(), 0, "a"),
            (ValueError, "read-only", comm.recv, b"abc", 0),
            (TypeError, "expected an array", comm.send, [1], 0),
            (TypeError, "Python objects", comm.send, np.zeros(1, object), 0),
        ] * comm.rank:
            error = caught(way, *call)
            assert type(error) is kind and words in str(error), (words, error)
        checked(comm, "all_reduce")

    pair.run(member)


def test_what_was_sent_outlasts_the_sender_and_no_more_is_expected_of_it(pair, way, tmp_path):
    def member(comm):
        if comm.rank == 0:
            for tag in (0, 1):
                comm.send(data(0, 5, round=tag), 1, tag)
            comm.close()
            return (tmp_path / "closed").touch()
        eventually((tmp_path / "closed").exists)
        for tag in (1, 0):
            assert_same_bits(way(comm.recv, blank(), 0, tag), data(0, 5, round=tag))
        return caught(way, comm.recv, blank(), 0)

    error = pair.run(member)[1]
    assert blamed([error]) == (clique.PeerLostError, 0) and "before recv(" in str(error)


@pytest.mark.parametrize("count", [5, LARGE])
def test_send_to_a_rank_that_has_left_raises(pair, way, count, tmp_path):
    def member(comm):
        if comm.rank == 0:
            comm.close()
            return (tmp_path / "closed").touch()
        eventually((tmp_path / "closed").exists)
        return caught(way, comm.send, data(0, count), 0)

    assert blamed(pair.run(member)[1:]) == (clique.PeerLostError, 0)


def test_close_does_not_wait_for_queued_messages_which_still_arrive(pair, tmp_path):
    def member(comm):
        if comm.rank == 0:
            works = [comm.send(data(0, LARGE), 1, async_op=True)]
            works += [comm.recv(blank(LARGE), 1, async_op=True)]
            comm.close()
            (tmp_path / "closed").touch()
            return [work.wait() for work in works][1]
        eventually((tmp_path / "closed").exists)
        return comm.send(comm.recv(blank(LARGE), 0), 0)

    for got in pair.run(member):
        assert_same_bits(got, data(0, LARGE))


def test_close_ends_the_recv_of_another_thread(pair, tmp_path):
    def member(comm):
        if comm.rank == 0:
            return eventually((tmp_path / "done").exists)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(caught, comm.recv, blank(), 0)
            eventually(lambda: comm.stats()["messages"])
            comm.close()
        (tmp_path / "done").touch()
        return str(waiting.result())

    assert pair.run(member)[1] == "the communicator is closed"


def test_abort_ends_every_message_and_none_is_written_afterwards(three, way):
    def member(comm):
        box = blank()
        work = comm.recv(box, 2, 7, async_op=True)
        comm.barrier()
        if comm.rank == 2:
            comm.abort("enough")
        errors = [caught(way, comm.recv, blank(), 2), caught(work.wait)]
        errors += [caught(way, comm.send, data(0, 5), peer, 7) for peer in range(3)]
        assert np.isnan(box).all()
        return set(map(repr, errors))

    assert three.run(member) == [{"AbortedError('rank 2 aborted the clique: enough')"}] * 3


def test_rank_killed_in_the_middle_of_messages_is_named_on_every_survivor(run):
    def member(comm):
        work = comm.recv(blank(), 0, 1, async_op=True)
        x = data(0, LARGE)

        def forever():
            for round in itertools.count():
                if comm.rank == 0 and round == 3:
                    threading.Timer(0.002, die).start()
                if comm.rank == 0:
                    comm.send(x, 1)
                    comm.recv(x, 2)
                else:
                    (comm.recv if comm.rank == 1 else comm.send)(x, 0)

        return caught(forever), caught(work.wait), caught(comm.synchronize)

    results = run(3, member, deaths=[0])
    assert blamed([*results[1], *results[2]]) == (clique.PeerLostError, 0)


def test_ctrl_c_ends_a_recv_and_tells_the_peer(pair):
    def member(comm):
        if comm.rank == 0:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            assert type(caught(comm.recv, blank(), 1)) is KeyboardInterrupt
        return caught(eventually, comm.synchronize)

    assert blamed(pair.run(member)) == (clique.AbortedError,)


def test_waiting_for_a_message_leaves_the_core_to_others(pair):
    def member(comm):
        if comm.rank == 0:
            time.sleep(0.5)
            return [comm.send(data(0, 5), 1, tag) for tag in (0, 1)]
        cpu, start = time.process_time(), time.monotonic()
        work = comm.recv(blank(), 0, 1, async_op=True)
        comm.recv(blank(), 0)
        work.wait()
        return time.process_time() - cpu, max(time.monotonic() - start, 0.5)

    used, waited = pair.run(member)[1]
    assert used < 0.05 * waited


def test_exit_finishes_a_send_that_the_peer_needs():
    name = clique.unique_id()
    sender = f"""
        import numpy, clique_client
        comm = clique_client.init({name!r}, rank=0, size=2)
        comm.send(numpy.arange({LARGE}), 1, async_op=True)
        comm.barrier()
    """
    with ThreadPoolExecutor(1) as pool, harness.Ranks(1) as receiver:
        done = pool.submit(harness.script, sender)

        def receive(_):
            with clique.init(name, rank=1, size=2, timeout=60) as comm:
                comm.barrier()
                time.sleep(0.1)
                return comm.recv(np.zeros(LARGE, int), 0)

        receiver.start_raw(receive)
        assert_same_bits(receiver.results()[0], np.arange(LARGE))
    assert (done.result().returncode, done.result().stderr) == (0, "")
