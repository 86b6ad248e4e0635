"""How calls run on the GPU: pure functions of what all ranks share."""

import enum
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from clique_client._errors import UnsupportedError
from clique_client._runtime.base import Capability
from clique_kernels import shapes
from clique_proto.layout import Collective

KIB = 1 << 10
MIB = 1 << 20


class Meet(enum.Enum):
    SPIN = "kernels spin"
    GATES = "streams wait at gates and rank 0 works for all"
    EVENTS = "ranks meet on the host and rank 0 works for all"


class Algorithm(enum.Enum):
    PUSH = "push"
    ONE_SHOT = "one-shot"
    TWO_SHOT = "two-shot"  # meets and moves in one kernel
    MOVE = "two-shot between two meetings"


@dataclass(frozen=True)
class Seat:
    """Where a rank is."""

    process: int
    gpu: bytes  # the UUID: device numbers differ between processes
    capabilities: Capability
    multiprocessors: int


@dataclass(frozen=True)
class Limits:
    """The largest message, in bytes, for each algorithm that spins."""

    push: int
    one_shot: int
    two_shot: int


@dataclass(frozen=True)
class Route:
    meet: Meet
    algorithm: Algorithm
    reason: str


@dataclass(frozen=True)
class Placement:
    seats: tuple[Seat, ...]

    @cached_property
    def groups(self) -> list[list[int]]:
        """The ranks of each CUDA context: they can use each other's pointers and events."""
        groups: dict[tuple[int, bytes], list[int]] = {}
        for rank, seat in enumerate(self.seats):
            groups.setdefault((seat.process, seat.gpu), []).append(rank)
        return list(groups.values())

    @cached_property
    def one_gpu(self) -> bool:
        return len(self._sharers) == 1

    @cached_property
    def spin_blocks(self) -> int:
        """The largest grid that may spin. All ranks' together leave half of a GPU free, for the
        kernels that a late rank has to run before it can arrive."""
        share = min(seat.multiprocessors // (2 * self._sharers[seat.gpu]) for seat in self.seats)
        return max(min(share, shapes.MAX_BLOCKS), 1)

    @cached_property
    def push_blocks(self) -> int:
        return self.limits.push // shapes.PUSH_BLOCK_BYTES

    @cached_property
    def limits(self) -> Limits:
        size = len(self.seats)
        if self.one_gpu:
            # The last two were timed against other choices on an H200 under MPS, in a graph.
            push, one_shot, two_shot = 128 * KIB // size, 1 * MIB // size, 4 * MIB
        else:
            # Published crossovers for NVLink, not measured here. At 2 ranks one-shot is said to
            # win always, and goes as far as its pads do.
            push, one_shot, two_shot = 64 * KIB // size, 2 * MIB // size, 8 * MIB
        push_blocks = max(min(push // shapes.PUSH_BLOCK_BYTES, self.spin_blocks), 1)
        one_shot = min(one_shot, self.spin_blocks * shapes.TILE_BYTES)
        return Limits(push_blocks * shapes.PUSH_BLOCK_BYTES, one_shot, two_shot)

    @cached_property
    def _sharers(self) -> Counter[bytes]:
        return Counter(seat.gpu for seat in self.seats)

    def meet(self, captured: bool) -> tuple[Meet, str]:
        size = len(self.seats)
        if len(self.groups) == 1:
            if captured and size > 1:
                return Meet.SPIN, "the ranks are threads, and a replay runs no host code"
            return Meet.EVENTS, "the ranks are threads of one process, and may share a stream"
        gates = all(Capability.GATES in seat.capabilities for seat in self.seats)
        if len(self.groups) < size:
            if not gates:
                raise UnsupportedError(
                    "ranks that are threads of several processes need streams that wait at gates"
                )
            return Meet.GATES, "some ranks are threads of one process"
        if len(self._sharers) == size:
            return Meet.SPIN, "each rank has a GPU of its own"
        sharing = [seat for seat in self.seats if self._sharers[seat.gpu] > 1]
        if all(Capability.CONCURRENT_PROCESSES in seat.capabilities for seat in sharing):
            return Meet.SPIN, "the ranks share a GPU under MPS"
        if not gates:
            return Meet.SPIN, "the device has no gates, though time slices make spinning slow"
        return Meet.GATES, "processes that share a GPU without MPS are time-sliced"

    def route(self, collective: Collective, nbytes: int, captured: bool) -> Route:
        """`nbytes` is the length of all the call's transfers together."""
        meet, reason = self.meet(captured)
        if meet is not Meet.SPIN or nbytes > self.limits.two_shot:
            return Route(meet, Algorithm.MOVE, reason)
        if collective is not Collective.ALL_REDUCE:
            # One launch must hold all of a rank's moves.
            fits = collective is not Collective.ALL_TO_ALL or len(self.seats) <= shapes.MAX_MOVES
            return Route(meet, Algorithm.TWO_SHOT if fits else Algorithm.MOVE, reason)
        if nbytes <= self.limits.push:
            return Route(meet, Algorithm.PUSH, reason)
        if nbytes <= self.limits.one_shot:
            return Route(meet, Algorithm.ONE_SHOT, reason)
        return Route(meet, Algorithm.TWO_SHOT, reason)

    def blocks(self, algorithm: Algorithm, nbytes: int) -> int:
        """The grid for a message. For a kernel that spins it is the same on every rank."""
        if algorithm is Algorithm.PUSH:
            return max(-(-nbytes // shapes.PUSH_BLOCK_BYTES), 1)
        if algorithm is Algorithm.ONE_SHOT:
            return min(-(-nbytes // (shapes.THREADS * shapes.PACK_BYTES)), self.spin_blocks)
        tiles = max(-(-nbytes // shapes.TILE_BYTES), 1)
        return min(tiles, self.spin_blocks if algorithm is Algorithm.TWO_SHOT else 1 << 16)

    def meeting_blocks(self, nbytes: int) -> int:
        """The grid of a move whose last block meets the peers. Each block ends with a fence, so
        there are only as many as fill the rank's share of its GPU. A long move gains 1 to 3 %
        from a second wave, which evens out the first's ends."""
        share = min(2 * seat.multiprocessors // self._sharers[seat.gpu] for seat in self.seats)
        tiles = self.blocks(Algorithm.MOVE, nbytes)
        return min(tiles, max(share, 1) * (2 if tiles >= 8 * share else 1))
