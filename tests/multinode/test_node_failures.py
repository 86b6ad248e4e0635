"""Deaths, mismatches, timeouts, interrupts and exits in cliques across nodes."""

import contextlib
import gc
import os
import random
import resource
import signal
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calls
import clique_client as clique
import harness
import nodes
import reference
import torch_ranks
from calls import blamed
from clique_client._bootstrap.session import Session
from clique_client._multinode.failure_detector import Activity, find_culprits
from harness import caught, eventually
from nodes import check_sound, ones

pytestmark = torch_ranks.needs_torch


@pytest.mark.parametrize(
    ("layout", "victim", "when"),
    [("aabb", 3, "before"), ("aabb", 0, "during"), ("aab", 2, "before"), ("aab", 2, "during")],
)
def test_death_is_named_on_every_node_and_the_survivors_go_on(cluster, layout, victim, when):
    def body(comm):
        from clique_client._multinode.algorithms import Algorithms

        if comm.rank == victim:
            if when == "before":
                harness.die()
            calls.before_next(Algorithms, "_combine_nodes", harness.die)
        error = caught(lambda: [comm.all_reduce(ones()) for _ in range(2)])
        assert caught(comm.barrier).ranks == [victim]
        with comm.shrink() as survivors:
            check_sound(survivors)
            return error, calls.members(survivors, comm.rank)

    results = cluster.run(layout, body, timeout=600, deaths=[victim])
    del results[victim]
    assert blamed([error for error, _ in results]) == (clique.PeerLostError, victim)
    assert [ranks for _, ranks in results] == [sorted({*range(len(layout))} - {victim})] * len(
        results
    )


def test_forked_child_neither_uses_the_clique_nor_hides_its_parents_death(cluster, tmp_path):
    def body(comm):
        if comm.rank == 1:
            descriptors = len(os.listdir("/proc/self/fd"))
            if os.fork() == 0:
                try:
                    assert len(os.listdir("/proc/self/fd")) <= descriptors
                    (tmp_path / "child").write_text(str(caught(comm.barrier)))
                    eventually((tmp_path / "noticed").exists, 60)
                finally:
                    os._exit(0)
            eventually((tmp_path / "child").exists)
        check_sound(comm)
        if comm.rank == 1:
            harness.die()
        error = caught(comm.recv, ones(), 1)
        (tmp_path / "noticed").touch()
        return error

    error, _ = cluster.run("ab", body, timeout=30, deaths=[1])
    assert blamed([error]) == (clique.PeerLostError, 1)
    assert "forked" in (tmp_path / "child").read_text()


def test_slow_rank_passes_and_leaving_harms_only_those_that_wait(cluster):
    def body(comm):
        time.sleep(0.7 * (comm.rank == 2))
        x = comm.broadcast(reference.data(comm.rank, 3_000_000), 2)
        reference.assert_same_bits(x, reference.data(2, 3_000_000))
        if comm.rank == 2:  # so that it sees its neighbour blame it
            return calls.before_next(Session, "leave", lambda: time.sleep(0.3))
        return caught(comm.barrier)

    *errors, _ = cluster.run("abb", body)
    assert blamed(errors) == (clique.PeerLostError, 2)
    assert all("left the clique before" in str(error) for error in errors), errors


MISMATCHES = {
    "count": (lambda c, odd: c.all_reduce(ones()[odd:]), "999 x float32"),
    "op": (lambda c, odd: c.all_reduce(ones(), "avg" if odd else "sum"), "avg"),
    "collective": (lambda c, odd: c.barrier() if odd else c.all_reduce(ones()), "barrier"),
    "empty": (lambda c, odd: c.all_reduce(ones()[: 1 - odd]), "(0 x float32"),
    "root": (lambda c, odd: c.broadcast(ones(), odd), "root 1"),
    "codec": (
        lambda c, odd: c.all_reduce(
            ones().astype(reference.BFLOAT16), codec="logfmt10" if odd else None
        ),
        "logfmt10",
    ),
    "refused": (
        lambda c, odd: (odd and caught(c.all_reduce, ones(), "?"), c.all_reduce(ones())),
        "refused",
    ),
    "counts": (
        lambda c, odd: c.all_to_all(ones()[:3], recv_counts=[1 + odd, 1, 1]),
        "rank 0 sends 4 B to rank 2",
    ),
    "team": (lambda c, odd: c.split_strided(odd, 1, 2), "gave (1, 1, 2)"),
    "far message": (
        lambda c, odd: c.send(ones(), 0) if odd else c.recv(ones()[1:], 2),
        "rank 2 made send(1000 x float32, peer 0",
    ),
}


