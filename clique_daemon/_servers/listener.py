"""A Unix socket that anybody may call, and that counts each user's connections."""

import asyncio
import logging
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from clique_daemon._state.limits import Quota
from clique_proto.lease import socket_path

log = logging.getLogger(__name__)
_CREDENTIALS = struct.Struct("iII")
_ACCEPT_RETRY_SECONDS = 0.5


class Caller:
    """An accepted connection. `pid` is 0 if the daemon's PID namespace does not contain it."""

    def __init__(self, sock: socket.socket, quota: Quota) -> None:
        raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid, self.uid, _ = _CREDENTIALS.unpack(raw)
        self.sock = sock
        self.admitted = quota.take(self.uid)
        self._quota = quota
        sock.setblocking(False)

    def close(self) -> None:
        self.sock.close()
        if self.admitted:
            self._quota.give_back(self.uid)


@contextmanager
def listen(path: Path, kind: int, most: int, on_call: Callable[[Caller], object]) -> Iterator[None]:
    """`on_call` takes over each caller, and must close at once one that is not admitted."""
    loop, quota = asyncio.get_running_loop(), Quota(most)

    def accept() -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            # Out of descriptors, the listener stays readable, and trying on would burn a core.
            log.warning("cannot accept a connection to %s: %s", path.name, error)
            loop.remove_reader(listener)
            loop.call_later(_ACCEPT_RETRY_SECONDS, resume)
        else:
            on_call(Caller(sock, quota))

    def resume() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener, accept)

    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, kind) as listener:
        with socket_path(str(path.parent), path.name) as short:
            listener.bind(short)
            os.chmod(short, 0o666)  # the directory decides who gets in
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        resume()
        try:
            yield
        finally:
            loop.remove_reader(listener)
            path.unlink(missing_ok=True)
