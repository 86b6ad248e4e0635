"""A gRPC channel to the daemon."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from clique_client._bootstrap.daemon import Daemon
from clique_client._core.limits import require_room_for_grpc
from clique_proto.lease import GRPC_SOCKET, socket_path

_OPTIONS = [
    # A channel must not inherit the backoff of another that met a daemon on its way out.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),  # the status of a whole node
]


@contextmanager
def open_channel(daemon: Daemon) -> Iterator[grpc.Channel]:
    require_room_for_grpc()
    with (
        socket_path(daemon.directory, GRPC_SOCKET) as path,
        grpc.insecure_channel(f"unix:{path}", _OPTIONS) as channel,
    ):
        yield channel
