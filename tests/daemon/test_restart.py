"""Killing or upgrading the daemon fails no job."""

import os
import signal
import time
from contextlib import closing

import pytest

import clique_client as clique
import harness
import node_tools as node
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.lease import Lease
from clique_client._cli import monitor
from clique_proto import lease as wire
from harness import Ranks, caught, die, eventually
from reference import assert_same_bits, data, expected


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))


def checked(comm, round=0):
    got = comm.all_reduce(data(comm.rank, 99_999, round=round))
    assert_same_bits(got, expected(comm.size, 99_999, round=round))


def attached(name):
    return sum(rank["attached"] for rank in node.cliques().get(name, {"ranks": []})["ranks"])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_joins_outlast_a_restart(tmp_path, how):
    def member(rank):
        if rank == 2:
            eventually((tmp_path / "restarted").exists, 60)
        with clique.init("job", rank=rank, size=3, timeout=60) as comm:
            checked(comm)

    with Ranks(3) as ranks:
        with harness.daemon(tmp_path) as daemon:
            ranks.start_raw(member)
            eventually(lambda: attached("job") == 2, 60)
            daemon.send_signal(how)
            daemon.wait()
        assert "Traceback" not in daemon.log.result()
        if how == signal.SIGKILL:
            time.sleep(2)  # longer than a rank waits for a daemon that it has never met
        with harness.daemon(tmp_path):
            (tmp_path / "restarted").touch()
            ranks.results()


@pytest.mark.parametrize("dies", [False, True], ids=["late", "dead"])
def test_daemon_dies_between_forming_a_clique_and_the_last_attach(tmp_path, dies):
    def member(rank):
        attach = Lease.attach

        def attach_late(lease, check):
            eventually((tmp_path / "killed").exists, 60)
            return die() if dies else attach(lease, check)

        if rank == 1:
            Lease.attach = attach_late
        try:
            with clique.init("job", rank=rank, size=2, timeout=600) as comm:
                checked(comm)
        except clique.PeerLostError as error:
            return error.ranks

    with Ranks(2) as ranks:
        with harness.daemon(tmp_path) as daemon:
            ranks.start_raw(member)
            eventually(
                lambda: any(r["call"] for c in node.cliques().values() for r in c["ranks"]), 60
            )
            daemon.kill()
            daemon.wait()
        (tmp_path / "killed").touch()
        if dies:
            assert ranks.results(deaths=[1])[0] == [1]
        else:
            with harness.daemon(tmp_path):
                assert ranks.results() == [None, None]


@pytest.mark.parametrize("when", ["meanwhile", "later"])
def test_clique_goes_on_and_a_death_is_still_reported(tmp_path, when):
    def stage(name):
        eventually((tmp_path / name).exists, 60)

    def member(rank):
        with clique.init("job", rank=rank, size=2, timeout=60) as comm:
            checked(comm)
            (tmp_path / f"joined{rank}").touch()
            stage("killed")
            checked(comm, 1)
            comm.barrier()
            (tmp_path / "went on").touch()
            if when == "later":  # its descriptors travel through the next daemon
                comm.free(comm.empty(8, "int8"))
            if rank == 1:
                stage("killed" if when == "meanwhile" else "watched")
                os._exit(0)
            stage("reported")
            error = caught(comm.barrier)
            with comm.shrink() as rest:
                checked(rest)
            return error

    with Ranks(2) as ranks:
        with harness.daemon(tmp_path) as daemon:
            ranks.start_raw(member)
            stage("joined0"), stage("joined1")
            daemon.kill()
        (tmp_path / "killed").touch()
        stage("went on")
        if when == "meanwhile":
            ranks.processes[1].join()
        with harness.daemon(tmp_path) as daemon:
            eventually(lambda: attached("job") == (1 if when == "meanwhile" else 2), 60)
            (tmp_path / "watched").touch()
            eventually(lambda: node.cliques()["job"]["summary"] == "rank 1 died or left early")
            (tmp_path / "reported").touch()
            error, _ = ranks.results(deaths=[1])
            eventually(lambda: not node.cliques())
    assert (type(error), error.ranks) == (clique.PeerLostError, [1])
    assert daemon.log.result().count("rank_lost") == daemon.log.result().count(": rank 1") == 1


def test_events_are_followed_through_a_restart(tmp_path):
    with closing(monitor.follow_events(Daemon.find())) as feed:
        for name in ("before", "after"):
            with harness.daemon(tmp_path):
                assert next(feed)["kind"] == "subscribed"
                clique.init(name, rank=0, size=1).close()
                told = (event for event in feed if event["kind"] != "subscribed")
                assert [event["sequence"] for event in node.until(told, "closed", name)] == [1, 2]


def test_job_outlasts_an_upgrade_to_a_daemon_that_it_cannot_work_with(tmp_path, monkeypatch):
    ours = wire.PROTOCOL_VERSION
    (tmp_path / "sitecustomize.py").write_text(
        "from clique_proto import lease\nlease.PROTOCOL_VERSION += 1"
    )

    def member(comm):
        comm.barrier()
        (tmp_path / f"joined{comm.rank}").touch()
        eventually((tmp_path / "upgraded").exists, 60)
        refusal = caught(clique.init, rank=0, size=1)
        time.sleep(0.3)  # in which its lease is refused too
        checked(comm)
        comm.barrier()
        return refusal, die() if comm.rank == 1 else caught(comm.barrier)

    with Ranks(2) as ranks:
        with harness.daemon(tmp_path):
            ranks.start(member, timeout=60)
            eventually(lambda: len(list(tmp_path.glob("joined*"))) == 2, 60)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with harness.daemon(tmp_path):
            (tmp_path / "upgraded").touch()
            (refusal, error), _ = ranks.results(deaths=[1])
    assert type(refusal) is clique.DaemonError
    assert f"has protocol {ours} " in str(refusal) and f"daemon protocol {ours + 1}" in str(refusal)
    assert (type(error), error.ranks) == (clique.PeerLostError, [1])
