"""The daemon's life: open the sockets, serve, stop."""

import asyncio
import dataclasses
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, closing

from clique_daemon._servers import systemd
from clique_daemon._servers.feed_server import UPLOAD_BYTES, Feed
from clique_daemon._servers.grpc_server import Service, serve_grpc, serve_probes
from clique_daemon._servers.health import Health
from clique_daemon._servers.lease_server import serve_leases
from clique_daemon._servers.relay import relay
from clique_daemon._servers.settings import Settings
from clique_daemon._state import control
from clique_daemon._state.events import log_event
from clique_daemon._state.registry import Registry
from clique_daemon._state.watch import Watch
from clique_proto.lease import EVENTS_SOCKET, GRPC_SOCKET, socket_path

log = logging.getLogger(__name__)
_ROUND_SECONDS = 1.0
_WINDING_DOWN_SECONDS = 1.0


def run(settings: Settings, on_ready: Callable[[], object]) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    control.remove_leftovers()
    asyncio.run(_Daemon(settings).serve(on_ready))
    log.info("stopped")


class _Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._registry = Registry(settings.limits)
        self._registry.listeners.append(log_event)
        self._watch = Watch(self._registry, settings.stall_seconds)
        self._health = Health()
        self._refresh_metrics: Callable[[], None] = lambda: None

    async def serve(self, on_ready: Callable[[], object]) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        idle_exit = self._settings.idle_exit
        period = min(_ROUND_SECONDS, systemd.watchdog_seconds() / 3, self._settings.stall_seconds)
        async with AsyncExitStack() as stack:
            ports = await self._open_ports(stack)
            await self._open_sockets(stack)
            log.info("serving in %s%s", self._settings.directory, ports)
            self._make_round()
            systemd.notify("READY=1")
            on_ready()
            while not stop.is_set() and not 0 < idle_exit <= self._registry.idle_seconds():
                try:
                    await asyncio.wait_for(stop.wait(), period)
                except TimeoutError:
                    self._make_round()
                    # From the loop that serves the ranks, so that it stops when they get no answer.
                    systemd.notify(f"WATCHDOG=1\nSTATUS={self._health.problem or 'serving'}")
            systemd.notify("STOPPING=1")
            await self._health.stop()
        # gRPC's tasks outlast its servers, and print a traceback if they are cancelled.
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=_WINDING_DOWN_SECONDS)

    def _make_round(self) -> None:
        self._health.set_problem(control.why_no_room())
        self._watch.make_round()
        self._refresh_metrics()

    async def _open_ports(self, stack: AsyncExitStack) -> str:
        """The TCP listeners that were asked for. Returns where they are, for the log."""
        ports = ""
        if address := self._settings.health_address:
            port = await stack.enter_async_context(serve_probes(address, self._health))
            ports += f", health on {dataclasses.replace(address, port=port)}"
        if address := self._settings.metrics_address:
            from clique_daemon._servers.metrics_server import (
                Metrics,  # most daemons never need its imports
            )

            metrics = Metrics(address.host, address.port, self._registry, self._health)
            stack.callback(metrics.close)
            self._registry.listeners.append(metrics.count)
            self._refresh_metrics = metrics.refresh
            ports += f", metrics on {dataclasses.replace(address, port=metrics.port)}"
        return ports

    async def _open_sockets(self, stack: AsyncExitStack) -> None:
        directory, most = self._settings.directory, self._settings.limits.connections
        inner = directory / "inner"
        inner.mkdir(mode=0o700, exist_ok=True)

        path = stack.enter_context(socket_path(str(inner), EVENTS_SOCKET))
        feed = stack.enter_context(closing(Feed(path, self._registry)))
        self._registry.listeners.append(feed.publish)
        await stack.enter_async_context(relay(directory / EVENTS_SOCKET, path, most, UPLOAD_BYTES))

        path = stack.enter_context(socket_path(str(inner), GRPC_SOCKET))
        service = Service(self._registry, self._watch, self._health)
        await stack.enter_async_context(serve_grpc(path, service, self._health))
        await stack.enter_async_context(relay(directory / GRPC_SOCKET, path, most))
        stack.callback(self._registry.listeners.clear)  # joins that a stop cuts off are no news

        # Clients take the lease socket as the sign of a daemon, so it opens last and closes first.
        stack.enter_context(serve_leases(directory, self._registry))
