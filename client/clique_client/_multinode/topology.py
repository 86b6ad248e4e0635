"""Who is in a clique, which ranks share a node, and who handles which part of an array."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

# Pieces start at multiples of this many elements: whole cache lines, and whole groups of a codec.
GRAIN = 128


class Member(NamedTuple):
    place: int  # the rank that it gave to `init`
    address: str  # on the mesh
    node: str


class Roster(NamedTuple):
    name: str  # no other clique has it
    members: list[Member]
    places: int  # the size that was given to `init`; 0 for a team, which cannot be rejoined
    joined: list[int]  # the ranks that are newcomers
    family: str  # its successors have it too

    @classmethod
    def load(cls, words: list[Any]) -> "Roster":
        return cls(words[0], [Member(*member) for member in words[1]], *words[2:])

    def derive(self, reason: str, members: list[Member]) -> "Roster":
        name = hashlib.sha256(repr((self.name, reason, members)).encode()).hexdigest()[:32]
        joined = [rank for rank, member in enumerate(members) if member not in self.members]
        return Roster(f"clique-{name}", members, self.places, joined, self.family)


class Piece(NamedTuple):
    """Elements of an array whose result is made by, or whose data comes from, the `owner`."""

    owner: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Topology:
    """Nodes are in the order of their lowest ranks. A local rank is a rank's number on its node."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        """Ranks with equal labels share a node."""
        found: dict[Hashable, list[int]] = {}
        for rank, label in enumerate(labels):
            found.setdefault(label, []).append(rank)
        self.size = len(labels)
        self.nodes = list(found.values())
        places = {r: (n, s) for n, ranks in enumerate(self.nodes) for s, r in enumerate(ranks)}
        self.node_of = [places[rank][0] for rank in range(self.size)]
        self.local_rank_of = [places[rank][1] for rank in range(self.size)]

    def agent(self, owner: int, node: int) -> int:
        """The rank that handles an owner's piece on a node: that of its local rank, if any."""
        ranks = self.nodes[node]
        return ranks[self.local_rank_of[owner] % len(ranks)]

    def by_local_rank(self, pieces: Sequence[Piece], node: int) -> list[list[Piece]]:
        """The pieces that each rank of a node handles. Empty ones are left out."""
        handled: list[list[Piece]] = [[] for _ in self.nodes[node]]
        for piece in pieces:
            if piece.length:
                handled[self.local_rank_of[self.agent(piece.owner, node)]].append(piece)
        return handled

    def shares(self, count: int, node: int) -> list[int]:
        """The lengths of an array's parts for a node's ranks. They are alike on all nodes, so a
        local rank that some node lacks gets none."""
        common = min(map(len, self.nodes))
        step = -(-count // (common * GRAIN)) * GRAIN
        return [min(max(count - local * step, 0), step) for local in range(len(self.nodes[node]))]

    def spread(self, count: int) -> list[Piece]:
        """An array cut among the local ranks that every node has, so that on each node the
        pieces that a rank handles lie side by side."""
        common = range(min(map(len, self.nodes)))
        owners = [ranks[local] for local in common for ranks in self.nodes]
        step = -(-count // (len(owners) * GRAIN)) * GRAIN
        return [
            Piece(owner, min(index * step, count), min((index + 1) * step, count))
            for index, owner in enumerate(owners)
        ]


def in_rank_order(lengths: Sequence[int]) -> list[Piece]:
    pieces, start = [], 0
    for rank, length in enumerate(lengths):
        pieces.append(Piece(rank, start, start := start + length))
    return pieces
