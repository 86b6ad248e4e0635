"""`grpc.health.v1`.

The servicer that comes with grpcio is not used: when one of its watchers leaves, the others hear
of no further change, and a watcher that does not read holds up whoever sets the status.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from clique_proto.lease import SERVICE

log = logging.getLogger(__name__)
_SERVICES = ("", SERVICE)
_STOPPING = "stopping"
_FAREWELL_SECONDS = 0.1


class Health(HealthServicer):  # type: ignore[misc]
    def __init__(self) -> None:
        self.problem: str | None = None
        self._changed = asyncio.Event()
        self._watchers = 0

    def set_problem(self, problem: str | None) -> None:
        if problem == self.problem:
            return
        if problem:
            log.warning("cannot form cliques: %s", problem)
        else:
            log.info("able to form cliques again")
        self._announce(problem)

    async def stop(self) -> None:
        """Gives the news time to reach the watchers before their connections end."""
        self._announce(_STOPPING)
        if self._watchers:
            await asyncio.sleep(_FAREWELL_SECONDS)

    async def Check(
        self, request: HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> HealthCheckResponse:
        if request.service not in _SERVICES:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return self._status(request.service)

    async def Watch(
        self, request: HealthCheckRequest, context: object
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        self._watchers += 1
        try:
            while True:
                changed, stopping = self._changed, self.problem == _STOPPING
                if (status := self._status(request.service)) != last:
                    yield (last := status)
                if stopping:  # gRPC logs a traceback for each call that it has to cut off
                    return
                await changed.wait()
        finally:
            self._watchers -= 1

    def _announce(self, problem: str | None) -> None:
        self.problem = problem
        self._changed.set()
        self._changed = asyncio.Event()

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in _SERVICES:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        codes = HealthCheckResponse
        return HealthCheckResponse(status=codes.NOT_SERVING if self.problem else codes.SERVING)
