"""A lost rank comes back, on whichever node."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import calls
import clique_client as clique
import harness
import lifetimes
import node_tools
import nodes
import torch_ranks
from calls import blamed, check_all, members
from harness import caught, die, eventually
from nodes import grown
from rejoining import without

pytestmark = torch_ranks.needs_torch


def run(cluster, layout, size, member, newcomer, directory, **options):
    """The ranks after the first `size` are newcomers, which start once a file says so."""
    name = nodes.unique_id()

    def body(index):
        def rejoin(place, size=size, timeout=30, name=name):
            eventually((directory / "vacant").exists, 30)
            return clique.init(name, rank=place, size=size, timeout=timeout, rejoin=True)

        if index >= size:
            return newcomer(index, rejoin)
        with clique.init(name, rank=index, size=size, timeout=30) as comm:
            return member(comm)

    return torch_ranks.run(len(layout), body, env=cluster.env(layout), **options)


def shrunk(comm, directory, *victims):
    comm = without(comm, *victims)
    (directory / "vacant").touch()
    return comm


@pytest.mark.parametrize(
    ("layout", "victims"),
    [("aabb" + "c", [0]), ("aabb" + "bb", [2, 3]), ("aab" + "aa", [0, 1]), ("aaa" + "a", [1])],
)
def test_newcomers_take_their_places_in_order(cluster, layout, victims, tmp_path):
    size = len(layout) - len(victims)

    def check(comm, index):
        with comm:
            comm.barrier()
            assert comm.grow() is comm
            return members(comm, index)

    def member(comm):
        old = shrunk(comm, tmp_path, *victims)
        new = grown(old, size)
        assert "closed" in str(caught(old.barrier)) and set(new.joined) <= set(victims)
        return check(new, comm.rank)

    def newcomer(index, rejoin):
        comm = rejoin(victims[index - size])
        assert comm.rank in comm.joined
        return check(grown(comm, size), index)

    results = run(cluster, layout, size, member, newcomer, tmp_path, deaths=victims)
    order = [size + victims.index(r) if r in victims else r for r in range(size)]
    assert [results[index] for index in order] == [order] * size


def test_status_events_and_metrics_show_the_whole_cliques_places(cluster, tmp_path, capsys):
    """On a node that has neither rank 0 nor the vacant place, and across its daemon's restart."""
    directory = tmp_path / "daemon"
    directory.mkdir()
    flags = ["--metrics-address", "127.0.0.1:0", "--stall-seconds", "0.1"]

    def member(comm):
        comm = without(comm, 1)
        eventually((tmp_path / "grow").exists, 60)
        with grown(comm, 4) as whole:
            eventually((tmp_path / "end").exists, 60)
            whole.barrier()

    def newcomer(index, rejoin):
        if index == 4:
            gave_up = caught(rejoin, 1, timeout=3)
            return isinstance(gave_up, clique.CollectiveTimeoutError)
        eventually((tmp_path / "again").exists, 60)
        with rejoin(1) as comm:
            comm.barrier()

    def shown():
        return [
            ([rank["place"] for rank in each["ranks"]], [place["place"], place["wanted"]])
            for each in node_tools.cliques().values()
            for place in each["vacancies"]
        ]

    def counts(daemon, vacant, newcomers):
        lines = {f"clique_vacant_places {vacant}.0", f"clique_newcomers {newcomers}.0"}
        (port,) = node_tools.tcp_ports(daemon.pid)
        eventually(lambda: lines <= set(node_tools.scrape(port).splitlines()), 30)

    def next_of(feed):
        event = next(each for each in feed if "join" in each["kind"] or each["kind"] == "vacant")
        return event["kind"], event["ranks"]

    two = nodes.Nodes([cluster.directories["b"], str(directory)])
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setenv("CLIQUE_DIR", str(directory))
        with harness.daemon(directory, *flags) as daemon, node_tools.following() as feed:
            job = pool.submit(run, two, "aabb" + "aa", 4, member, newcomer, tmp_path, deaths=[1])
            assert next_of(feed) == ("vacant", [1]) and shown() == [([2, 3], [1, False])]
            counts(daemon, 1, 0)
            (tmp_path / "vacant").touch()
            assert [next_of(feed), next_of(feed)] == [("rejoining", [1]), ("not_rejoined", [1])]
            (tmp_path / "again").touch()
            assert next_of(feed) == ("rejoining", [1])
        with harness.daemon(directory, *flags) as daemon, node_tools.following() as feed:
            eventually(lambda: shown() == [([2, 3], [1, True])], 30)
            counts(daemon, 1, 1)
            assert node_tools.command("status") == 0
            assert "place 1 is vacant: a process at 127.0.0.1:" in capsys.readouterr().out
            (tmp_path / "grow").touch()
            assert next(each for each in feed if each["kind"] == "rejoined")["ranks"] == [1]
            eventually(lambda: shown() == [], 30)
            counts(daemon, 0, 0)
            (tmp_path / "end").touch()
            assert job.result()[4] is True


