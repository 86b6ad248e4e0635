"""A real cliqued: its sockets, its life, and the private one that ranks start."""

import os
import resource
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import clique_client as clique
import harness
from clique_client._bootstrap.connection import Descriptor
from clique_daemon._state.handles import CAPACITY
from clique_proto import lease as wire
from clique_proto import linux
from clique_proto.v1.clique_pb2 import JoinRequest
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.lease_pb2 import Attach, LeaseReply, LeaseRequest
from harness import Ranks, eventually, holdings
from node_tools import connect, join_request, new_channel, new_lease, serves
from reference import assert_same_bits, data, expected


def lease(stack):
    return stack.enter_context(new_lease())


def test_second_daemon_exits_with_a_message_and_leaves_the_sockets_alone():
    command = [sys.executable, "-m", "clique_daemon"]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == wire.EXIT_TRY_AGAIN
    assert f"already running in {os.environ['CLIQUE_DIR']}" in second.stderr
    assert serves()


def test_health_answers_with_200_joins_waiting():
    with ExitStack() as stack:
        joining, probing = (stack.enter_context(new_channel()) for _ in range(2))
        joins = []
        for _ in range(200):
            name, token = clique.unique_id().encode(), lease(stack).token
            request = JoinRequest(token=token, name=name, size=2, timeout_seconds=60)
            joins.append(CliqueStub(joining).Join.future(request))
        for service in ("", "clique.v1.Clique"):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(probing).Check(request, timeout=10)
            assert reply.status == reply.SERVING
        assert serves()
        assert not any(join.done() for join in joins)


def test_bad_requests_are_refused_and_harm_nobody():
    with connect(os.environ["CLIQUE_DIR"]) as sock:
        wire.send(sock, LeaseRequest(attach=Attach()).SerializeToString())
        assert "Hello" in LeaseReply.FromString(wire.receive(sock)[0]).error
        wire.send(sock, b"\xff" * 20)
        with pytest.raises(ConnectionError):
            wire.receive(sock)
    with ExitStack() as stack:
        stub = CliqueStub(stack.enter_context(new_channel()))
        for token, size, code in [
            (b"stale", 1, grpc.StatusCode.UNAUTHENTICATED),
            (lease(stack).token, 65, grpc.StatusCode.INVALID_ARGUMENT),
        ]:
            join = stub.Join.future(JoinRequest(token=token, size=size, timeout_seconds=1))
            assert join.code() == code
    assert serves()


def test_handle_cache_is_bounded_and_emptied_with_its_lease(shared_daemon):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2 * CAPACITY:
        pytest.skip("the daemon may not open enough files to fill its cache")

    def held():
        return sum("memfd:handle" in name for name in holdings(shared_daemon.pid))

    with ExitStack() as stack:
        memory = Descriptor(linux.memfd_create("handle"))
        peer, owner = lease(stack), lease(stack)
        handles = [owner.offer(memory) for _ in range(CAPACITY + 100)]
        assert held() == CAPACITY
        fetched = peer.fetch(handles[-1], 1, lambda: None)
        assert os.path.sameopenfile(memory.fd, fetched.fd)
        owner.close()
        eventually(lambda: held() == 0)