@pytest.mark.parametrize(
    ("layout", "kind"),
    [*(("aab", kind) for kind in MISMATCHES), ("abb", "op"), ("abb", "collective")],
)
def test_mismatch_is_raised_on_every_rank_of_every_node(cluster, layout, kind):
    make, text = MISMATCHES[kind]

    def body(comm):
        assert isinstance(caught(comm.all_reduce, ones(), "?"), ValueError)  # all go on
        comm.barrier()
        return caught(lambda: (make(comm, int(comm.rank == 2)), comm.barrier()))

    errors = cluster.run(layout, body)
    assert blamed(errors) == (clique.MismatchError,)
    assert all(text in str(error) for error in errors), errors


def test_mismatch_inside_a_node_names_ranks_of_the_whole_clique(cluster):
    def body(comm):
        message = [comm.barrier, lambda: comm.send(ones(), 2), lambda: comm.recv(ones()[1:], 1)]
        return caught(lambda: (message[comm.rank](), comm.barrier()))

    for error in cluster.run("abb", body):
        assert isinstance(error, clique.MismatchError)
        assert "rank 1 made send" in str(error) and "rank 2 made recv" in str(error)


def test_running_out_of_descriptors_in_teams_is_an_error_and_no_abort(cluster):
    def body(comm):
        most = len(os.listdir("/proc/self/fd")) + 60 + 7 * comm.rank
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        teams = []
        return str(caught(lambda: teams.extend(comm.split(0) for _ in range(100))))

    assert all("descriptors" in error for error in cluster.run("ab", body, seconds=30))


def exits(cluster, source):
    """The finished processes of two ranks on two nodes that have run this and never closed."""
    prelude = """
        import os, sys, time, weakref, numpy as np, clique_client as clique, harness
        comm = clique.init(sys.argv[1], rank=int(sys.argv[2]), size=2, timeout=50)
    """
    source = textwrap.dedent(prelude) + textwrap.dedent(source)
    name, env = clique.unique_id(host="127.0.0.1"), cluster.env("ab")
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda r: harness.script(source, name, r, env=env(r)), range(2)))


def test_processes_that_never_close_exit_cleanly_after_their_last_call(cluster):
    source = """
        if comm.rank:
            print(comm.all_reduce(np.ones(1 << 20)).sum(), comm.recv(np.ones(1), 0))
        else:
            comm.all_reduce(np.ones(1 << 20), async_op=True)
            comm.send(np.zeros(1), 1, async_op=True)
    """
    outcomes = [(each.returncode, each.stdout, each.stderr) for each in exits(cluster, source)]
    assert outcomes == [(0, "", ""), (0, "2097152.0 [0.]\n", "")]


@pytest.mark.parametrize(
    ("then", "status", "words"),
    [
        ("pass", 1, "nothing raised it: MismatchError"),
        ("comm.__exit__(None, None, None)", 1, "Traceback"),
        ("comm.close(); harness.caught(work.wait)", 0, ""),
    ],
)
def test_failure_that_nothing_has_raised_is_not_lost(cluster, then, status, words):
    source = f"""
        work = comm.broadcast(np.ones(1 + comm.rank), async_op=True)
        harness.eventually(comm._dispatcher.has_failed_calls)
        {then}
    """
    for done in exits(cluster, source):
        assert done.returncode == status and words in done.stderr, done.stderr
        assert ("nothing raised" in done.stderr) == ("nothing" in words)


def test_exit_waits_until_a_messages_thread_has_let_go_of_its_array(cluster):
    """A thread that is ended in a tensor's destructor aborts the process."""
    source = """
        def free(_):
            freeing.append(os.write(1, b"freeing "))
            time.sleep(2)
            os.write(1, b"freed")

        freeing = []
        if comm.rank:
            reference = weakref.ref(x := np.ones(3), free)
            comm.recv(x, 0, async_op=True)
            del x
        comm.barrier()
        harness.eventually(lambda: freeing) if comm.rank else comm.send(np.ones(3), 1)
    """
    outcomes = [(each.returncode, each.stdout) for each in exits(cluster, source)]
    assert outcomes == [(0, ""), (0, "freeing freed")]


