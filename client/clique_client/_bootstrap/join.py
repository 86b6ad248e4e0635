"""Asks the daemon for a clique."""

import contextlib
import mmap
import os
import secrets
import select
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from clique_client._bootstrap.channel import open_channel
from clique_client._bootstrap.connection import Descriptor
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.lease import RESTART_SECONDS, Check, Lease, nothing
from clique_client._calls.failure_report import name_ranks
from clique_client._core.errors import (
    CliqueError,
    CollectiveTimeoutError,
    DaemonError,
    MismatchError,
    PeerLostError,
)
from clique_client._core.threads import NAP_SECONDS
from clique_client._runtime.host import map_shared
from clique_kernels._host import awake_seconds
from clique_proto import layout
from clique_proto.lease import MAX_PACKET, places_of, printable
from clique_proto.v1.clique_pb2 import Formed, JoinReply, JoinRequest, NotFormed
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.lease_pb2 import Resume

_ANSWER_SECONDS = 5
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
    pidfds: dict[int, Descriptor]  # until the watchdog has them
    place: Place
    places: tuple[int, ...]  # what each rank gave to `init`
    joined: tuple[int, ...]  # the ranks that are newcomers


def join(
    place: Place, timeout: float, check: Check = nothing, daemon: Daemon | None = None
) -> Membership:
    """`daemon` is one that this rank has met, which is given time to restart."""
    patience = min(timeout, RESTART_SECONDS) if daemon else None
    daemon = daemon or Daemon.find()

    def attempt(lease: Lease, seconds: float, again: bool) -> Membership:
        request = JoinRequest(
            token=lease.token,
            name=place.name,
            rank=place.rank,
            size=place.size,
            timeout_seconds=seconds,
            process=_process,
            again=again,
            mode=place.mode,
        )
        reply = _call_join(lease, request, seconds, check)
        if reply.HasField("not_formed"):
            clique, forms = f"clique '{printable(place.name)}'", place.mode == JoinRequest.FORM
            start = f"{clique} did not form:" if forms else f"cannot rejoin {clique}:"
            raise _to_error(reply.not_formed, start)
        return _attach(lease, reply.formed, place.name, place.rank, check)

    return _with_lease(daemon, patience or daemon.patience, timeout, attempt, check)


def regroup(
    old: Membership, timeout: float, check: Check = nothing, *, grow: bool = False
) -> Membership:
    """The new clique of a failed one's survivors, or of a sound one's ranks and its newcomers.

    `old` must stay open meanwhile. A rank that is left out gets `CollectiveTimeoutError`.
    """
    daemon, name = old.lease.daemon, old.place.name

    def attempt(lease: Lease, seconds: float, _again: bool) -> Membership:
        reply = _call_shrink(lease, old.lease, grow, seconds, check)
        if reply.HasField("not_formed"):
            start = f"cannot {'grow' if grow else 'shrink'} clique '{printable(name)}':"
            raise _to_error(reply.not_formed, start)
        return _attach(lease, reply.formed, name, old.places[old.place.rank], check)

    return _with_lease(daemon, min(timeout, RESTART_SECONDS), timeout, attempt, check)


class NoNewcomersError(CliqueError):
    """Every rank of the clique gets it from `regroup`, and the clique is as it was."""


class _DaemonGoneError(Exception):
    """Not an OSError, which a caller's `check` might raise."""


def _with_lease(
    daemon: Daemon,
    patience: float,
    timeout: float,
    attempt: Callable[[Lease, float, bool], Membership],
    check: Check,
) -> Membership:
    """Makes the attempt with a new lease, and again each time that the daemon restarts."""
    deadline = awake_seconds() + timeout
    seconds, again = timeout, False
    while True:
        lease = Lease(daemon, patience, max(seconds, _ANSWER_SECONDS), check)
        try:
            return attempt(lease, seconds, again)
        except BaseException as error:
            lease.close()
            seconds = deadline - awake_seconds()
            if not isinstance(error, _DaemonGoneError):
                raise
            if seconds <= 0:
                raise daemon.unreachable(error) from None
        patience, again = min(seconds, RESTART_SECONDS), True
        check()
        time.sleep(0.02)


