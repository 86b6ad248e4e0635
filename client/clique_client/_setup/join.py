"""Asks the daemon for a clique."""

import mmap
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from clique_client._errors import (
    CliqueError,
    CollectiveTimeoutError,
    DaemonError,
    MismatchError,
    PeerLostError,
)
from clique_client._setup.channel import open_channel
from clique_client._setup.daemon import Daemon
from clique_client._setup.launcher import Place
from clique_client._setup.lease import Lease
from clique_client._verdict import name_ranks
from clique_proto import layout
from clique_proto.lease import close_all, printable
from clique_proto.v1.clique_pb2 import Formed, JoinReply, JoinRequest, NotFormed, ShrinkRequest
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.lease_pb2 import Resume

_CHECK_SECONDS = 0.01
_ANSWER_SECONDS = 5
_RESTART_SECONDS = 30
# The last is what a new daemon says of its predecessor's token.
_DAEMON_GONE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNAUTHENTICATED,
)


@dataclass(frozen=True)
class Membership:
    lease: Lease
    clique: int
    processes: tuple[int, ...]  # equal for ranks that are threads of one process
    control: mmap.mmap
    pidfds: dict[int, int]
    place: Place


def join(place: Place, timeout: float, check: Callable[[], None] = lambda: None) -> Membership:
    """Calls `check` about every 10 ms while it waits, and gives up if that raises."""
    daemon = Daemon.find()

    def attempt(lease: Lease, seconds: float, again: bool) -> Membership:
        request = JoinRequest(
            token=lease.token,
            name=place.name,
            rank=place.rank,
            size=place.size,
            timeout_seconds=seconds,
            process=_process,
            again=again,
        )
        reply = _call(daemon, request, check)
        if reply.HasField("not_formed"):
            raise _to_error(reply.not_formed, f"clique '{printable(place.name)}' did not form:")
        return _attach(lease, reply.formed, place)

    return _with_lease(daemon, daemon.patience, timeout, attempt, check)


def regroup(old: Membership, timeout: float) -> tuple[Membership, int]:
    """The new clique of a failed one's survivors, and this rank's number in it.

    `old` must stay open meanwhile. A rank that is left out gets `CollectiveTimeoutError`.
    """
    daemon, name = old.lease.daemon, old.place.name

    def attempt(lease: Lease, seconds: float, _again: bool) -> Membership:
        request = ShrinkRequest(
            token=lease.token, old_token=old.lease.token, timeout_seconds=seconds
        )
        reply = _call(daemon, request, lambda: None)
        if reply.HasField("not_formed"):
            raise _to_error(reply.not_formed, f"cannot shrink clique '{printable(name)}':")
        survivors = list(reply.formed.survivors)
        place = Place(name, survivors.index(old.place.rank), len(survivors))
        return _attach(lease, reply.formed, place)

    new = _with_lease(daemon, min(timeout, _RESTART_SECONDS), timeout, attempt, lambda: None)
    return new, new.place.rank


class _DaemonGoneError(Exception):
    """Not an OSError, which a caller's `check` might raise."""


def _with_lease(
    daemon: Daemon,
    patience: float,
    timeout: float,
    attempt: Callable[[Lease, float, bool], Membership],
    check: Callable[[], None],
) -> Membership:
    """Makes the attempt with a new lease, and again each time that the daemon restarts."""
    deadline = time.monotonic() + timeout
    seconds, again = timeout, False
    while True:
        lease = Lease(daemon, patience, max(seconds, _ANSWER_SECONDS), check)
        try:
            return attempt(lease, seconds, again)
        except BaseException as error:
            lease.close()
            seconds = deadline - time.monotonic()
            if not isinstance(error, _DaemonGoneError):
                raise
            if seconds <= 0:
                raise daemon.unreachable(error) from None
        patience, again = min(seconds, _RESTART_SECONDS), True
        check()
        time.sleep(0.02)


def _attach(lease: Lease, formed: Formed, place: Place) -> Membership:
    try:
        control_fd, pidfds = lease.attach()
    except ConnectionError as error:
        raise _DaemonGoneError(error) from None
    try:
        control = mmap.mmap(control_fd, layout.block_bytes(place.size))
        resume = Resume(
            clique=formed.clique, name=place.name, rank=place.rank, processes=formed.processes
        )
        lease.keep(resume, control_fd)
    except BaseException:
        close_all(pidfds.values())
        raise
    finally:
        os.close(control_fd)
    return Membership(lease, formed.clique, tuple(formed.processes), control, pidfds, place)


def _call(
    daemon: Daemon, request: JoinRequest | ShrinkRequest, check: Callable[[], None]
) -> JoinReply:
    # The channel is closed at once, which cancels the call: an open one makes a later fork unsafe.
    with open_channel(daemon) as channel:
        stub = CliqueStub(channel)
        method = stub.Join if isinstance(request, JoinRequest) else stub.Shrink
        call = method.future(request, timeout=request.timeout_seconds + _ANSWER_SECONDS)
        while True:
            try:
                reply: JoinReply = call.result(_CHECK_SECONDS)
                return reply
            except grpc.FutureTimeoutError:
                pass
            except grpc.RpcError as error:
                if error.code() in _DAEMON_GONE:
                    raise _DaemonGoneError(error.details()) from None
                raise DaemonError(
                    f"joining through {daemon.directory} failed: {error.details()}"
                ) from None
            check()


def _to_error(outcome: NotFormed, start: str) -> CliqueError:
    if outcome.cause in (NotFormed.TIMEOUT, NotFormed.LOST):
        kind = CollectiveTimeoutError if outcome.cause == NotFormed.TIMEOUT else PeerLostError
        return kind(f"{start} {name_ranks(outcome.ranks)} {outcome.message}", outcome.ranks)
    if outcome.cause == NotFormed.MISMATCH:
        return MismatchError(f"{start} {outcome.message}")
    return DaemonError(f"{start} {outcome.message}")


def _name_this_process() -> None:
    """Process ids mean nothing between containers, so a process goes by a random number."""
    global _process
    _process = secrets.randbits(64)


_process = 0
_name_this_process()
os.register_at_fork(after_in_child=_name_this_process)
