"""Asks the daemon for a clique."""

import mmap
import os
import secrets
import time
from dataclasses import dataclass

import grpc

from clique_client._errors import (
    CliqueError,
    CollectiveTimeoutError,
    DaemonError,
    MismatchError,
    PeerLostError,
)
from clique_client._setup.daemon import Daemon
from clique_client._setup.launcher import Place
from clique_client._setup.lease import Lease
from clique_client._verdict import name_ranks
from clique_proto import layout
from clique_proto.lease import GRPC_SOCKET, close_all, socket_path
from clique_proto.v1.clique_pb2 import JoinReply, JoinRequest, NotFormed
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.lease_pb2 import Resume

# A channel must not inherit the backoff of another that met a daemon on its way out.
_CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_ANSWER_SECONDS = 5
_RESTART_SECONDS = 30
# The last is what a new daemon says of its predecessor's token.
_DAEMON_GONE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,
)


@dataclass(frozen=True)
class Membership:
    lease: Lease
    clique: int
    processes: tuple[int, ...]  # equal for ranks that are threads of one process
    control: mmap.mmap
    pidfds: dict[int, int]


def join(place: Place, timeout: float) -> Membership:
    daemon = Daemon.find()
    deadline = time.monotonic() + timeout
    seconds, patience = timeout, daemon.patience
    while True:
        lease = Lease(daemon, patience, max(seconds, _ANSWER_SECONDS))
        try:
            return _join(daemon, lease, place, seconds)
        except BaseException as error:
            lease.close()
            seconds = deadline - time.monotonic()
            if not isinstance(error, ConnectionError):
                raise
            if seconds <= 0:
                raise daemon.unreachable(error) from None
        # The daemon is restarting, and the other ranks join again too.
        patience = min(seconds, _RESTART_SECONDS)
        time.sleep(0.05)


def _join(daemon: Daemon, lease: Lease, place: Place, seconds: float) -> Membership:
    reply = _call(daemon, lease, place, seconds)
    if reply.HasField("not_formed"):
        raise _to_error(reply.not_formed, place)
    control_fd, pidfds = lease.attach()
    try:
        control = mmap.mmap(control_fd, layout.block_bytes(place.size))
        clique = reply.formed.clique
        resume = Resume(clique=clique, name=place.name, rank=place.rank, size=place.size)
        lease.keep(resume, control_fd)
    except BaseException:
        close_all(pidfds.values())
        raise
    finally:
        os.close(control_fd)
    return Membership(lease, clique, tuple(reply.formed.processes), control, pidfds)


def _call(daemon: Daemon, lease: Lease, place: Place, seconds: float) -> JoinReply:
    request = JoinRequest(
        token=lease.token,
        name=place.name,
        rank=place.rank,
        size=place.size,
        timeout_seconds=seconds,
        process=_process,
    )
    # The channel is closed at once: an open one makes a later fork unsafe.
    with (
        socket_path(daemon.directory, GRPC_SOCKET) as path,
        grpc.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS) as channel,
    ):
        try:
            reply: JoinReply = CliqueStub(channel).Join(request, timeout=seconds + _ANSWER_SECONDS)
        except grpc.RpcError as error:
            if error.code() in _DAEMON_GONE:
                raise ConnectionError(error.details()) from None
            raise DaemonError(f"joining through {path} failed: {error.details()}") from None
    return reply


def _to_error(outcome: NotFormed, place: Place) -> CliqueError:
    start = f"clique {place.name.decode(errors='replace')!r} did not form:"
    if outcome.cause in (NotFormed.TIMEOUT, NotFormed.LOST):
        kind = CollectiveTimeoutError if outcome.cause == NotFormed.TIMEOUT else PeerLostError
        return kind(f"{start} {name_ranks(outcome.ranks)} {outcome.message}", outcome.ranks)
    if outcome.cause == NotFormed.MISMATCH:
        return MismatchError(f"{start} {outcome.message}")
    return DaemonError(f"{start} {outcome.message}")


def _name_this_process() -> None:
    """Process ids mean nothing between containers, so a process goes by a random number."""
    global _process
    _process = secrets.randbits(64)


_process = 0
_name_this_process()
os.register_at_fork(after_in_child=_name_this_process)