def _attach(lease: Lease, formed: Formed, name: bytes, own_place: int, check: Check) -> Membership:
    try:
        block, pidfds = lease.attach(check)
    except ConnectionError as error:
        raise _DaemonGoneError(error) from None
    places = places_of(len(formed.processes), formed.vacant)
    place = Place(name, places.index(own_place), len(places))
    control = map_shared(block.fd, layout.block_bytes(place.size))
    resume = Resume(
        clique=formed.clique,
        name=name,
        rank=place.rank,
        processes=formed.processes,
        vacant=formed.vacant,
        joined=formed.joined,
    )
    lease.keep(resume, block)
    joined = tuple(rank for rank, each in enumerate(places) if formed.joined >> each & 1)
    processes = tuple(formed.processes)
    return Membership(lease, formed.clique, processes, control, pidfds, place, places, joined)


def _call_join(lease: Lease, request: JoinRequest, seconds: float, check: Check) -> JoinReply:
    def poll() -> JoinReply | None:
        try:
            reply: JoinReply = call.result(NAP_SECONDS)
        except grpc.FutureTimeoutError:
            return None
        except grpc.RpcError as error:
            if error.code() in _DAEMON_GONE:
                raise _DaemonGoneError(error.details()) from None
            raise DaemonError(
                f"joining through {lease.daemon.directory} failed: {error.details()}"
            ) from None
        return reply

    # The channel is closed at once, which cancels the call: an open one makes a later fork unsafe.
    with open_channel(lease.daemon) as channel:
        call = CliqueStub(channel).Join.future(request)
        return _await_answer(lease, poll, seconds, check)


def _call_shrink(lease: Lease, old: Lease, grow: bool, seconds: float, check: Check) -> JoinReply:
    def poll() -> JoinReply | None:
        if not readable.poll(NAP_SECONDS * 1e3):
            return None
        if not (packet := os.read(answer.fd, MAX_PACKET)):
            raise _DaemonGoneError("it went away before it answered")
        return JoinReply.FromString(packet)

    try:
        answer = lease.succeed(old, grow, check)
    except ConnectionError as error:
        raise _DaemonGoneError(error) from None
    with contextlib.closing(answer):
        readable = select.poll()
        readable.register(answer.fd, select.POLLIN)
        return _await_answer(lease, poll, seconds, check)


def _await_answer(
    lease: Lease, poll: Callable[[], JoinReply | None], seconds: float, check: Check
) -> JoinReply:
    deadline = awake_seconds() + seconds
    while (reply := poll()) is None:
        check()
        if awake_seconds() > deadline + _ANSWER_SECONDS:
            raise DaemonError(f"the daemon in {lease.daemon.directory} does not answer")
        if awake_seconds() > deadline:
            lease.expire()  # again and again, since it may overtake the call
    return reply


def _to_error(outcome: NotFormed, start: str) -> CliqueError:
    if outcome.cause in (NotFormed.TIMEOUT, NotFormed.LOST):
        kind = CollectiveTimeoutError if outcome.cause == NotFormed.TIMEOUT else PeerLostError
        return kind(f"{start} {name_ranks(outcome.ranks)} {outcome.message}", outcome.ranks)
    if outcome.cause == NotFormed.MISMATCH:
        return MismatchError(f"{start} {outcome.message}")
    if outcome.cause == NotFormed.NO_NEWCOMERS:
        return NoNewcomersError(f"{start} {outcome.message}")
    return DaemonError(f"{start} {outcome.message}")


def _name_this_process() -> None:
    """Process ids mean nothing between containers, so a process goes by a random number."""
    global _process
    _process = secrets.randbits(64)


_process = 0
_name_this_process()
os.register_at_fork(after_in_child=_name_this_process)
