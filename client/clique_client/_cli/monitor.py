"""Asks the daemon what the commands show: its health, its cliques and its events."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from clique_client._bootstrap.channel import open_channel
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.lease import RESTART_SECONDS, Lease
from clique_client._core.errors import DaemonError
from clique_proto.lease import EVENTS_SOCKET, SERVICE, socket_path
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.status_pb2 import StatusReply, StatusRequest

_ANSWER_SECONDS = 30
_POLL_MS = 200


def is_serving(daemon: Daemon, seconds: float) -> bool:
    """Takes no lease, so it starts no private daemon and keeps none alive."""
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    try:
        with open_channel(daemon) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds)
    except grpc.RpcError as error:
        raise daemon.unreachable(error.code().name.lower().replace("_", " ")) from None
    except OSError as error:
        raise daemon.unreachable(error) from None
    return bool(reply.status == reply.SERVING)


def read_status(daemon: Daemon, *, daemon_only: bool = False) -> StatusReply:
    with closing(_lease(daemon)) as lease, open_channel(daemon) as channel:
        request = StatusRequest(token=lease.token, daemon_only=daemon_only)
        try:
            reply: StatusReply = CliqueStub(channel).Status(request, timeout=_ANSWER_SECONDS)
        except grpc.RpcError as error:
            raise DaemonError(f"the daemon gave no status: {error.details()}") from None
    return reply


def follow_events(daemon: Daemon) -> Generator[dict[str, Any], None, None]:
    """Never ends. An event of the kind `subscribed` comes first, and again after each restart."""
    lease = _lease(daemon)
    while True:
        with closing(lease):
            yield from _events_of(lease)
        lease = Lease(daemon, RESTART_SECONDS, _ANSWER_SECONDS)


def _lease(daemon: Daemon) -> Lease:
    """Somebody is waiting at a terminal, so only a private daemon is given time to come up."""
    return Lease(daemon, daemon.patience if daemon.private else 0, _ANSWER_SECONDS)


def _events_of(lease: Lease) -> Iterator[dict[str, Any]]:
    import zmq  # the other commands start ranks, which have no use for it

    with (
        socket_path(lease.daemon.directory, EVENTS_SOCKET) as path,
        zmq.Context() as context,
        context.socket(zmq.SUB) as feed,
    ):
        feed.set(zmq.LINGER, 0)
        feed.subscribe(b"")  # opens this side's filter; the daemon goes by the token alone
        feed.subscribe(lease.token.hex())
        feed.connect(f"ipc://{path}")
        granted = False
        while True:
            if feed.poll(_POLL_MS):
                granted = True
                yield json.loads(feed.recv_multipart()[1])
            elif not lease.is_current:
                return
            elif not granted:
                feed.unsubscribe(lease.token.hex())
                feed.subscribe(lease.token.hex())