def test_interrupted_shrink_goes_on_and_close_ends_one(cluster, tmp_path):
    def body(comm):
        comm.barrier()
        if comm.rank == 0:
            eventually((tmp_path / "ready").exists)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            assert isinstance(caught(comm.shrink), KeyboardInterrupt)
            (tmp_path / "interrupted").touch()
        (tmp_path / "ready").touch()
        eventually((tmp_path / "interrupted").exists)
        with comm.shrink() as survivors:
            check_sound(survivors)
            if comm.rank == 1:
                (tmp_path / "checked").touch()
                eventually((tmp_path / "closed").exists)
                return survivors.size
            eventually((tmp_path / "checked").exists)
            threading.Timer(0.3, survivors.close).start()
            error = caught(survivors.shrink)
            (tmp_path / "closed").touch()
            return str(error)

    assert cluster.run("ab", body) == ["the communicator is closed", 2]


def test_death_in_the_middle_of_a_transfer_ends_the_waits_for_it(cluster):
    """Gloo forgets a transfer whose first bytes have moved, and never ends its wait."""

    def body(comm):
        x = np.ones(64 << 20, "uint8")
        comm.broadcast(x)
        comm.barrier()
        if comm.rank == victim:
            threading.Timer(0.1, harness.die).start()
        error = caught(lambda: [comm.broadcast(x) for _ in range(10_000)])
        with comm.shrink() as survivors:
            check_sound(survivors)
        return error

    for victim in (0, 1):
        errors = cluster.run("ab", body, timeout=600, deaths=[victim], seconds=20)
        assert blamed([errors[1 - victim]]) == (clique.PeerLostError, victim)


@pytest.mark.parametrize("seed", range(6))
def test_death_at_any_moment_is_named_and_survived(cluster, seed):
    choice = random.Random(seed).choice
    layout, count = choice(["aabb", "abc", "aab"]), choice([10, 50_000, 3_000_000])
    victim, delay = choice(range(len(layout))), choice(range(50)) / 1000
    collective = choice(["all_reduce", "all_gather"])

    def body(comm):
        x, call = np.zeros(count, "float32"), getattr(comm, collective)
        check_sound(comm)

        def work():
            comm.barrier()
            if comm.rank == victim:
                threading.Timer(delay, harness.die).start()
            while True:
                call(x)

        error = caught(work)
        with comm.shrink() as survivors:
            check_sound(survivors)
        return error

    errors = cluster.run(layout, body, timeout=600, deaths=[victim], seconds=30)
    del errors[victim]
    assert blamed(errors) == (clique.PeerLostError, victim)


def test_timeout_spares_a_rank_that_is_itself_waiting_for_the_culprit(cluster):
    def body(comm):
        comm.barrier()
        comm.timeout = 0.5 if comm.rank == 2 else 30
        if comm.rank == 1:
            eventually(lambda: comm._dispatcher._detector.error, 30)
            return None
        error = caught(comm.recv, ones(), 1) if comm.rank == 0 else caught(comm.barrier)
        comm.timeout = 30
        with comm.shrink() as survivors:
            assert survivors.size == 2
        return error

    first, _, third = cluster.run("abc", body)
    assert blamed([first, third]) == (clique.CollectiveTimeoutError, 1)


def test_timeout_at_the_end_of_a_pipeline_is_survived_by_all_before_it(cluster, tmp_path):
    def body(comm):
        if comm.rank == 3:
            return eventually((tmp_path / "shrunk").exists, 30)
        (tmp_path / f"waiting-{comm.rank}").touch()
        if comm.rank == 0:
            eventually(lambda: len(list(tmp_path.glob("waiting-*"))) == 3)
            comm.timeout = 0.5
        error = caught(comm.recv, ones(), comm.rank + 1)
        comm.timeout = 30
        with comm.shrink() as survivors:
            assert calls.members(survivors, comm.rank) == [0, 1, 2]
        (tmp_path / "shrunk").touch()
        return error

    errors = cluster.run("abbc", body)[:3]
    assert blamed(errors) == (clique.CollectiveTimeoutError, 3) and "held up" in str(errors[0])


@given(st.lists(st.none() | st.lists(st.integers(0, 5), max_size=2), min_size=6, max_size=6))
def test_no_rank_is_blamed_that_waits_for_one_that_is_stuck(waits):
    answers = {r: Activity(1, None, peers) for r, peers in enumerate(waits) if peers is not None}
    reached = set(waits[0] or ())
    for _ in waits:
        reached |= {peer for rank in reached for peer in waits[rank] or ()}
    stuck = sorted(rank for rank in reached if not waits[rank])
    assert find_culprits(0, answers, set(range(6))) == (stuck or sorted(set(waits[0] or ())))


