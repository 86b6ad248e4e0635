"""Gives a rank its place in a new clique.

That happens on a thread of its own, where no signal's handler can land in gRPC or between steps.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.join import join, regroup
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
from clique_client._engine.base import CommEngine, Own, Owner
from clique_kernels._host import awake_seconds
from clique_proto.layout import State

T = TypeVar("T")
NodeEngine = Callable[[Session], CommEngine]
_GIVING_UP_SECONDS = 0.5
_PEERS_FAULT = (PeerLostError, CollectiveTimeoutError, AbortedError)


def join_clique(
    new_engine: NodeEngine,
    own: Own[Owner],
    place: Place,
    timeout: float,
    check: Check = nothing,
    daemon: Daemon | None = None,
    busy_threads: int = 1,
) -> Owner:
    """Of ranks that have one daemon. If `check` raises, the peers are told that this rank left."""
    engines: list[CommEngine] = []
    given_up = False

    def check_wanted() -> None:
        if given_up:
            raise CliqueError(CLOSED)

    def form() -> Owner:
        deadline, seconds = awake_seconds() + timeout, timeout
        while True:
            joined = join(place, seconds, check_wanted, daemon)
            engine = new_engine(Session(joined, joined.place.rank, timeout, busy_threads))
            engines[:] = [engine]
            try:
                check_wanted()
                engine.start()
                return own(engine)
            except BaseException as error:
                engine.close()
                seconds = deadline - awake_seconds()
                # A newcomer asks again, and is taken in when the survivors have regrouped.
                if not (joined.joined and isinstance(error, _PEERS_FAULT) and seconds > 0):
                    raise

    task = Task[Owner]()
    try:
        return sheltered(form, check, task)
    except BaseException:
        given_up = True
        for engine in engines:
            engine.close()
        task.wait(_GIVING_UP_SECONDS)  # so that the name is free again
        raise


def shrink(
    new_engine: NodeEngine, own: Own[Owner], failed: Session, leave: Callable[[], None]
) -> Owner:
    """`CommEngine.shrink`, for ranks that have one daemon."""
    timeout = failed.timeout
    joined = regroup(failed.membership, timeout, functools.partial(check_open, failed))
    successor = new_engine(Session(joined, joined.place.rank, timeout))
    try:
        leave()
        try:
            successor.start()
        except _PEERS_FAULT:
            return successor.shrink(own, successor.close)
        return own(successor)
    except BaseException:
        successor.close()
        raise


def check_open(session: Session) -> None:
    if session.member.state(session.rank) != State.ACTIVE:
        raise CliqueError(CLOSED)


def sheltered(work: Callable[[], T], check: Check = nothing, task: Task[T] | None = None) -> T:
    """Runs `work` on another thread, which goes on if the wait for it ends by an exception."""
    task = task or Task[T]()

    def run() -> None:
        process_state.join_at_exit()
        task.run(work)

    with naming_limits():
        start_thread(run, "clique-set-up")
        return task.result(check)