def test_daemon_out_of_descriptors_rests_and_recovers(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    with harness.daemon(tmp_path) as daemon:
        most = psutil.Process(daemon.pid).num_fds() + 10
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (most, most))
        with ExitStack() as stack:
            for _ in range(15):
                stack.enter_context(connect(tmp_path))
            time.sleep(0.5)
        assert eventually(lambda: psutil.Process(daemon.pid).num_fds() < most - 8) and serves()
    assert 1 <= daemon.log.result().count("cannot accept") < 100


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The directory in which ranks will start a daemon, which is gone after the test."""
    if os.path.isdir(wire.SYSTEM_DIR):
        pytest.skip("this machine has a system daemon, so ranks start no private one")
    monkeypatch.delenv("CLIQUE_DIR")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("CLIQUE_IDLE_EXIT", "2")
    monkeypatch.setenv("CLIQUE_STALL_SECONDS", "0.1")  # it then looks at its clock that often
    directory = tmp_path / f"clique-{os.geteuid()}"
    yield directory
    eventually(lambda: not (directory / wire.LEASE_SOCKET).exists(), 30)


def pid_of_daemon(directory):
    with connect(directory) as sock:
        return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def test_16_ranks_racing_to_start_a_daemon_end_with_one_that_exits_when_idle(private):
    def member(comm):
        assert_same_bits(comm.all_reduce(data(comm.rank, 9)), expected(16, 9))
        pid = pid_of_daemon(private)
        assert os.getsid(pid) != os.getsid(0)
        comm.barrier()
        return pid

    assert len(set(harness.run(16, member, timeout=90))) == 1
    assert private.stat().st_mode & 0o777 == 0o700
    log = private / "daemon.log"
    eventually(lambda: "stopped" in log.read_text(), 30)
    assert log.read_text().count("serving") == 1
    assert not list(private.glob("*.sock"))


def test_private_daemon_is_started_again_by_a_rank_that_misses_it(private, monkeypatch):
    monkeypatch.setenv("CLIQUE_IDLE_EXIT", "1")

    def member(comm):
        first = pid_of_daemon(private)
        psutil.Process(first).kill()
        eventually(lambda: (private / "daemon.log").read_text().count("serving") == 2, 30)
        time.sleep(1.3)  # past its idle time, which a running clique holds off
        return pid_of_daemon(private) != first

    with Ranks(1) as ranks:
        assert ranks.run(member) == [True]


@pytest.mark.parametrize(
    ("module", "setting", "cause"),
    [
        ("raise ImportError('a broken installation')", "1", "ImportError: a broken"),
        ("import os; os.abort()", "1", "it crashed: Abort"),
        ("", "many", "Error: Invalid value .*--max-cliques"),
    ],
    ids=["exception", "crash", "setting"],
)
def test_private_daemon_that_cannot_start_is_an_error_with_its_reason_at_the_first_try(
    private, tmp_path, monkeypatch, module, setting, cause
):
    (tmp_path / "posix_ipc.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CLIQUE_MAX_CLIQUES", setting)
    with pytest.raises(clique.DaemonError, match=rf"failed to start \({cause}"):
        clique.init()
    assert (private / "daemon.log").read_text().count("Traceback") <= 1


@pytest.mark.parametrize("flaw", ["mode", "link", "file", "owner"])
def test_private_directory_that_others_could_use_is_refused(private, tmp_path, flaw):
    if flaw == "link":
        (tmp_path / "elsewhere").mkdir(0o700)
        private.symlink_to(tmp_path / "elsewhere")
    elif flaw == "file":
        private.touch(0o700)
    elif flaw == "mode":
        private.mkdir()
        private.chmod(0o750)
    elif os.geteuid() == 0:
        private.mkdir(0o700)
        os.chown(private, 12345, -1)
    else:
        pytest.skip("only root can give a directory away")
    with pytest.raises(clique.DaemonError, match=private.name):
        clique.init()
    assert not (private / "daemon.log").exists()


def test_daemon_stops_quietly_while_joins_arrive(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    for delay in (0, 0.002, 0.01):
        with harness.daemon(tmp_path) as daemon, ExitStack() as stack:
            stub = CliqueStub(stack.enter_context(new_channel()))
            requests = [join_request(lease(stack), b"%d" % n, 2) for n in range(50)]
            assert serves()
            joins = [stub.Join.future(request) for request in requests]
            time.sleep(delay)
            daemon.terminate()
            assert daemon.wait(10) == 0
            assert "Traceback" not in daemon.log.result()
            assert all(join.code() is not None for join in joins)
