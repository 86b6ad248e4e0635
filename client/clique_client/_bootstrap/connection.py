"""A process's one connection to a daemon, which carries the leases of all its ranks.

A thread of its own does all the talking. So a caller can give up or be interrupted at any moment,
and closing a lease never waits. That thread also brings the leases back after a restart.
"""

import contextlib
import os
import queue
import select
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from clique_client._bootstrap.daemon import Daemon
from clique_client._core.errors import DaemonError
from clique_client._core.process_state import Finalizer
from clique_client._core.threads import Task, start_thread
from clique_kernels._host import awake_seconds
from clique_proto import layout, linux
from clique_proto import lease as wire
from clique_proto.v1 import lease_pb2 as messages
from clique_proto.v1.lease_pb2 import LeaseReply, LeaseRequest

T = TypeVar("T")
_REATTACH_SECONDS = 0.2
_REFUSED_SECONDS = 5


class Descriptor:
    """Open until the last reference goes, so that a request may outlast its caller."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = Finalizer(self, os.close, fd)


@dataclass(eq=False)
class Terms:
    """What the daemon knows of one lease, and what the next daemon must be told."""

    token: bytes = b""
    is_current: bool = False  # the token is from the daemon that is connected
    place: tuple[messages.Resume, Descriptor] | None = None  # with the control block
    offered: dict[int, Descriptor] = field(default_factory=dict)


class Connection:
    def __init__(self, daemon: Daemon, key: tuple[str, int]) -> None:
        self._daemon, self._key = daemon, key
        self._leases: set[Terms] = set()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sock: socket.socket | None = None
        self._resume_at = 0.0

    @classmethod
    def carrying(cls, terms: Terms, daemon: Daemon) -> "Connection":
        """It lasts until it has been told of the `end` of every lease."""
        key = (daemon.directory, os.geteuid())
        with _lock:
            if key not in _connections:
                connection = cls(daemon, key)
                start_thread(connection._serve, "clique-lease")
                _connections[key] = connection
            _connections[key]._leases.add(terms)
            return _connections[key]

    def submit(self, job: Callable[[], T]) -> Task[T]:
        task = Task[T]()
        self._jobs.put(lambda: task.run(job))
        return task

    # The next three are for jobs. They raise OSError when the daemon is away.

    def open(self, terms: Terms) -> None:
        terms.token, terms.is_current = self._greet(), True

    def ask(
        self, terms: Terms, request: LeaseRequest, given: Sequence[Descriptor] = ()
    ) -> tuple[LeaseReply, list[Descriptor]]:
        if not terms.is_current:
            raise ConnectionResetError("the daemon that gave the lease has gone")
        request.token = terms.token
        return self._exchange(request, given)

    def end(self, terms: Terms) -> None:
        with contextlib.suppress(OSError, DaemonError):
            self.ask(terms, LeaseRequest(goodbye=messages.Goodbye()))
        terms.is_current, terms.place = False, None
        terms.offered.clear()
        with _lock:
            self._leases.discard(terms)

    def _serve(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_REATTACH_SECONDS)
            except queue.Empty:
                job = None
            self._catch_up()
            if job:
                job()
            del job
            with _lock:
                if not self._leases:
                    if _connections.get(self._key) is self:
                        del _connections[self._key]
                    self._hang_up()
                    return

    def _catch_up(self) -> None:
        """Notice that the daemon has gone, and take the ranks to the next."""
        if self._sock:
            poll = select.poll()
            poll.register(self._sock, select.POLLRDHUP)
            if poll.poll(0):
                self._hang_up()
        if awake_seconds() < self._resume_at:
            return
        for terms in self._leases.copy():
            try:
                if terms.place and not terms.is_current:
                    self._resume(terms, *terms.place)
            except OSError:
                self._resume_at = awake_seconds() + _REATTACH_SECONDS / 2
                return
            except DaemonError:  # another version, say: the job runs on unwatched
                self._resume_at = awake_seconds() + _REFUSED_SECONDS

    def _resume(self, terms: Terms, place: messages.Resume, control: Descriptor) -> None:
        token = self._greet()
        try:
            self._exchange(LeaseRequest(token=token, resume=place), [control])
        except DaemonError:
            self._exchange(LeaseRequest(token=token, goodbye=messages.Goodbye()))
            raise
        terms.token, terms.is_current = token, True  # only now does it stand for a place
        for handle, memory in terms.offered.copy().items():
            self.ask(terms, LeaseRequest(put_handle=messages.PutHandle(handle=handle)), [memory])

    def _greet(self) -> bytes:
        hello = messages.Hello(
            protocol_version=wire.PROTOCOL_VERSION, layout_version=layout.VERSION
        )
        if self._sock:
            return self._exchange(LeaseRequest(hello=hello))[0].token
        self._sock, pidfds = self._daemon.connect(), []
        with contextlib.suppress(OSError):  # no pidfds before Linux 5.3
            pidfds.append(Descriptor(linux.pidfd_open(os.getpid())))
        try:
            return self._exchange(LeaseRequest(hello=hello), pidfds)[0].token
        except DaemonError:
            self._hang_up()
            raise

    def _exchange(
        self, request: LeaseRequest, given: Sequence[Descriptor] = ()
    ) -> tuple[LeaseReply, list[Descriptor]]:
        assert self._sock
        try:
            with contextlib.suppress(BrokenPipeError):  # it may have left word why it hung up
                wire.send(self._sock, request.SerializeToString(), [each.fd for each in given])
            packet, fds = wire.receive(self._sock)
        except ConnectionError:
            self._hang_up()
            raise
        reply, received = LeaseReply.FromString(packet), list(map(Descriptor, fds))
        if reply.error:
            raise DaemonError(f"the daemon refused: {reply.error}")
        return reply, received

    def _hang_up(self) -> None:
        if self._sock:
            self._sock.close()
        self._sock = None
        for terms in self._leases.copy():
            terms.is_current = False


def _forget_all() -> None:
    """In a forked child: close its copies of the descriptors, which leaves the parent's alone."""
    global _lock
    _lock = threading.Lock()
    while _connections:
        connection = _connections.popitem()[1]
        connection._hang_up()
        for terms in connection._leases:
            if terms.place:
                terms.place[1].close()


_lock = threading.Lock()
_connections: dict[tuple[str, int], Connection] = {}
os.register_at_fork(after_in_child=_forget_all)
