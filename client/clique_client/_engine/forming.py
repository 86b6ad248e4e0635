"""Gives a rank its place in a new clique.

That happens on a thread of its own, where no signal's handler can land in gRPC or between steps.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.join import Membership, join, regroup
from clique_client._bootstrap.launcher import Place
from clique_client._bootstrap.lease import Check, nothing
from clique_client._bootstrap.session import Session
from clique_client._core import process_state
from clique_client._core.errors import (
    CLOSED,
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    PeerLostError,
)
from clique_client._core.limits import naming_limits
from clique_client._core.threads import Task, start_thread
from clique_client._engine.dispatcher import Dispatcher
from clique_proto.layout import State

T = TypeVar("T")
# Makes the object that closes a rank when it is dropped, as an interrupt may do to any result.
Own = Callable[[Dispatcher], T]
_GIVING_UP_SECONDS = 0.5


def join_clique(
    own: Own[T],
    place: Place,
    timeout: float,
    check: Check = nothing,
    daemon: Daemon | None = None,
    busy_threads: int = 1,
) -> T:
    """Of ranks that have one daemon. If `check` raises, the peers are told that this rank left."""
    seated: list[Dispatcher] = []
    given_up = False

    def check_wanted() -> None:
        if given_up:
            raise CliqueError(CLOSED)

    def form() -> T:
        dispatcher = _seat(join(place, timeout, check_wanted, daemon), timeout, busy_threads)
        seated.append(dispatcher)
        try:
            check_wanted()
            dispatcher.start()
            return own(dispatcher)
        except BaseException:
            dispatcher.close()
            raise

    task = Task[T]()
    try:
        return sheltered(form, check, task)
    except BaseException:
        given_up = True
        for dispatcher in seated:
            dispatcher.close()
        task.wait(_GIVING_UP_SECONDS)  # so that the name is free again
        raise


def shrink(failed: Dispatcher, leave: Callable[[], None]) -> Dispatcher:
    """The survivors' clique. `leave` must close the failed one, and is called when it may."""
    timeout = failed.session.timeout

    def check_open() -> None:
        if failed.session.member.state(failed.who.rank) != State.ACTIVE:
            raise CliqueError(CLOSED)

    successor = _seat(regroup(failed.session.membership, timeout, check_open), timeout)
    try:
        leave()
        try:
            successor.start()
        except (PeerLostError, CollectiveTimeoutError, AbortedError):  # another rank, meanwhile
            return shrink(successor, successor.close)
    except BaseException:
        successor.close()
        raise
    return successor


def sheltered(work: Callable[[], T], check: Check = nothing, task: Task[T] | None = None) -> T:
    """Runs `work` on another thread, which goes on if the wait for it ends by an exception."""
    task = task or Task[T]()

    def run() -> None:
        process_state.ending.add(threading.current_thread())
        task.run(work)

    with naming_limits():
        start_thread(run, "clique-set-up")
        return task.result(check)


def _seat(membership: Membership, timeout: float, busy_threads: int = 1) -> Dispatcher:
    return Dispatcher(Session(membership, membership.place.rank, timeout, busy_threads))
