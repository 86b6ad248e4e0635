"""The leg between nodes with a codec. Inside a node nothing is encoded."""

import torch
from torch import Tensor

from clique_client._calls import codec_options
from clique_client._multinode.gloo import Link, Parts
from clique_client._multinode.memory import HostMemory
from clique_client._ops import logfmt
from clique_kernels._host import Tally


class Encoded:
    def __init__(self, code: int, memory: HostMemory, link: Link, tally: Tally) -> None:
        self._limit = codec_options._bfloat16(code & ~codec_options._IN_USE)
        self._memory = memory
        self._link = link
        self._tally = tally

    def exchange(self, sends: Parts, receives: Parts) -> None:
        """Partial results, each to its owner."""
        wires = [(peer, self._encode(part)) for peer, part in sends]
        for (_, part), (_, wire) in zip(sends, wires, strict=True):
            self._tally.add(len(part), len(wire))
        self._carry(wires, receives)

    def publish(self, own: Tensor, peers: list[int], receives: Parts) -> None:
        """A result, to every node. Its owner keeps what the others decode, to have their bits."""
        wires = []
        if len(own):
            wire = self._encode(own)
            own.copy_(logfmt.decode(wire, len(own), self._limit))
            wires = [(peer, wire) for peer in peers]
        self._carry(wires, receives)

    def _encode(self, part: Tensor) -> Tensor:
        return logfmt.encode(part.bfloat16(), self._limit)

    def _carry(self, wires: Parts, receives: Parts) -> None:
        """A message's length depends on its data, so that goes first."""
        receives = [(peer, part) for peer, part in receives if len(part)]
        lengths = [(peer, _number(0)) for peer, _ in receives]
        self._link.exchange([(peer, _number(len(wire))) for peer, wire in wires], lengths)
        incoming = [
            (peer, torch.empty(int(length), dtype=torch.uint8, device=self._memory.device))
            for peer, length in lengths
        ]
        self._memory.exchange(wires, incoming)
        for (_, part), (_, wire) in zip(receives, incoming, strict=True):
            part.copy_(logfmt.decode(wire, len(part), self._limit))


def _number(value: int) -> Tensor:
    return torch.tensor([value], device="cpu")
