"""The gRPC servers: `clique.v1` on the Unix socket, and health there and on a TCP port."""

import asyncio
import os
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from clique_daemon._servers.health import Health
from clique_daemon._servers.settings import Address
from clique_daemon._state.model import RefusedError, UnknownTokenError
from clique_daemon._state.registry import Registry
from clique_daemon._state.watch import Watch
from clique_proto import layout
from clique_proto.lease import MAX_PACKET, PROTOCOL_VERSION, SERVICE
from clique_proto.v1 import clique_pb2_grpc
from clique_proto.v1.clique_pb2 import JoinReply, JoinRequest
from clique_proto.v1.status_pb2 import DaemonStatus, StatusReply, StatusRequest

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_REVIEW_SECONDS = 0.1
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_PACKET),
    ("grpc.max_concurrent_streams", 256),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 60_000),
    ("grpc.so_reuseport", 0),  # or a second daemon would share the port without a word
]


class Service(clique_pb2_grpc.CliqueServicer):
    def __init__(self, registry: Registry, watch: Watch, health: Health) -> None:
        self._registry, self._watch, self._health = registry, watch, health
        self._started = time.monotonic()

    async def Status(self, request: StatusRequest, context: _Context) -> StatusReply:
        try:
            uid = self._registry.lease(request.token).user.uid
        except UnknownTokenError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        daemon = DaemonStatus(
            pid=os.getpid(),
            protocol_version=PROTOCOL_VERSION,
            layout_version=layout.VERSION,
            uptime_seconds=time.monotonic() - self._started,
            problem=self._health.problem,
            max_open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )
        reply = StatusReply(daemon=daemon)
        for status in () if request.daemon_only else self._watch.statuses(uid):
            reply.cliques.append(status)
            await asyncio.sleep(0)  # a long list must not hold up joins and probes
        return reply

    async def Join(self, request: JoinRequest, context: _Context) -> JoinReply:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[JoinReply] = loop.create_future()
        try:
            lease = self._registry.join(request, reply.set_result)
        except UnknownTokenError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except RefusedError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        try:
            while not reply.done():
                await asyncio.wait([reply], timeout=_REVIEW_SECONDS if lease.rejoining else None)
                self._registry.review(lease)
            return reply.result()
        finally:
            if not reply.done():
                self._registry.give_up(lease)


@asynccontextmanager
async def serve_grpc(path: str, service: Service, health: Health) -> AsyncIterator[None]:
    server = grpc.aio.server(options=_OPTIONS)
    clique_pb2_grpc.add_CliqueServicer_to_server(service, server)
    async with _serve(server, f"unix:{path}", health, [SERVICE]):
        yield


@asynccontextmanager
async def serve_probes(address: Address, health: Health) -> AsyncIterator[int]:
    """A server of its own, so that the network reaches nothing but health. Yields its port."""
    server = grpc.aio.server(options=[*_OPTIONS, ("grpc.max_allowed_incoming_connections", 256)])
    async with _serve(server, str(address), health, []) as port:
        yield port


@asynccontextmanager
async def _serve(
    server: grpc.aio.Server, address: str, health: Health, others: list[str]
) -> AsyncIterator[int]:
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    names = [*others, "grpc.health.v1.Health", reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise OSError(f"cannot bind {address}") from error
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=None)
