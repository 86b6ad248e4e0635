"""Finds out, for each pair of ranks, whether messages can go straight between their GPUs.

Each of the two tests that it can read the other's memory. Until both have, a rank's messages to the
other are staged in host memory.
"""

import enum
import struct
import threading
from typing import NamedTuple

from clique_client._bootstrap.session import Session
from clique_client._gpu import peer_access
from clique_client._gpu.plan import LINK_BLOCKS
from clique_client._runtime.base import Runtime
from clique_kernels._host import P2pQueue
from clique_proto.layout import RankBlock, rank_offset

_CARD = struct.Struct("Q64s?23x")  # the `Probe`'s offer, and whether peer access is allowed


class Route(NamedTuple):
    is_settled: bool
    is_direct: bool
    is_across: bool = True  # the peer may be in another context
    blocks: int = LINK_BLOCKS


class _Verdict(enum.IntEnum):
    NONE = 0
    ASKING = 1  # the rank is in a call, and gives one as soon as it has the peer's card
    WENT_AHEAD = 2
    UNREACHABLE = 3
    REACHABLE = 4


class Routes:
    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        queue: P2pQueue,
        probe: peer_access.Probe,
        allows_peer_access: bool,
    ) -> None:
        self._session = session
        self._runtime = runtime
        self._queue = queue
        self._probe = probe
        self._allows_peer_access = allows_peer_access
        self._lock = threading.Lock()
        queue.show_card(session.rank, _CARD.pack(*probe.offer, allows_peer_access))

    def find(self, peer: int, blocking: bool, all_are_reachable: bool) -> Route | None:
        """None says to ask again. Only a blocking call waits for the peer to make a call."""
        queue, rank = self._queue, self._session.rank
        with self._lock:
            theirs, mine = map(_Verdict, (queue.verdict(peer, rank), queue.verdict(rank, peer)))
            if all_are_reachable and _Verdict.UNREACHABLE not in (theirs, mine):
                theirs = mine = _Verdict.REACHABLE
            elif mine < _Verdict.UNREACHABLE and (card := queue.card(peer)):
                mine = self._judge(peer, card)
            goes_ahead = theirs is _Verdict.WENT_AHEAD or not (theirs or blocking)
            if mine < _Verdict.UNREACHABLE:
                mine = _Verdict.WENT_AHEAD if goes_ahead else _Verdict.ASKING
            queue.give_verdict(rank, peer, mine)
        worst = mine if peer == rank else min(mine, theirs)
        if worst is _Verdict.REACHABLE:
            same_gpu, same_process = self._compare(peer)
            blocks = 2 * self._runtime.multiprocessors if same_gpu else LINK_BLOCKS
            return Route(True, True, not (same_gpu and same_process), blocks)
        if worst is _Verdict.UNREACHABLE or goes_ahead:
            return Route(worst is _Verdict.UNREACHABLE, False)
        return None

    def _judge(self, peer: int, card: bytes) -> _Verdict:
        word, handle, allowed = _CARD.unpack(card)
        same_gpu, same_process = self._compare(peer)
        if same_gpu and same_process:
            return _Verdict.REACHABLE
        if not (same_gpu or (allowed and self._allows_peer_access)):
            return _Verdict.UNREACHABLE
        if complaint := self._probe.complaint(peer, (word, handle), same_process):
            peer_access.warn_of_fallback(complaint)
        return _Verdict.UNREACHABLE if complaint else _Verdict.REACHABLE

    def _compare(self, peer: int) -> tuple[bool, bool]:
        """Whether it has this rank's GPU, and this rank's process."""
        session = self._session
        gpu = bytes(RankBlock.from_buffer(session.control, rank_offset(peer)).usage.gpu)
        return gpu == self._runtime.uuid, bool(session.own_process >> peer & 1)
