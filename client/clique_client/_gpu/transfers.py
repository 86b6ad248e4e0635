"""Every collective as a list of transfers between the ranks' arrays: pure functions."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from clique_kernels import shapes
from clique_proto.layout import Collective


class End(NamedTuple):
    """A piece of a rank's source or target array."""

    rank: int
    offset: int = 0
    piece: int = 0  # its index in that array, and so its place in the rank's staging


class Transfer(NamedTuple):
    """The sources, combined in order, go to every target."""

    sources: tuple[End, ...]
    targets: tuple[End, ...]
    nbytes: int
    worker: int | None  # where every rank works: the one to do this, or None to share it out


@dataclass(frozen=True)
class Schedule:
    transfers: tuple[Transfer, ...]
    pieces: int  # the most that any array is cut into

    @functools.cached_property
    def longest(self) -> int:
        return max((transfer.nbytes for transfer in self.transfers), default=0)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size that picks the algorithm."""
        return sum(transfer.nbytes for transfer in self.transfers)

    @functools.cached_property
    def ends(self) -> tuple[dict[End, int], dict[End, int]]:
        """The length of every piece that is read, and of every piece that is written."""
        return (
            {end: t.nbytes for t in self.transfers for end in t.sources},
            {end: t.nbytes for t in self.transfers for end in t.targets},
        )

    @functools.cached_property
    def arrays(self) -> frozenset[int]:
        """The arrays in use: 2 * rank for a source, and one more for a target."""
        return frozenset(2 * end.rank + side for side in (0, 1) for end in self.ends[side])

    def work(
        self, worker: int, workers: int, start: int, width: int
    ) -> Iterator[tuple[Transfer, int, int]]:
        """A worker's part of `width` bytes of every transfer from `start` on, as (transfer,
        offset from `start`, length)."""
        for transfer in self.transfers:
            offset, length = 0, min(transfer.nbytes - start, width)
            if transfer.worker is None:
                offset, length = share(length, worker, workers)
            elif transfer.worker % workers != worker:
                continue
            if length > 0 and worker < workers:
                yield transfer, offset, length


@functools.lru_cache(1024)
def schedule(collective: Collective, size: int, root: int, lengths: tuple[int, ...]) -> Schedule:
    """`lengths` are a call's pieces in bytes; for all_to_all, every rank's `sends` in turn."""
    everybody = tuple(End(rank) for rank in range(size))
    if not lengths:
        return Schedule((), 1)
    if collective is Collective.ALL_TO_ALL:
        transfers = list(_all_to_all(size, lengths))
    elif collective is Collective.BROADCAST:
        others = everybody[:root] + everybody[root + 1 :]
        transfers = [Transfer((End(root),), others, lengths[0], None)]
    elif collective in (Collective.ALL_REDUCE, Collective.REDUCE):
        takers = everybody if collective is Collective.ALL_REDUCE else (End(root),)
        transfers = [Transfer(everybody, takers, lengths[0], None)]
    else:
        rooted = collective in (Collective.GATHER, Collective.SCATTER)
        joins = collective in (Collective.GATHER, Collective.ALL_GATHER)
        transfers = []
        starts = itertools.accumulate(lengths, initial=0)
        for rank, (start, nbytes) in enumerate(zip(starts, lengths, strict=False)):
            own = (End(rank),)
            cut = tuple(End(holder, start, rank) for holder in ([root] if rooted else range(size)))
            sources, targets = (own, cut) if joins else (cut, own)
            transfers.append(Transfer(sources, targets, nbytes, rank))
    useful = tuple(transfer for transfer in transfers if transfer.nbytes and transfer.targets)
    return Schedule(useful, size if len(lengths) > 1 else 1)


def share(nbytes: int, part: int, parts: int) -> tuple[int, int]:
    """The start and length of one rank's slice, cut at whole tiles where the message is long."""
    grain = shapes.TILE_BYTES if nbytes >= parts * shapes.TILE_BYTES else 256
    length = -(-nbytes // (parts * grain)) * grain
    start = min(part * length, nbytes)
    return start, min(length, nbytes - start)


def _all_to_all(size: int, lengths: tuple[int, ...]) -> Iterator[Transfer]:
    filled = [0] * size
    for giver in range(size):
        start = 0
        for taker, nbytes in enumerate(lengths[giver * size : (giver + 1) * size]):
            source, target = End(giver, start, taker), End(taker, filled[taker], giver)
            yield Transfer((source,), (target,), nbytes, taker)
            start += nbytes
            filled[taker] += nbytes
