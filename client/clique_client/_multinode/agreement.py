"""Small messages among all ranks, and the check that they make the same call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from clique_client._calls.call import Call
from clique_client._communicator import Communicator
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.gloo import Link, Use
from clique_client._multinode.signatures import difference, sign
from clique_client._multinode.topology import Topology
from clique_proto.layout import Collective

_COMPLAINT_BYTES = 400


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

    def share(self, message: bytes) -> list[bytes]:
        """All ranks' messages, which must be of one length. Each node's first rank carries them."""
        table = np.empty((self._topology.size, len(message)), np.uint8)
        blocks = np.split(table, self._bounds[1:-1])
        blocks[self._node][:] = self._share_on_node(message)
        if self._local.rank == 0:
            parts = [
                (ranks[0], torch.from_numpy(block))
                for ranks, block in zip(self._topology.nodes, blocks, strict=True)
            ]
            _, own = parts.pop(self._node)
            self._link.exchange([(peer, own) for peer, _ in parts], parts)
        self._local.broadcast(table)
        return [table[row].tobytes() for row in self._rows]

    def require_same_call(self, call: Call, signed: bytes) -> None:
        """An all-reduce on the host saves the trip between nodes. It cannot end without data from
        every node, which comes only under the tag of the same call. If ranks differ, none of
        them gets any further, and the failure detector finds out why."""
        if call.collective is Collective.ALL_REDUCE and call.device is None and call.count:
            self._link.tag = Use.COLLECTIVE.tag(sign(call, 0))
            ranks: Sequence[int] = self._topology.nodes[self._node]
            calls = [row.tobytes() for row in self._share_on_node(signed)]
        else:
            self._link.tag = 0
            ranks, calls = range(self._topology.size), self.share(signed)
        for rank, theirs in zip(ranks, calls, strict=True):
            if theirs != calls[0]:
                self._detector.mismatch(difference(ranks[0], calls[0], rank, theirs))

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

    def first_complaint(self, complaint: str) -> str:
        message = complaint.encode()[:_COMPLAINT_BYTES].ljust(_COMPLAINT_BYTES)
        texts = (text.decode(errors="replace").strip() for text in self.share(message))
        return next(filter(None, texts), "")

    def _share_on_node(self, message: bytes) -> Any:
        return self._local.all_gather(np.frombuffer(message, np.uint8)[None])
