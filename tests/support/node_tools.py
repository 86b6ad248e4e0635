"""For tests that talk to a real daemon as its operators and other users do."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import closing, contextmanager

import grpc
import psutil
import pytest

import clique_client as clique
import harness
from clique_client._bootstrap.channel import open_channel
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.lease import Lease
from clique_client._cli import main, monitor, status_view
from clique_proto import lease as wire
from clique_proto.v1.clique_pb2 import JoinRequest
from clique_proto.v1.clique_pb2_grpc import CliqueStub

PORTS = ["--health-address", "127.0.0.1:0", "--metrics-address", "127.0.0.1:0"]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextmanager
def own_daemon(*flags):
    """A daemon that any user can reach, that `CLIQUE_DIR` names, and that must never raise."""
    with (
        tempfile.TemporaryDirectory(prefix="clique-") as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(directory, 0o755)
        patch.setenv("CLIQUE_DIR", directory)
        with harness.daemon(directory, *flags) as process:
            process.directory = directory
            yield process
        assert "Traceback" not in process.log.result(), process.log.result()


def connect(directory, name=wire.LEASE_SOCKET):
    kind = socket.SOCK_SEQPACKET if name == wire.LEASE_SOCKET else socket.SOCK_STREAM
    sock = socket.socket(socket.AF_UNIX, kind)
    sock.settimeout(30)
    with wire.socket_path(str(directory), name) as path:
        sock.connect(path)
    return sock


def new_lease():
    return closing(Lease(Daemon.find(), 10, 30))


def new_channel():
    return open_channel(Daemon.find())


def join_request(lease, name, size=1, seconds=60):
    return JoinRequest(token=lease.token, name=name, size=size, timeout_seconds=seconds)


def join(lease, *arguments, **options):
    with new_channel() as channel:
        return CliqueStub(channel).Join(join_request(lease, *arguments, **options), timeout=60)


def cliques():
    """What `clique status --json` lists, by name."""
    status = status_view.as_dict(monitor.read_status(Daemon.find()))
    return {clique["name"]: clique for clique in status["cliques"]}


@contextmanager
def following():
    """The events from now on."""
    with closing(monitor.follow_events(Daemon.find())) as feed:
        assert next(feed)["kind"] == "subscribed"
        yield (event for event in feed if event["kind"] != "subscribed")


def until(feed, kind, name):
    """The events up to the first of that kind and name."""
    events = [next(feed)]
    while (events[-1]["kind"], events[-1]["name"]) != (kind, name):
        events.append(next(feed))
    return events


def command(*arguments):
    """Runs `clique` in this process, and returns its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["clique", *arguments])
        main()
    return stop.value.code


def tcp_ports(pid):
    """Those that the process listens on, in the order in which it opened them."""
    sockets = sorted(psutil.Process(pid).net_connections("inet"), key=lambda found: found.fd)
    return [found.laddr.port for found in sockets if found.status == psutil.CONN_LISTEN]


def probe_channel(port):
    return grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])


def scrape(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        return reply.read().decode()


def serves():
    with clique.init(rank=0, size=1, timeout=30) as comm:
        return comm.all_reduce(bytearray(b"yes")) == b"yes"


def become(uid):
    """For good. It keeps the right to read any file, as Python may be installed in root's home."""
    libc, keep_capabilities, read_any_file = ctypes.CDLL(None), 8, 1 << 2
    assert not libc.prctl(keep_capabilities, 1, 0, 0, 0)
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert not libc.capset(header, (ctypes.c_uint32 * 6)(read_any_file, read_any_file))


def unshare(*flags):
    """A command prefix that makes these namespaces."""
    for as_root in ([], ["--map-root-user"]):
        prefix = ["unshare", *as_root, "--mount", *flags]
        mount = ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
        if shutil.which("unshare") and not subprocess.run([*prefix, *mount]).returncode:
            return prefix
    pytest.skip("needs unshare, and the right to make namespaces")
