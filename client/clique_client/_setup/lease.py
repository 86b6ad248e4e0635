"""A rank's lease: its connection to the daemon, kept up across the daemon's restarts."""

import contextlib
import itertools
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Sequence

from clique_client._errors import DaemonError
from clique_client._setup.daemon import Daemon
from clique_proto import layout
from clique_proto import lease as wire
from clique_proto.v1 import lease_pb2 as messages
from clique_proto.v1.lease_pb2 import LeaseReply, LeaseRequest

_RETRY_SECONDS = 0.02
_REATTACH_SECONDS = 0.2
_REFUSED_SECONDS = 5
_ANSWER_SECONDS = 30
_RESTART_SECONDS = 30
_serials = itertools.count(1)


class Lease:
    """Methods that raise OSError do so when the daemon is away."""

    def __init__(
        self,
        daemon: Daemon,
        patience: float,
        timeout: float,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Waits `patience` seconds for a daemon to be there, and `timeout` for a busy one."""
        self.daemon = daemon
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._offered: dict[int, int] = {}
        self._keeper_fds: list[int] = []
        deadline = time.monotonic() + patience
        while True:
            try:
                self._sock, self.token = self._connect(min(timeout, _ANSWER_SECONDS))
                return
            except OSError as error:
                if time.monotonic() > deadline or isinstance(error, PermissionError):
                    raise daemon.unreachable(error) from None
            check()
            time.sleep(_RETRY_SECONDS)

    def attach(self) -> tuple[int, dict[int, int]]:
        """The control block's descriptor and the ranks' pidfds, which the caller must close."""
        reply, fds = self._ask(LeaseRequest(attach=messages.Attach()))
        return fds[0], dict(zip(reply.watched_ranks, fds[1:], strict=True))

    def keep(self, place: messages.Resume, control_fd: int) -> None:
        """From now on, go back to the daemon whenever it restarts. Borrows the descriptor."""
        fd = self._dup(control_fd)
        try:
            threading.Thread(
                target=self._keep, args=(place, fd), name="clique-lease", daemon=True
            ).start()
        except RuntimeError:
            self._release(fd)
            raise

    def offer(self, fd: int) -> int:
        """Have the daemon serve a descriptor, borrowed until `withdraw`. Returns its handle."""
        handle = secrets.randbits(63) + 1
        with self._lock, contextlib.suppress(OSError):  # the next daemon will be given it
            self._offered[handle] = fd
            self._put(handle)
        return handle

    def withdraw(self, handle: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            del self._offered[handle]
            self._ask(LeaseRequest(drop_handle=messages.DropHandle(handle=handle)))

    def fetch(self, handle: int, seconds: float, check: Callable[[], None]) -> int:
        """A peer's descriptor, waiting out a restart of the daemon unless `check` raises."""
        deadline = time.monotonic() + min(seconds, _RESTART_SECONDS)
        while True:
            with contextlib.suppress(OSError):
                _, fds = self._ask(LeaseRequest(get_handle=messages.GetHandle(handle=handle)))
                if fds:
                    return fds[0]
            if time.monotonic() > deadline:
                raise self.daemon.unreachable("a peer's memory could not be fetched")
            check()
            time.sleep(_RETRY_SECONDS)

    def fileno(self) -> int:
        """Between requests, it turns readable only when the daemon has gone."""
        return self._sock.fileno()

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed.set()
            with self._sock:
                self._sock.shutdown(socket.SHUT_RDWR)  # wakes the keeper

    def disown(self) -> None:
        """In a forked child: drop these copies of descriptors, and leave the parent's alone."""
        self._sock.close()
        wire.close_all(self._keeper_fds)

    def _dup(self, fd: int) -> int:
        """A copy for the keeper. A forked child has no keeper, so `disown` must know of it."""
        copy = os.dup(fd)
        self._keeper_fds.append(copy)
        return copy

    def _release(self, fd: int) -> None:
        self._keeper_fds.remove(fd)
        os.close(fd)

    def _connect(self, seconds: float = _ANSWER_SECONDS) -> tuple[socket.socket, bytes]:
        hello = messages.Hello(
            protocol_version=wire.PROTOCOL_VERSION, layout_version=layout.VERSION
        )
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as always:
            sock = on_failure.enter_context(self.daemon.connect(seconds))
            pidfds: list[int] = []
            always.callback(wire.close_all, pidfds)
            with contextlib.suppress(OSError, AttributeError):  # no pidfds before Linux 5.3
                pidfds.append(os.pidfd_open(os.getpid()))
            reply, _ = _ask(sock, LeaseRequest(hello=hello), pidfds)
            sock.settimeout(_ANSWER_SECONDS)
            on_failure.pop_all()
        return sock, reply.token

    def _ask(self, request: LeaseRequest, fds: Sequence[int] = ()) -> tuple[LeaseReply, list[int]]:
        with self._lock:
            return _ask(self._sock, request, fds)

    def _put(self, handle: int) -> None:
        request = LeaseRequest(put_handle=messages.PutHandle(handle=handle))
        self._ask(request, [self._offered[handle]])

    def _keep(self, place: messages.Resume, control_fd: int) -> None:
        try:
            while True:
                self._wait_for_hangup()
                if self._closed.wait(_REATTACH_SECONDS):
                    return
                try:
                    self._resume(place, control_fd)
                except OSError:
                    continue
                except DaemonError:  # another version, say: the job runs on unwatched
                    self._closed.wait(_REFUSED_SECONDS)
        finally:
            self._release(control_fd)

    def _wait_for_hangup(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            watched = self._dup(self._sock.fileno())  # a number that `close` cannot free for reuse
        try:
            poll = select.poll()
            poll.register(watched, select.POLLRDHUP)
            poll.poll()
        finally:
            self._release(watched)

    def _resume(self, place: messages.Resume, control_fd: int) -> None:
        sock, token = self._connect()
        with self._lock:
            if self._closed.is_set():
                sock.close()
                return
            self._sock.close()
            self._sock = sock
            self._ask(LeaseRequest(resume=place), [control_fd])
            self.token = token  # only now does it stand for a place in the clique
            for handle in self._offered:
                self._put(handle)


def _ask(
    sock: socket.socket, request: LeaseRequest, fds: Sequence[int]
) -> tuple[LeaseReply, list[int]]:
    request.serial = next(_serials)
    with contextlib.suppress(BrokenPipeError):  # the daemon may have left word why it hung up
        wire.send(sock, request.SerializeToString(), fds)
    while True:
        try:
            packet, received = wire.receive(sock)
        except TimeoutError:
            raise DaemonError("the daemon accepts connections but does not answer") from None
        reply = LeaseReply.FromString(packet)
        if reply.serial in (0, request.serial):
            break
        wire.close_all(received)  # for a request that was interrupted, or timed out
    if reply.error:
        raise DaemonError(f"the daemon refused: {reply.error}")
    return reply, received
