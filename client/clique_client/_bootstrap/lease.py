"""A rank's lease: its standing with the daemon, kept up across the daemon's restarts."""

import contextlib
import errno
import functools
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from clique_client._bootstrap.connection import Connection, Descriptor, Terms
from clique_client._bootstrap.daemon import Daemon
from clique_client._core.errors import DaemonError
from clique_kernels._host import awake_seconds
from clique_proto.v1 import lease_pb2 as messages
from clique_proto.v1.clique_pb2 import ShrinkRequest
from clique_proto.v1.lease_pb2 import LeaseRequest

T = TypeVar("T")
Check = Callable[[], None]  # called about every 10 ms in a wait, which it ends by raising

RESTART_SECONDS = 30
_RETRY_SECONDS = 0.02
_ANSWER_SECONDS = 30
_NO_USE_RETRYING = (errno.EACCES, errno.EPERM)


def nothing() -> None:
    """The check of a wait that only time ends."""


class Lease:
    def __init__(
        self, daemon: Daemon, patience: float, timeout: float, check: Check = nothing
    ) -> None:
        """Waits `patience` seconds for a daemon to be there, and `timeout` for a busy one."""
        self.daemon = daemon
        self._terms = Terms()
        self._connection = Connection.carrying(self._terms, daemon)
        try:
            self._open(patience, min(timeout, _ANSWER_SECONDS), check)
        except BaseException:
            self.close()
            raise

    @property
    def token(self) -> bytes:
        return self._terms.token

    @property
    def is_current(self) -> bool:
        """False within a fifth of a second of the daemon's going, until the next has it."""
        return self._terms.is_current

    def attach(self, check: Check = nothing) -> tuple[Descriptor, dict[int, Descriptor]]:
        """The control block and the ranks' pidfds. Raises ConnectionError without the daemon."""
        ask = functools.partial(self._ask, LeaseRequest(attach=messages.Attach()))
        reply, (control, *pidfds) = self._await(ask, check)
        return control, dict(zip(reply.watched_ranks, pidfds, strict=True))

    def succeed(self, old: "Lease", grow: bool, check: Check) -> Descriptor:
        """Ask for `old`'s place in its clique's successor. Gives the socket of the answer.

        Raises ConnectionError without the daemon, or if `old` has yet to come back to it.
        """

        def ask() -> Descriptor:
            if not old.is_current:
                raise ConnectionResetError("the clique has not come back to it")
            request = ShrinkRequest(token=self.token, old_token=old.token, grow=grow)
            return self._ask(LeaseRequest(shrink=request))[1][0]

        return self._await(ask, check)

    def keep(self, place: messages.Resume, control: Descriptor) -> None:
        """From now on, go back to the daemon whenever it restarts."""
        self._terms.place = (place, control)

    def tell_places(self, places: messages.Places) -> None:
        """To this daemon and later ones. It does not wait."""

        def tell() -> None:
            if self._terms.place:
                self._terms.place[0].places.CopyFrom(places)
            self._ask(LeaseRequest(places=places))

        self._connection.submit(tell)

    def offer(self, memory: Descriptor, check: Check = nothing) -> int:
        """Have this daemon and later ones serve a descriptor until `withdraw`. Gives its handle."""
        handle = secrets.randbits(63) + 1
        self._terms.offered[handle] = memory
        request = LeaseRequest(put_handle=messages.PutHandle(handle=handle))
        try:
            self._await(functools.partial(self._ask, request, memory), check)
        except ConnectionError:
            pass
        except BaseException:
            self.withdraw(handle)
            raise
        return handle

    def withdraw(self, handle: int) -> None:
        self._terms.offered.pop(handle, None)
        request = LeaseRequest(drop_handle=messages.DropHandle(handle=handle))
        self._connection.submit(functools.partial(self._ask, request))

    def fetch(self, handle: int, seconds: float, check: Check) -> Descriptor:
        """A peer's descriptor, waiting out a restart of the daemon."""
        deadline = awake_seconds() + min(seconds, RESTART_SECONDS)
        request = LeaseRequest(get_handle=messages.GetHandle(handle=handle))
        while True:
            with contextlib.suppress(ConnectionError):
                if received := self._await(functools.partial(self._ask, request), check)[1]:
                    return received[0]
            if awake_seconds() > deadline:
                raise self.daemon.unreachable("a peer's memory could not be fetched")
            check()
            time.sleep(_RETRY_SECONDS)

    def expire(self) -> None:
        """End the wait of its Join or Shrink."""
        self._connection.submit(lambda: self._ask(LeaseRequest(expire=messages.Expire())))

    def close(self) -> None:
        self._connection.submit(functools.partial(self._connection.end, self._terms))

    def _open(self, patience: float, timeout: float, check: Check) -> None:
        deadline = awake_seconds() + patience
        # A private daemon may have to be started first.
        timeout += self.daemon.patience * self.daemon.private
        while True:
            try:
                return self._await(lambda: self._connection.open(self._terms), check, timeout)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                if awake_seconds() > deadline or error.errno in _NO_USE_RETRYING:
                    raise self.daemon.unreachable(error) from None
            check()
            time.sleep(_RETRY_SECONDS)

    def _ask(
        self, request: LeaseRequest, *given: Descriptor
    ) -> tuple[messages.LeaseReply, list[Descriptor]]:
        return self._connection.ask(self._terms, request, given)

    def _await(self, job: Callable[[], T], check: Check, seconds: float = _ANSWER_SECONDS) -> T:
        deadline = awake_seconds() + seconds

        def check_both() -> None:
            check()
            if awake_seconds() > deadline:
                raise DaemonError("the daemon accepts connections but does not answer")

        return self._connection.submit(job).result(check_both)
