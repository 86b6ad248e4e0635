"""The gRPC socket: `clique.v1` and the standard health service."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from clique_daemon._model import Answer, Lease, RefusedError, UnknownTokenError
from clique_daemon._registry import Registry
from clique_proto.lease import GRPC_SOCKET, socket_path
from clique_proto.v1 import clique_pb2_grpc
from clique_proto.v1.clique_pb2 import JoinReply, JoinRequest, ShrinkRequest

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_REVIEW_SECONDS = 0.01


class _Service(clique_pb2_grpc.CliqueServicer):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def Join(self, request: JoinRequest, context: _Context) -> JoinReply:
        ask = functools.partial(self._registry.join, request)
        return await self._wait(ask, request.timeout_seconds, context)

    async def Shrink(self, request: ShrinkRequest, context: _Context) -> JoinReply:
        ask = functools.partial(self._registry.shrink, request)
        return await self._wait(ask, request.timeout_seconds, context)

    async def _wait(
        self, ask: Callable[[Answer], Lease], seconds: float, context: _Context
    ) -> JoinReply:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[JoinReply] = loop.create_future()
        try:
            lease = ask(reply.set_result)
        except UnknownTokenError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except RefusedError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        timer = loop.call_later(seconds, self._registry.time_out, lease)
        try:
            while not reply.done():
                await asyncio.wait([reply], timeout=_REVIEW_SECONDS if lease.regrouping else None)
                self._registry.review(lease)
            return reply.result()
        finally:
            timer.cancel()
            if not reply.done():
                self._registry.give_up(lease)


@asynccontextmanager
async def serve_grpc(directory: Path, registry: Registry) -> AsyncIterator[None]:
    server = grpc.aio.server()
    clique_pb2_grpc.add_CliqueServicer_to_server(_Service(registry), server)
    probes = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(probes, server)
    for service in ("", "clique.v1.Clique"):
        await probes.set(service, health_pb2.HealthCheckResponse.SERVING)
    with socket_path(str(directory), GRPC_SOCKET) as path:
        try:
            server.add_insecure_port(f"unix:{path}")
        except RuntimeError as error:
            raise OSError(f"cannot bind {GRPC_SOCKET}") from error
        os.chmod(path, 0o666)  # the directory decides who gets in
        await server.start()
        try:
            yield
        finally:
            await probes.enter_graceful_shutdown()
            await server.stop(grace=None)
            (directory / GRPC_SOCKET).unlink(missing_ok=True)
