"""Set-up fails on all ranks together, with its cause, and the name is free again."""

import dataclasses
import resource
import signal
import threading

import psutil
import pytest

import clique_client as clique
import harness
import node_tools as node
from clique_client._bootstrap.daemon import Daemon
from clique_client._shm import engine
from clique_proto import layout
from harness import Ranks, caught, die, eventually
from reference import assert_same_bits, data, expected


@pytest.fixture(scope="module")
def pair():
    with Ranks(2) as ranks:
        yield ranks


def assert_name_is_free(ranks, name):
    size = ranks.size

    def member(rank):
        with clique.init(name, rank=rank, size=size, timeout=30) as comm:
            return comm.all_reduce(data(rank, 9))

    ranks.start_raw(member)
    for got in ranks.results():
        assert_same_bits(got, expected(size, 9))


def test_absent_ranks_are_named(pair):
    name = clique.unique_id()
    timeouts = [0.2, 30]

    def member(rank):
        eventually(lambda: rank == 1 or name in node.cliques(), 30)
        return caught(clique.init, name, rank=2 * rank, size=4, timeout=timeouts[rank])

    pair.start_raw(member)
    for error in pair.results():
        assert (type(error), error.ranks) == (clique.CollectiveTimeoutError, [1, 3])
    assert_name_is_free(pair, name)


@pytest.mark.parametrize(
    ("places", "cause"),
    [([(1, 2), (1, 2)], "rank 1 joined twice"), ([(0, 2), (1, 3)], "size 3")],
    ids=["duplicate", "another size"],
)
def test_ranks_that_disagree_all_raise(pair, places, cause):
    name = clique.unique_id()
    pair.start_raw(lambda r: caught(clique.init, name, rank=places[r][0], size=places[r][1]))
    for error in pair.results():
        assert type(error) is clique.MismatchError
        assert cause in str(error)
    assert_name_is_free(pair, name)


def test_another_version_is_refused_with_both_versions(pair, monkeypatch):
    name, ours = clique.unique_id(), layout.VERSION
    monkeypatch.setattr(layout, "VERSION", ours + 1)
    with pytest.raises(clique.DaemonError, match=f"layout {ours + 1}, the daemon .* layout {ours}"):
        clique.init(name, rank=0, size=2)
    assert_name_is_free(pair, name)


@pytest.mark.parametrize("victim", [0, 1])
def test_out_of_memory_on_one_rank_reaches_all_with_the_cause(pair, victim):
    name = clique.unique_id()

    def member(rank):
        limits, plan_host = resource.getrlimit(resource.RLIMIT_AS), engine.plan_host

        # gRPC aborts the process when it runs out, so the limit falls after the join.
        def limit_then_plan(*arguments):
            used = psutil.Process().memory_info().vms
            resource.setrlimit(resource.RLIMIT_AS, (used // 2, limits[1]))
            return plan_host(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            if rank == victim:
                patch.setattr(engine, "plan_host", limit_then_plan)
            error = caught(clique.init, name, rank=rank, size=2, timeout=30)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        return error

    pair.start_raw(member)
    errors = pair.results()
    assert isinstance(errors[victim], OSError | MemoryError)
    assert type(errors[1 - victim]) is clique.AbortedError
    assert f"rank {victim}" in str(errors[1 - victim])
    assert "memory" in str(errors[1 - victim]).lower()
    assert_name_is_free(pair, name)


def test_death_while_joining_is_named(pair):
    name = clique.unique_id()

    def member(rank):
        def die_once_both_wait():
            eventually(lambda: node.cliques().get(name, {}).get("culprits") == [2], 30)
            die()

        if rank == 1:
            threading.Thread(target=die_once_both_wait).start()
        return caught(clique.init, name, rank=rank, size=3, timeout=30)

    with Ranks(2) as ranks:
        ranks.start_raw(member)
        error, _ = ranks.results(deaths=[1])
    assert (type(error), error.ranks) == (clique.PeerLostError, [1])
    assert_name_is_free(pair, name)


@pytest.mark.parametrize("stage", ["Session", "Dispatcher"])
def test_death_between_joining_and_the_first_step_is_named(stage):
    name = clique.unique_id()

    def member(rank):
        if rank == 0:
            module = clique._engine.forming if stage == "Session" else clique._init
            setattr(module, stage, lambda *_: die())
        return caught(clique.init, name, rank=rank, size=2, timeout=30)

    with Ranks(2) as ranks:
        ranks.start_raw(member)
        _, error = ranks.results(deaths=[0])
    assert (type(error), error.ranks) == (clique.PeerLostError, [0])


@pytest.mark.parametrize("name", ["", "a/b\0c \udc80 é", "long" * 2000], ids=range(3))
def test_any_string_is_a_name_and_may_be_used_again_at_once(pair, name):
    assert_name_is_free(pair, name)
    assert_name_is_free(pair, name)


def test_missing_daemon_is_an_error_that_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path / "nobody"))
    daemon = Daemon.find()
    assert not daemon.private and daemon.patience <= 2
    monkeypatch.setattr(Daemon, "find", lambda: dataclasses.replace(daemon, patience=0.05))
    with pytest.raises(clique.DaemonError, match=r"cliqued --dir .*nobody"):
        clique.init()


def test_busy_daemon_is_waited_for(tmp_path, monkeypatch):
    directory = tmp_path / ("a directory whose name is too long for a socket " * 3)
    monkeypatch.setenv("CLIQUE_DIR", str(directory))
    with harness.daemon(directory) as daemon:
        daemon.send_signal(signal.SIGSTOP)
        impatient = dataclasses.replace(Daemon.find(), patience=0.05)
        monkeypatch.setattr(Daemon, "find", lambda: impatient)
        threading.Timer(0.3, daemon.send_signal, [signal.SIGCONT]).start()
        with clique.init(rank=0, size=1) as comm:
            assert_same_bits(comm.all_reduce(data(0, 3)), data(0, 3))
