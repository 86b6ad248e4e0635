"""The lease socket: who is calling, whether they still live, and their descriptors."""

import asyncio
import errno
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from clique_daemon._servers.listener import Caller, listen
from clique_daemon._state import across_nodes
from clique_daemon._state.model import Lease, RefusedError
from clique_daemon._state.registry import Registry
from clique_proto import layout
from clique_proto import lease as wire
from clique_proto.v1.clique_pb2 import JoinReply, ShrinkRequest
from clique_proto.v1.lease_pb2 import Hello, LeaseReply, LeaseRequest

_REVIEW_SECONDS = 0.01


class _Connection:
    def __init__(self, caller: Caller, registry: Registry, open_: set["_Connection"]) -> None:
        self._caller, self._sock = caller, caller.sock
        self._registry = registry
        self._open = open_
        self._leases: dict[bytes, Lease] = {}
        self._unanswered: set[socket.socket] = set()  # one for each Shrink
        self._pidfd: int | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._sock, self._on_packet)
        open_.add(self)

    def close(self) -> None:
        """Hang up, and leave the ranks' cliques as they are."""
        self._open.remove(self)
        self._loop.remove_reader(self._sock)
        self._caller.close()
        while self._unanswered:
            self._unanswered.pop().close()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)

    def _end(self) -> None:
        try:
            for lease in self._leases.values():
                self._registry.end_lease(lease)
        finally:
            self.close()

    def _on_packet(self) -> None:
        fds: list[int] = []
        try:
            try:
                packet, fds = self._receive()
                reply, attached = self._answer(LeaseRequest.FromString(packet), fds)
            except RefusedError as error:
                reply, attached = LeaseReply(error=str(error)), []
            reply.answered = True
            wire.send(self._sock, reply.SerializeToString(), attached)
        except (OSError, DecodeError):
            self._end()
        finally:
            wire.close_all(fds)

    def _receive(self) -> tuple[bytes, list[int]]:
        try:
            return wire.receive(self._sock)
        except OSError as error:
            if error.errno == errno.EMFILE:  # which must not end the caller's other leases
                raise _out_of_descriptors() from None
            raise

    def _answer(self, request: LeaseRequest, fds: list[int]) -> tuple[LeaseReply, list[int]]:
        """The caller closes `fds`, so it removes those that it keeps, and adds those it opens."""
        kind = request.WhichOneof("request")
        if kind == "hello":
            return self._greet(request.hello, fds), []
        if not (lease := self._leases.get(request.token)):
            raise RefusedError("the token is of no lease on this connection: one starts with Hello")
        handles = lease.user.handles
        if kind == "attach" and lease.clique:
            members = lease.clique.members
            pidfds = {rank: m.pidfd for rank, m in members.items() if m.pidfd is not None}
            return LeaseReply(watched_ranks=pidfds), [lease.clique.control.fd, *pidfds.values()]
        if kind == "shrink" and request.shrink.token == lease.token:
            fds.append(self._shrink(lease, request.shrink))
            return LeaseReply(), fds[-1:]
        if kind == "get_handle":
            fd = handles.get(request.get_handle.handle)
            return LeaseReply(), [] if fd is None else [fd]
        if kind == "put_handle" and fds:
            handles.put(request.put_handle.handle, lease, fds.pop())
        elif kind == "drop_handle":
            handles.drop(request.drop_handle.handle, lease)
        elif kind == "resume" and fds:
            try:
                self._registry.resume(lease, request.resume, fds[0])
            except OSError:
                raise _out_of_descriptors() from None
        elif kind == "places" and lease.clique:
            across_nodes.update(lease.clique, request.places)
        elif kind == "expire":
            self._registry.time_out(lease)
        elif kind == "goodbye":
            self._registry.end_lease(self._leases.pop(lease.token))
        else:
            raise RefusedError(f"unexpected request: {kind}")
        return LeaseReply(), []

    def _shrink(self, lease: Lease, request: ShrinkRequest) -> int:
        """The answer comes on a socket of its own, so the caller's other ranks need not wait."""
        try:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        except OSError:
            raise _out_of_descriptors() from None

        def answer(reply: JoinReply) -> None:
            self._unanswered.discard(ours)
            with ours, suppress(OSError):  # the caller has gone
                wire.send(ours, reply.SerializeToString())

        def review() -> None:
            if ours in self._unanswered:
                self._loop.call_later(_REVIEW_SECONDS, review)
                self._registry.review(lease)

        with theirs:
            self._unanswered.add(ours)
            try:
                self._registry.shrink(request, answer)
            except RefusedError:
                self._unanswered.remove(ours)
                ours.close()
                raise
            self._loop.call_later(_REVIEW_SECONDS, review)
            return theirs.detach()

    def _greet(self, hello: Hello, fds: list[int]) -> LeaseReply:
        theirs = (hello.protocol_version, hello.layout_version)
        if theirs != (wire.PROTOCOL_VERSION, layout.VERSION):
            raise RefusedError(
                f"the client has protocol {theirs[0]} and layout {theirs[1]}, "
                f"the daemon protocol {wire.PROTOCOL_VERSION} and layout {layout.VERSION}"
            )
        if fds and self._pidfd is None:
            # The end of the socket alone would miss a death while a forked child holds it open.
            self._loop.add_reader(fds[-1], self._end)
            self._pidfd = fds.pop()
        lease = self._registry.open_lease(self._caller.uid, self._pidfd, self._caller.pid)
        self._leases[lease.token] = lease
        return LeaseReply(token=lease.token)


def _out_of_descriptors() -> RefusedError:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return RefusedError(f"it has run out of descriptors: its limit is {most} (RLIMIT_NOFILE)")


def _turn_away(caller: Caller, reason: str) -> None:
    with closing(caller), suppress(OSError):
        wire.send(caller.sock, LeaseReply(error=reason, answered=True).SerializeToString())
        # Closing with the Hello unread would reset the connection ahead of the reason.
        caller.sock.shutdown(socket.SHUT_RD)
        caller.sock.recv(1)


@contextmanager
def serve_leases(directory: Path, registry: Registry) -> Iterator[None]:
    connections: set[_Connection] = set()
    most = registry.limits.connections

    def on_call(caller: Caller) -> None:
        if caller.admitted:
            _Connection(caller, registry, connections)
        else:
            _turn_away(caller, registry.limits.too_many_leases())

    try:
        with listen(directory / wire.LEASE_SOCKET, socket.SOCK_SEQPACKET, most, on_call):
            yield
    finally:
        for connection in list(connections):
            connection.close()
