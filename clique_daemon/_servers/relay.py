"""Stands in front of a library's socket, to limit each user's connections to it.

Neither gRPC nor ZeroMQ says who has connected, so through theirs one user could take all of the
daemon's descriptors. They listen in a directory that only the daemon enters, and this copies bytes.
"""

import asyncio
import math
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from clique_daemon._servers.listener import Caller, listen

_CHUNK = 1 << 16


@asynccontextmanager
async def relay(
    public: Path, inner: str, connections: int, upload_bytes: float = math.inf
) -> AsyncIterator[None]:
    """A connection ends once its caller has sent more than `upload_bytes`."""
    running: dict[asyncio.Task[None], Caller] = {}

    def on_call(caller: Caller) -> None:
        if not caller.admitted:
            caller.close()
            return
        task = asyncio.create_task(_join_up(caller.sock, inner, upload_bytes))
        running[task] = caller
        task.add_done_callback(lambda task: running.pop(task).close())

    try:
        with listen(public, socket.SOCK_STREAM, connections, on_call):
            yield
    finally:
        # All at once: a joining rank must hear that the daemon left, not that a peer did.
        for caller in running.values():
            _hang_up(caller.sock)
        await asyncio.gather(*running)


async def _join_up(outer: socket.socket, path: str, upload_bytes: float) -> None:
    with suppress(OSError), closing(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)) as inner:
        inner.setblocking(False)
        inner.connect(path)  # a Unix socket connects or fails at once
        await asyncio.gather(_copy(outer, inner, upload_bytes), _copy(inner, outer, math.inf))


async def _copy(source: socket.socket, target: socket.socket, allowance: float) -> None:
    """Holds one chunk, so a slow reader slows only its own writer."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while (chunk := await loop.sock_recv(source, _CHUNK)) and len(chunk) <= allowance:
            allowance -= len(chunk)
            await loop.sock_sendall(target, chunk)
            await asyncio.sleep(0)  # neither call yields while bytes keep coming
    _hang_up(source)
    _hang_up(target)


def _hang_up(sock: socket.socket) -> None:
    """Ends the copy in the other direction too."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