def test_wrong_newcomers_get_clear_errors_and_do_no_harm(cluster, tmp_path):
    def member(comm):
        comm = shrunk(comm, tmp_path, 2)
        while not all(members(comm, len(list(tmp_path.glob("refused-*"))) == 3)):
            assert comm.grow() is comm
        with comm:
            check_all(comm)

    def newcomer(index, rejoin):
        address = rejoin.__defaults__[-1].partition("@")[2]
        stranger = {"name": f"{clique.unique_id()}@{address}", "timeout": 0.7}
        place, options = [(1, {}), (2, {"size": 4}), (2, stranger)][index - 3]
        error = caught(rejoin, place, **options)
        (tmp_path / f"refused-{index}").touch()
        return str(error)

    taken, size, stranger = run(cluster, "abb" + "bbb", 3, member, newcomer, tmp_path, deaths=[2])[
        3:
    ]
    assert "place 1 is taken" in taken and "began with 3 ranks, but size is 4" in size
    assert "no clique of this job and user" in stranger


@pytest.mark.parametrize("fate", ["dies", "has no daemon"])
def test_newcomer_that_fails_half_way_costs_the_others_a_shrink(cluster, fate, tmp_path):
    def member(comm):
        comm = grown(shrunk(comm, tmp_path, 2), 3)
        assert blamed([caught(comm.barrier)]) == (clique.PeerLostError, 2)
        with comm.shrink() as again:
            check_all(again)
            return again.size

    def newcomer(_, rejoin):
        from clique_client._multinode.gloo import Link

        calls.before_next(Link, "connect", die)
        if fate == "has no daemon":
            os.environ["CLIQUE_DIR"] = str(tmp_path)
        return "no daemon answers" in str(caught(rejoin, 2))

    deaths = [2, 3] if fate == "dies" else [2]
    results = run(cluster, "abbb", 3, member, newcomer, tmp_path, deaths=deaths)
    assert results[:2] == [2, 2] and results[3]


@pytest.mark.parametrize("victim", [0, 1])
def test_survivor_that_dies_half_way_costs_the_newcomer_a_retry(cluster, victim, tmp_path):
    def member(comm):
        index, comm = comm.rank, shrunk(comm, tmp_path, 2)
        if index == victim:
            calls.before_next(type(comm._dispatcher), "grow", die)
        comm = grown(comm, 3)
        assert type(caught(comm.barrier)) is clique.PeerLostError
        with grown(comm.shrink(), 2) as again:
            return members(again, index)

    def newcomer(index, rejoin):
        with rejoin(2) as comm:
            return members(comm, index)

    results = run(cluster, "abbb", 3, member, newcomer, tmp_path, deaths=[victim, 2])
    assert results[1 - victim] == results[3] == [1 - victim, 3]


def test_rank_that_was_stopped_finds_its_place_taken_when_it_wakes(cluster, tmp_path):
    def member(comm):
        stopped = psutil.Process(members(comm, os.getpid())[1])
        if comm.rank == 1:
            stopped.suspend()
            return caught(comm.barrier), caught(comm.grow), caught(comm.shrink)
        eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
        comm.timeout = 0.1
        caught(comm.barrier)
        comm.timeout = 30
        comm = comm.shrink()
        (tmp_path / "vacant").touch()
        with grown(comm, 2) as comm:
            stopped.send_signal(signal.SIGCONT)
            check_all(comm)

    def newcomer(_, rejoin):
        with rejoin(1) as comm:
            check_all(comm)

    errors = run(cluster, "abb", 2, member, newcomer, tmp_path)[1]
    assert blamed(errors) == (clique.CollectiveTimeoutError, 1)


def test_rounds_of_kill_and_rejoin_leave_nothing_behind(cluster, tmp_path):
    name, rounds = nodes.unique_id(), int(os.environ.get("CLIQUE_TEST_ROUNDS", 6))

    def live(is_newcomer):
        comm = clique.init(name, rank=0, size=2, timeout=30, rejoin=is_newcomer)
        comm.barrier()
        die()

    def body(rank):
        if rank == 0:
            for round in range(rounds + 1):
                eventually((tmp_path / str(round)).exists, 30)
                process = multiprocessing.get_context("fork").Process(
                    target=live, args=(round > 0,)
                )
                process.start(), process.join()
            return None
        gc.disable()
        (tmp_path / "0").touch()
        process, memory, first = psutil.Process(), [], None
        comm = clique.init(name, rank=1, size=2, timeout=30)
        for round in range(rounds + 1):
            caught(lambda comm=comm: (comm.barrier(), comm.barrier()))
            comm = comm.shrink()
            comm.barrier()
            eventually(has_settled)
            first = first or lifetimes.held()
            lifetimes.await_no_more_than(first, after=f"round {round}")
            memory.append(process.memory_info().rss)
            (tmp_path / str(round + 1)).touch()
            comm = grown(comm, 2) if round < rounds else comm.close()
        return memory

    def has_settled():
        """The last thing that a rank opens is a connection to its own relay."""
        ends = {(each.laddr, each.raddr) for each in psutil.Process().net_connections("tcp")}
        is_leaving = any(each.name == "clique-leaving" for each in threading.enumerate())
        return not is_leaving and any((far, near) in ends for near, far in ends)

    memory = torch_ranks.run(2, body, env=cluster.env("ab"), seconds=30 + rounds)[1]
    assert min(memory[-2:]) - max(memory[:3]) < 8 << 20, memory
