"""The daemon's sockets, and how packets and descriptors travel on the lease."""

import array
import errno
import os
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from clique_proto.layout import MAX_RANKS, ranks_in

PROTOCOL_VERSION = 4
SYSTEM_DIR = "/run/clique"
SERVICE = "clique.v1.Clique"
EVENTS_SOCKET = "events.sock"
GRPC_SOCKET = "grpc.sock"
LEASE_SOCKET = "lease.sock"
# The status of a daemon that found another in its directory.
EXIT_TRY_AGAIN = os.EX_TEMPFAIL
MAX_PACKET = 8192
MAX_NAME = 1024
_MAX_FDS = MAX_RANKS + 1


@contextmanager
def socket_path(directory: str, name: str) -> Iterator[str]:
    """A path to a socket that fits `sun_path` and a gRPC target, whatever the directory is."""
    plain = os.path.join(os.path.abspath(directory), name)
    if re.fullmatch(r"[\w./-]{1,100}", plain, re.ASCII):
        yield plain
        return
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


def places_of(size: int, vacant: int) -> tuple[int, ...]:
    """The place of each of a clique's ranks, given the mask of those that are vacant."""
    return ranks_in(~vacant)[:size]


def mask_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def printable(name: bytes) -> str:
    """A user's text with everything escaped that could break a line or steer a terminal."""
    text = name.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def send(sock: socket.socket, packet: bytes, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([packet], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    """One packet and its descriptors, which the caller must close. Raises at the end."""
    fds = array.array("i")
    space = socket.CMSG_SPACE(_MAX_FDS * fds.itemsize)
    packet, ancillary, flags, _ = sock.recvmsg(MAX_PACKET, space, socket.MSG_CMSG_CLOEXEC)
    for level, kind, data in ancillary:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(data)
    if packet and not flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
        return packet, list(fds)
    close_all(fds)
    if not packet:
        raise ConnectionResetError("the other side closed the lease")
    code = errno.EMSGSIZE if flags & socket.MSG_TRUNC else errno.EMFILE
    raise OSError(code, os.strerror(code))


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