def test_a_thousand_messages_keep_their_tags_apart_and_take_no_thread_each(cluster):
    tags = [973, 33921, *(n << shift for n in range(1, 666, 2) for shift in (29, 31, 52))]

    def body(comm):
        threads, peer = psutil.Process().num_threads(), 1 - comm.rank
        call, order = (comm.recv, tags[::-1]) if comm.rank else (comm.send, tags)
        comm.rank and comm.barrier()
        works = [call(np.full(50, tag * peer), peer, tag, async_op=True) for tag in order]
        assert psutil.Process().num_threads() <= threads + 3
        comm.rank or comm.barrier()
        return [set(work.wait()) for work in works]

    assert cluster.run("ab", body)[1] == [{tag} for tag in tags[::-1]]


@pytest.mark.parametrize("call", ["shrink", "split"])
def test_death_while_gloo_connects_is_named_at_once(cluster, call):
    def body(comm):
        from clique_client._multinode import gloo

        comm.barrier()
        if comm.rank == victim:
            calls.before_next(gloo._Addresses, "get", harness.die)
        if call == "split":
            assert caught(comm.split, 0).ranks == [victim]
        with comm.shrink() as survivors:
            return calls.members(survivors, comm.rank)

    for victim in (0, 2):  # Gloo's ranks either listen or connect
        results = cluster.run("abc", body, timeout=600, deaths=[victim], seconds=20)
        assert results[1] == sorted({0, 1, 2} - {victim})


def test_rank_that_wakes_to_the_others_first_votes_does_not_go_on_alone(cluster, tmp_path):
    def body(comm):
        from clique_client._multinode import engine

        def decide_on_old_votes(detector):
            engine.find_survivors = find_survivors
            eventually((tmp_path / "shrunk").exists)
            return detector.roster.derive("survivors", detector.roster.members)

        comm.barrier()
        if comm.rank == 1:
            find_survivors, engine.find_survivors = engine.find_survivors, decide_on_old_votes
            return caught(comm.shrink)
        comm.timeout = 0.1
        with comm.shrink() as alone:
            (tmp_path / "shrunk").touch()
            return alone.size

    size, error = cluster.run("ab", body, timeout=600, seconds=20)
    assert size == 1 and blamed([error]) == (clique.CollectiveTimeoutError, 1)


def test_ctrl_c_in_a_team_reaches_its_ranks_and_shrink_the_others(cluster):
    def body(comm):
        with comm.split(0 if comm.rank < 2 else None) or contextlib.nullcontext() as team:
            if comm.rank == 0:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            peer = team and 1 - team.rank
            error = caught(team.recv, ones(), peer) if team else caught(comm.barrier)
            with comm.shrink() as again:
                return type(error), again.size

    kinds = [KeyboardInterrupt, clique.AbortedError, clique.AbortedError]
    assert cluster.run("abb", body, timeout=600, seconds=20) == [(kind, 3) for kind in kinds]


def test_array_is_the_programs_again_as_soon_as_ctrl_c_has_ended_its_call(cluster):
    def body(comm):
        from clique_client._multinode.algorithms import Algorithms

        def press_and_dawdle():
            os.kill(os.getpid(), signal.SIGINT), time.sleep(0.3)

        if comm.rank == 0:
            calls.before_next(Algorithms, "_combine_nodes", press_and_dawdle)
        x = ones()
        with contextlib.suppress(KeyboardInterrupt, clique.AbortedError):
            comm.all_reduce(x)
        x[:] = 5
        with comm.shrink() as again:
            return set(again.all_reduce(x))

    assert cluster.run("ab", body) == [{10}, {10}]


def test_ctrl_c_ends_init_and_frees_the_port(cluster):
    name = nodes.unique_id()

    def body(rank):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        assert type(caught(clique.init, name, rank=rank, size=3)) is KeyboardInterrupt
        return eventually(lambda: not psutil.Process().net_connections("tcp") or gc.collect() < 0)

    assert torch_ranks.run(1, body) == torch_ranks.run(1, lambda _: body(1)) == [True]


@pytest.mark.parametrize("quitter", [0, 1])
def test_abort_keeps_its_reason_when_the_rank_closes_at_once(cluster, quitter):
    def body(comm):
        comm.barrier()
        if comm.rank != quitter:
            return repr(caught(comm.recv, ones(), quitter))
        comm._dispatcher._detector.mesh.post(time.sleep, 0.3)  # as on a busy machine
        time.sleep(0.05)
        comm.abort("the loss is NaN")

    told = repr(clique.AbortedError(f"rank {quitter} aborted the clique: the loss is NaN"))
    assert set(cluster.run("aab", body)) == {None, told}
