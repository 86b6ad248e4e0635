"""What operators see of a rejoin, and rejoins across a restart of the daemon."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import clique_client as clique
import harness
import node_tools as node
from calls import check_all
from clique_client._bootstrap.lease import Lease
from harness import eventually
from rejoining import await_newcomers, vacancies


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def without_rank_0(pool, stack):
    comms = list(pool.map(lambda rank: clique.init("job", rank=rank, size=3, timeout=60), range(3)))
    comms.pop(0).close()
    return [stack.enter_context(new) for new in pool.map(clique.Communicator.shrink, comms)]


def ask_for_place_0(pool):
    return pool.submit(clique.init, "job", rank=0, size=3, timeout=60, rejoin=True)


def grown(comm):
    while (new := comm.grow()) is comm:
        pass
    return new


def check_whole(pool, stack, futures):
    comms = [stack.enter_context(future.result()) for future in futures]
    assert [(comm.rank, comm.joined) for comm in comms] == [(rank, [0]) for rank in range(3)]
    list(pool.map(check_all, comms))
    assert vacancies("job") == {}


def test_status_events_and_metrics_show_vacant_places_and_who_waits(pool, capsys):
    def shows(vacant, newcomers):
        lines = {f"clique_vacant_places {vacant}.0", f"clique_newcomers {newcomers}.0"}
        return lambda: lines <= set(node.scrape(port).splitlines())

    flags = ["--metrics-address", "127.0.0.1:0", "--stall-seconds", "0.1"]
    with node.own_daemon(*flags) as daemon, node.following() as feed, ExitStack() as stack:
        (port,) = node.tcp_ports(daemon.pid)
        comms = without_rank_0(pool, stack)
        eventually(shows(1, 0))
        harness.caught(clique.init, "job", rank=1, size=3, timeout=0.01, rejoin=True)
        newcomer = ask_for_place_0(pool)
        eventually(shows(1, 1))
        status = node.cliques()["job"]
        assert [rank["place"] for rank in status["ranks"]] == [1, 2]
        (vacancy,) = status["vacancies"]
        assert (vacancy["place"], vacancy["wanted"], vacancy["pid"]) == (0, True, os.getpid())
        assert node.command("status") == 0
        shown = capsys.readouterr().out
        assert "0 (place 1)" in shown and f"place 0 is vacant: pid {os.getpid()} has" in shown
        check_whole(pool, stack, [newcomer, *(pool.submit(comm.grow) for comm in comms)])
        eventually(shows(0, 0))
        events = node.until(feed, "rejoined", "job")
    told = [(e["kind"], e["ranks"]) for e in events if "join" in e["kind"] or e["kind"] == "vacant"]
    assert told == [("vacant", [0]), ("not_rejoined", [1]), ("rejoining", [0]), ("rejoined", [0])]


@pytest.mark.parametrize("when", ["before it asks", "while it waits", "while it answers"])
def test_rejoin_outlasts_the_daemon(pool, tmp_path, monkeypatch, when):
    def attach_once_it_is_dead(lease, check):
        if next(attached):
            first.kill()
            first.wait()
        return attach(lease, check)

    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    attach, attached = Lease.attach, iter([False, True, *[False] * 9])
    with ExitStack() as stack:
        with harness.daemon(tmp_path) as first:
            comms = without_rank_0(pool, stack)
            if when != "before it asks":
                newcomer = ask_for_place_0(pool)
                await_newcomers("job", 0)
            if when == "while it answers":
                monkeypatch.setattr(Lease, "attach", attach_once_it_is_dead)
                growing = [pool.submit(comm.grow) for comm in comms]
            else:
                first.kill()
            first.wait()
        if when != "while it answers":
            leases = [comm._open().session.membership.lease for comm in comms]
            eventually(lambda: not any(lease.is_current for lease in leases))
            assert list(pool.map(clique.Communicator.grow, comms)) == comms
        with harness.daemon(tmp_path) as second:
            if when == "before it asks":
                newcomer = ask_for_place_0(pool)
            if when != "while it answers":
                await_newcomers("job", 0)
                growing = [pool.submit(grown, comm) for comm in comms]
            check_whole(pool, stack, [newcomer, *growing])
        assert "Traceback" not in first.log.result() + second.log.result()
