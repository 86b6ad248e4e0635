"""The collectives in two levels: a node's own clique inside it, and a link between nodes.

A reduction is a reduce-scatter inside each node, after which every node sends its partial result
for a piece to the piece's owner. The owner combines them in node order. An all-reduce ends with an
all-gather, unless every node combines every piece for itself, which gives the same bits.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from clique_client._arrays import View
from clique_client._calls.call import Call
from clique_client._communicator import Communicator
from clique_client._multinode.encoded import Encoded
from clique_client._multinode.gloo import Parts
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.topology import Piece, Topology, in_rank_order
from clique_kernels import _host
from clique_proto.layout import Collective, DType, Op

# An all-reduce goes in rounds of this many elements, which bounds its scratch memory.
_ROUND = 1 << 22
_OVERLAPPED_ROUND = 1 << 19  # 15 to 25 % quicker at 4 and 16 MiB than whole rounds, on 16 cores
_DEPTH = 3  # of such rounds under way at once
# Up to this many bytes from each node, a second trip costs more than sending to all nodes does.
_ONE_TRIP_BYTES = 256 << 10
_REAL = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
_ALL_REDUCES = (Collective.ALL_REDUCE, Collective.ALL_REDUCE_NORM)
_JOINING = (Collective.ALL_GATHER, Collective.GATHER, Collective.SCATTER)
_BFLOAT16_NAN = 0x7FC0
_OP_NAMES = {op: op.name.lower() for op in Op}
_HALVES = (DType.FLOAT16, DType.BFLOAT16)


class Algorithms:
    """For one call."""

    def __init__(
        self,
        topology: Topology,
        rank: int,
        local: Communicator,
        memory: HostMemory,
        call: Call,
        encoded: Encoded | None,
        confirm: Callable[[], None],
    ) -> None:
        """`confirm` waits until all ranks are known to make the call."""
        self.wrote = False  # whether the call's output may have been touched
        self._residual: View | None = None  # once it may have been
        self._confirm = confirm
        self._topology = topology
        self._rank = rank
        self._node = topology.node_of[rank]
        self._local = local
        self._memory = memory
        self._call = call
        self._encoded = encoded
        self._op = Op.SUM if call.op is Op.AVG else call.op
        self._dtype = _REAL.get(call.dtype, call.dtype)  # of partial results
        if self._dtype in _HALVES and self._op in (Op.SUM, Op.PROD):
            self._dtype = DType.FLOAT32

    def run(self) -> None:
        call, memory = self._call, self._memory
        if not (call.collective in _ALL_REDUCES and call.count and memory.overlaps):
            self._begin_writing()
        with memory.writing(call.target) as out:
            if call.source is call.target and call.source and memory.is_plain(call.source):
                x = out
            else:
                x = memory.read(call.source) if call.source else out[:0]
            if call.op:
                element = _torch_type(_REAL.get(call.dtype, call.dtype))
                is_in_place, out = x is out, out.view(element)
                x = out if is_in_place else x.view(element)
            size, root = self._topology.size, call.root

            def only_root(length: int) -> list[int]:
                return [length * (rank == root) for rank in range(size)]

            match call.collective:
                case Collective.ALL_REDUCE | Collective.ALL_REDUCE_NORM:
                    self._all_reduce(x, out)
                case Collective.REDUCE:
                    self._reduce(x, [Piece(root, 0, len(x))], out)
                case Collective.REDUCE_SCATTER:
                    self._reduce(x, in_rank_order([n // x.itemsize for n in call.sends]), out)
                case Collective.BROADCAST:
                    self._broadcast(x if self._rank == root else out, root)
                case Collective.ALL_GATHER:
                    self._gather(x, in_rank_order(call.receives), out)
                case Collective.ALL_TO_ALL:
                    self._deal(x, call.sends, out, call.receives)
                case Collective.GATHER:
                    self._deal(
                        x, only_root(len(x)), out, call.receives if call.target else [0] * size
                    )
                case Collective.SCATTER:
                    self._deal(
                        x, call.sends if call.source else [0] * size, out, only_root(len(out))
                    )
        if call.then:
            self._residual = call.residual
            call.then(memory.stream)

    def mark_if_torn(self) -> bool:
        """After a failure: see `core/torn.h`. A call that joins or scatters leaves the rank's own
        part as it was, and a strided array is written only at the end."""
        call, memory = self._call, self._memory
        x = call.target if call.collective is Collective.BROADCAST else call.source
        out = call.target if self.wrote and call.collective not in _JOINING else None
        is_torn = x and out and memory.is_plain(out) and x.overlaps(out)
        torn = [v for v in (x if is_torn else None, self._residual) if v and memory.is_plain(v)]
        for view in torn:
            memory.fill(view, _host.add_torn(*view.extent()))
        return bool(torn)

    def _begin_writing(self) -> None:
        """An all-reduce starts its first exchanges before this, which saves a trip. They touch
        only scratch memory, and Gloo pairs only those of one length."""
        if not self.wrote:
            self._confirm()
            self.wrote = True

    def _all_reduce(self, x: Tensor, out: Tensor) -> None:
        wide, others = _torch_type(self._dtype), len(self._topology.nodes) - 1
        # Between two nodes one trip moves no more bytes than two.
        one_trip = (others == 1 and wide == x.dtype) or (
            others * x.numel() * wide.itemsize <= _ONE_TRIP_BYTES
        )
        if self._encoded or not one_trip:
            self._begin_writing()
            for source, target in zip(x.split(_ROUND), out.split(_ROUND), strict=True):
                self._in_two_trips(source, target)
            return
        # A round's data is on its way while the node works on the rounds before and after it.
        width = _OVERLAPPED_ROUND if self._memory.overlaps else _ROUND
        unfinished: list[Callable[[], None]] = []
        for index, start in enumerate(range(0, x.numel(), width)):
            part = slice(start, start + width)
            parts = (x[part], out[part]) if x.numel() > width else (x, out)
            unfinished.append(self._start_one_trip(*parts, index % _DEPTH, x.numel() > width))
            if len(unfinished) == _DEPTH:
                unfinished.pop(0)()
        for finish in unfinished:
            finish()

    def _start_one_trip(
        self, x: Tensor, out: Tensor, buffer: int, is_pipelined: bool
    ) -> Callable[[], None]:
        """Returns the function that finishes it. Until then it uses this buffer's scratch."""
        counts, local_rank = self._topology.shares(x.numel(), self._node), self._local.rank
        uneven = counts if counts[0] != counts[-1] else None  # even calls take a quicker path
        start, wide = sum(counts[:local_rank]), _torch_type(self._dtype)
        own = out[start : start + counts[local_rank]]
        partial = self._memory.scratch(f"partial {buffer}", counts[local_rank], wide)
        theirs = self._room_for_others(partial, buffer)
        send = self._memory.expect(theirs, is_pipelined)  # early, so that peers know by their sends
        if wide != x.dtype:
            x = self._joined(x, [Piece(0, 0, len(x))], wide)
        self._local.reduce_scatter(x, _OP_NAMES[self._op], out=partial, counts=uneven)
        wait = send([(agent, partial) for agent, _ in theirs])

        def finish() -> None:
            self._begin_writing()
            wait()
            self._combine_nodes(partial, theirs, own)
            self._local.all_gather(own, out=out, counts=uneven)

        return finish

    def _in_two_trips(self, x: Tensor, out: Tensor) -> None:
        pieces = self._topology.spread(len(x))
        owned = (out[p.start : p.stop] for p in pieces if p.owner == self._rank)
        self._reduce(x, pieces, own := next(owned, out[:0]))
        self._gather(own, pieces, out)

    def _reduce(self, x: Tensor, pieces: Sequence[Piece], out: Tensor) -> None:
        """`out` takes the result for this rank's piece."""
        wide, handled = _torch_type(self._dtype), self._topology.by_local_rank(pieces, self._node)
        counts, mine = _lengths(handled), handled[self._local.rank]
        partial = self._memory.scratch("partial", counts[self._local.rank], wide)
        source = self._joined(x, list(itertools.chain(*handled)), wide)
        self._local.reduce_scatter(source, _OP_NAMES[self._op], out=partial, counts=counts)
        parts = _by_owner(partial, mine)
        own = parts.pop(self._rank, partial[:0])
        theirs = self._room_for_others(own)
        (self._encoded or self._memory).exchange(list(parts.items()), theirs)
        self._combine_nodes(own, theirs, out)

    def _room_for_others(self, own: Tensor, buffer: int = 0) -> Parts:
        """For the other nodes' partial results, each beside the agent that sends it."""
        return [
            (agent, self._memory.scratch(f"from {agent} {buffer}", own.numel(), own.dtype))
            for agent in self._agents(self._rank)
        ]

    def _combine_nodes(self, own: Tensor, theirs: Parts, out: Tensor) -> None:
        if not own.numel():
            return
        partials = [partial for _, partial in theirs]
        partials.insert(self._node, own)
        total = out if out.dtype == own.dtype else own
        self._memory.combine(partials, total, self._dtype, self._op)
        if self._call.op is Op.AVG:
            # By a tensor: on the GPU torch would multiply by a number's inverse.
            total.div_(torch.full((), self._topology.size, dtype=own.dtype, device=own.device))
        if total is not out:
            out.copy_(total)
            # torch's NaN in bfloat16 depends on where in the array it lies.
            if out.dtype == torch.bfloat16 and out.is_cpu and total.max().isnan():
                out.view(torch.int16).masked_fill_(total.isnan(), _BFLOAT16_NAN)

    def _gather(self, own: Tensor, pieces: Sequence[Piece], out: Tensor) -> None:
        """`out` takes every rank's piece."""
        handled = self._topology.by_local_rank(pieces, self._node)
        counts, local_rank = _lengths(handled), self._local.rank
        with self._filling(out, list(itertools.chain(*handled))) as joined:
            block = joined.split(counts)[local_rank]
            parts = _by_owner(block, handled[local_rank])
            place, agents = parts.pop(self._rank, own), self._agents(self._rank)
            if self._encoded:
                self._encoded.publish(own, agents, list(parts.items()))
            else:
                self._memory.exchange([(agent, own) for agent in agents], list(parts.items()))
            if place.data_ptr() != own.data_ptr():
                place.copy_(own)
            self._local.all_gather(block, out=joined, counts=counts)

    def _broadcast(self, x: Tensor, root: int) -> None:
        agent = self._topology.agent(root, self._node)
        self._memory.exchange(
            [(peer, x) for peer in self._agents(root)] if self._rank == root else [],
            [(root, x)] if self._rank == agent != root else [],
        )
        self._local.broadcast(x, self._topology.local_rank_of[agent])

    def _deal(self, x: Tensor, sends: Sequence[int], out: Tensor, receives: Sequence[int]) -> None:
        """Each rank gives each other a piece of its own, so nothing is gained by two levels."""
        if -len(out) < out.data_ptr() - x.data_ptr() < len(x):
            x = self._memory.scratch("sent", len(x), x.dtype).copy_(x)
        near = self._topology.nodes[self._node]
        given, taken = in_rank_order(sends), in_rank_order(receives)
        self._memory.exchange(
            [(p.owner, x[p.start : p.stop]) for p in given if p.owner not in near],
            [(p.owner, out[p.start : p.stop]) for p in taken if p.owner not in near],
        )
        with self._filling(out, [taken[rank] for rank in near]) as target:
            self._local.all_to_all(
                self._joined(x, [given[rank] for rank in near], x.dtype),
                out=target,
                send_counts=[sends[rank] for rank in near],
                recv_counts=[receives[rank] for rank in near],
            )

    def _agents(self, owner: int) -> list[int]:
        """On the other nodes, in their order."""
        others = (node for node in range(len(self._topology.nodes)) if node != self._node)
        return [self._topology.agent(owner, node) for node in others]

    def _joined(self, x: Tensor, pieces: Sequence[Piece], dtype: Any) -> Tensor:
        """These pieces of an array side by side, as this type."""
        if x.dtype == dtype and (run := _run(x, pieces)) is not None:
            return run
        joined = self._memory.scratch("joined", sum(piece.length for piece in pieces), dtype)
        for piece, part in zip(pieces, _by_owner(joined, pieces).values(), strict=True):
            part.copy_(x[piece.start : piece.stop])
        return joined

    @contextlib.contextmanager
    def _filling(self, out: Tensor, pieces: Sequence[Piece]) -> Iterator[Tensor]:
        """Room for these pieces side by side, which are in their places after the block."""
        if (run := _run(out, pieces)) is not None:
            yield run
            return
        yield (joined := self._memory.scratch("filled", sum(p.length for p in pieces), out.dtype))
        for piece, part in zip(pieces, _by_owner(joined, pieces).values(), strict=True):
            out[piece.start : piece.stop].copy_(part)


def _run(array: Tensor, pieces: Sequence[Piece]) -> Tensor | None:
    """The pieces together, if they already lie side by side."""
    if any(first.stop != second.start for first, second in itertools.pairwise(pieces)):
        return None
    return array[pieces[0].start : pieces[-1].stop] if pieces else array[:0]


def _lengths(handled: Sequence[Sequence[Piece]]) -> list[int]:
    return [sum(piece.length for piece in pieces) for pieces in handled]


def _by_owner(joined: Tensor, pieces: Sequence[Piece]) -> dict[int, Tensor]:
    parts = joined.split([piece.length for piece in pieces]) if pieces else ()
    return {piece.owner: part for piece, part in zip(pieces, parts, strict=True)}


@functools.cache
def _torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.name.lower())
