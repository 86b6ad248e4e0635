"""Small messages among all ranks, and the check that they make the same call."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from clique_client._communicator import Communicator
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.gloo import SIGNATURE_TAG, Link
from clique_client._multinode.signatures import SIGNED_BYTES, difference
from clique_client._multinode.topology import Topology


class Agreement:
    def __init__(
        self, topology: Topology, local: Communicator, link: Link, detector: FailureDetector
    ) -> None:
        self._topology = topology
        self._local = local
        self._link = link
        self._detector = detector
        self._node = topology.node_of[link.rank]
        self._bounds = np.cumsum([0, *map(len, topology.nodes)]).tolist()
        self._rows = [
            self._bounds[n] + s
            for n, s in zip(topology.node_of, topology.local_rank_of, strict=True)
        ]
        self._speakers = [ranks[-1] for ranks in topology.nodes]
        self._own, self._near, self._far = (
            np.zeros((count, SIGNED_BYTES), np.uint8)
            for count in (1, local.size, len(topology.nodes))
        )
        self._receives = list(zip(self._speakers, torch.from_numpy(self._far), strict=True))
        del self._receives[self._node]
        self._sends = [(peer, torch.from_numpy(self._own)) for peer, _ in self._receives]

    def share(self, message: bytes) -> list[bytes]:
        """All ranks' messages, which must be of one length. Each node's first rank carries them."""
        table = np.empty((self._topology.size, len(message)), np.uint8)
        blocks = np.split(table, self._bounds[1:-1])
        self._local.all_gather(np.frombuffer(message, np.uint8)[None], out=blocks[self._node])
        if self._local.rank == 0:
            parts = [
                (ranks[0], torch.from_numpy(block))
                for ranks, block in zip(self._topology.nodes, blocks, strict=True)
            ]
            _, own = parts.pop(self._node)
            self._link.exchange([(peer, own) for peer, _ in parts], parts)
        self._local.broadcast(table)
        return [table[row].tobytes() for row in self._rows]

    def compare(self, signed: bytes) -> Callable[[], None]:
        """Begins the check that all ranks make this call, and returns the function that ends it.

        Each node's last rank speaks for it, since the first has the most data of a small call.
        """
        local, ranks = self._local, self._topology.nodes[self._node]
        self._own[0] = self._far[self._node] = np.frombuffer(signed, np.uint8)
        self._require_alike(ranks, local.all_gather(self._own, out=self._near))
        if local.rank != local.size - 1:
            return local.barrier
        received = self._link.start("recv", self._receives, SIGNATURE_TAG)
        sent = self._link.start("send", self._sends, SIGNATURE_TAG)

        def confirm() -> None:
            received()
            sent()
            self._require_alike(self._speakers, self._far)
            local.barrier()

        return confirm

    def share_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        shared = self.share(np.array(numbers, np.int64).tobytes())
        return [tuple(np.frombuffer(message, np.int64).tolist()) for message in shared]

    def require_counts_to_fit(self, sends: Sequence[int], receives: Sequence[int]) -> None:
        sent = [row[self._link.rank] for row in self.share_numbers(sends)]
        complaints = (
            f"in all_to_all, rank {peer} sends {sent[peer]} B to rank {self._link.rank}, "
            f"which expects {expected} B"
            for peer, expected in enumerate(receives)
            if sent[peer] != expected
        )
        if complaint := next(complaints, None):
            self._detector.mismatch(complaint)

    def first_text(self, text: str) -> str:
        """That of the lowest rank which has one."""
        encoded = text.encode()
        if not (longest := max(self.share_numbers([len(encoded)]))[0]):
            return ""
        return next(filter(None, map(bytes.strip, self.share(encoded.ljust(longest))))).decode()

    def _require_alike(self, ranks: Sequence[int], calls: NDArray[np.uint8]) -> None:
        if calls.tobytes() != self._own.tobytes() * len(ranks):
            odd = np.flatnonzero((calls != calls[0]).any(axis=1))[0]
            first, other = calls[0].tobytes(), calls[odd].tobytes()
            self._detector.mismatch(difference(ranks[0], first, ranks[odd], other))
