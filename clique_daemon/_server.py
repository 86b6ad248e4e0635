"""The daemon's life: open the sockets, serve, stop."""

import asyncio
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from clique_daemon._grpc_edge import serve_grpc
from clique_daemon._lease_edge import serve_leases
from clique_daemon._registry import Registry

log = logging.getLogger(__name__)


def run(directory: Path, idle_exit: float, on_ready: Callable[[], object]) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(_serve(directory, idle_exit, on_ready))


async def _serve(directory: Path, idle_exit: float, on_ready: Callable[[], object]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    registry = Registry()
    async with AsyncExitStack() as stack:
        # Clients take the lease socket as the sign of a daemon, so it opens last and closes first.
        await stack.enter_async_context(serve_grpc(directory, registry))
        stack.enter_context(serve_leases(directory, registry))
        log.info("serving in %s", directory)
        on_ready()
        while not stop.is_set():
            idle = registry.idle_seconds()
            if idle_exit and idle >= idle_exit:
                break
            try:
                await asyncio.wait_for(stop.wait(), idle_exit - idle if idle_exit else None)
            except TimeoutError:
                continue
    log.info("stopped")
