"""`grow`, for ranks that have one daemon."""

import functools
from collections.abc import Callable

from clique_client._bootstrap.join import Membership, NoNewcomersError, regroup
from clique_client._bootstrap.session import Session
from clique_client._calls.call import Call
from clique_client._core.errors import CliqueError, CollectiveTimeoutError, PeerLostError
from clique_client._engine.base import CommEngine, Own, Owner
from clique_client._engine.forming import NodeEngine, check_open
from clique_kernels._host import Halted
from clique_proto.layout import Collective, Failure
from clique_proto.lease import mask_of

_GROW = Call(Collective.GROW)


def grow(
    new_engine: NodeEngine,
    own: Own[Owner],
    old: CommEngine,
    session: Session,
    leave: Callable[[], None],
) -> Owner | None:
    """The daemon decides for all whether the old clique has a successor."""
    # Without a daemon the newcomers must wait, as the clique would otherwise wait with them.
    is_served = [session.membership.lease.is_current]
    if (False,) in old.control(_GROW, lambda _: old.share_numbers(is_served)):
        return None
    old.raise_what_has_failed()  # which nothing on the new communicator would raise
    if not (joined := old.control(_GROW, functools.partial(_ask_daemon, session))):
        return None
    successor = new_engine(Session(joined, joined.place.rank, session.timeout))
    try:
        leave()
        try:
            successor.start()
        except CliqueError:
            # Peers may have returned already. They learn of it in their next call, and so must
            # this rank, or their programs would recover by different paths.
            if not (successor.member and successor.member.halted()):
                raise
        return own(successor)
    except BaseException:
        successor.close()
        raise


def _ask_daemon(session: Session, number: int) -> Membership | None:
    check = functools.partial(check_open, session)
    try:
        return regroup(session.membership, session.timeout, check, grow=True)
    except NoNewcomersError:
        session.exchange(b"")  # by which the next daemon knows, should this one not tell all
        return None
    except (PeerLostError, CollectiveTimeoutError) as error:
        kind = Failure.LOST if isinstance(error, PeerLostError) else Failure.TIMEOUT
        session.member.fail(kind, mask_of(error.ranks), _GROW.signature(number), "")
        raise Halted from None
