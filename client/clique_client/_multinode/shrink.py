"""After a failure across nodes, finds the ranks that go on.

No rank decides. Each publishes whom it would leave out, and adds whom the others would, so the sets
only grow. It goes on when all the rest have published its own set. As it leaves it says where to,
and a rank that still waits follows it, unless it has already left that one out.
"""

import math

from clique_client._core.errors import CLOSED, CliqueError, PeerLostError
from clique_client._multinode.backoff import backoff
from clique_client._multinode.failure_detector import ANSWERING, FailureDetector, too_late
from clique_client._multinode.topology import Roster
from clique_kernels._host import awake_seconds


def find_survivors(detector: FailureDetector) -> Roster:
    """It has newcomers if some ranks had gone on by `grow` before the failure."""
    roster, rank = detector.roster, detector.rank
    out = set(getattr(error := detector.failure(), "ranks", ()))
    if rank in out and isinstance(error, PeerLostError):
        raise error
    vote, voted = None, 0.0
    for _ in backoff(math.inf):
        dead, left, votes = detector.dead.copy(), detector.left.copy(), detector.notes["out"].copy()
        if detector.closed:
            raise CliqueError(CLOSED)
        for peer, (_, successor) in left.items():
            if successor and peer not in out:
                if roster.members[rank] in successor.members:
                    return successor
                out.add(rank)
        out |= dead | left.keys()
        for peer, theirs in votes.items():
            if peer not in out:
                out.update(theirs)
        if rank in out or detector.is_left_out():
            break
        if vote != sorted(out):
            vote, voted = sorted(out), awake_seconds()
            detector.publish("out", vote)
        rest = [peer for peer in range(len(roster.members)) if peer not in out]
        if not (late := [peer for peer in rest if peer != rank and votes.get(peer) != vote]):
            detector.leave_out(out)
            return roster.derive("survivors", [roster.members[peer] for peer in rest])
        if awake_seconds() - voted >= detector.timeout + ANSWERING:  # by which errors may lag
            out.update(late)
    raise too_late(rank)
