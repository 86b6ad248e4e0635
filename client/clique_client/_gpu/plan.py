"""How calls run on the GPU: pure functions of what all ranks share."""

import enum
from collections import Counter
from dataclasses import astuple, dataclass
from functools import cached_property

from clique_client._core.errors import UnsupportedError
from clique_client._runtime.base import Capability
from clique_kernels import shapes
from clique_kernels._host import GpuPlan
from clique_proto.layout import Collective

KIB = 1 << 10
MIB = 1 << 20
# The most staging that an all-reduce, a reduce or a broadcast needs. Each further round costs two
# barriers, which is about 1 % of its time.
ROUND_BYTES = 256 * MIB
# Between GPUs the link is the limit, and a larger grid would only keep the job's own kernels from
# overlapping. This is vLLM's figure for NVLink, and was not measured here.
LINK_BLOCKS = 36
_PUSH_BLOCK_BYTES = 2 * KIB
_CLUSTER_BLOCKS = 8  # the most that every GPU with clusters allows
_INBOXES_BYTES = 3776 * KIB  # with the rest of the workspace, three pages of the GPU's


class Barrier(enum.Enum):
    SPIN = "kernels spin"
    GATES = "streams wait at gates and rank 0 works for all"
    EVENTS = "ranks meet on the host and rank 0 works for all"


class Algorithm(enum.Enum):
    """In the order of `gpu/gpu_plan.h`."""

    PUSH = "push"
    ONE_SHOT = "one-shot"
    TWO_SHOT = "two-shot"
    MOVE = "two-shot between two barriers"


@dataclass(frozen=True)
class GpuInfo:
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
    fused: int  # a push and a norm in one kernel


@dataclass(frozen=True)
class Placement:
    gpus: tuple[GpuInfo, ...]

    @cached_property
    def groups(self) -> list[list[int]]:
        """The ranks of each CUDA context: they can use each other's pointers and events."""
        groups: dict[tuple[int, bytes], list[int]] = {}
        for rank, info in enumerate(self.gpus):
            groups.setdefault((info.process, info.gpu), []).append(rank)
        return list(groups.values())

    @cached_property
    def one_gpu(self) -> bool:
        return len(self._sharers) == 1

    @cached_property
    def spin_blocks(self) -> int:
        """The largest grid that may spin. All ranks' together leave half of a GPU free, for the
        kernels that a late rank has to run before it can arrive."""
        share = min(info.multiprocessors // (2 * self._sharers[info.gpu]) for info in self.gpus)
        return max(min(share, shapes.MAX_BLOCKS if self.one_gpu else LINK_BLOCKS), 1)

    @cached_property
    def push_blocks(self) -> int:
        room = _INBOXES_BYTES // max(shapes.inbox_bytes(1, len(self.gpus)), 1)
        return max(min(room, self.spin_blocks), 1)

    @cached_property
    def limits(self) -> Limits:
        size = len(self.gpus)
        if self.one_gpu:
            # Timed against other choices on an H200 under MPS, in a graph.
            push, one_shot, two_shot, fused = (
                2 * MIB // size**2,
                MIB // size,
                4 * MIB,
                2 * MIB // size,
            )
        else:
            # Published crossovers for NVLink, not measured here. At 2 ranks one-shot is said to
            # win always, and goes as far as its pads do.
            push, one_shot, two_shot, fused = (
                128 * KIB // size,
                2 * MIB // size,
                8 * MIB,
                2 * MIB // size,
            )
        push = min(push, self.push_blocks * shapes.MOST_THREADS * shapes.PACK_BYTES)
        return Limits(push, min(one_shot, self.spin_blocks * shapes.TILE_BYTES), two_shot, fused)

    @cached_property
    def _sharers(self) -> Counter[bytes]:
        return Counter(info.gpu for info in self.gpus)

    def barrier(self, captured: bool) -> tuple[Barrier, str]:
        size = len(self.gpus)
        gates = all(Capability.GATES in info.capabilities for info in self.gpus)
        if len(self.groups) < size and not gates:
            raise UnsupportedError("ranks that are threads need streams that wait at gates")
        if len(self.groups) == 1 and gates:
            if captured and size > 1:
                return Barrier.SPIN, "the ranks are threads, and a replay runs no host code"
            return Barrier.EVENTS, "the ranks are threads of one process, and may share a stream"
        if len(self.groups) < size:
            return Barrier.GATES, "some ranks are threads of one process"
        if len(self._sharers) == size:
            return Barrier.SPIN, "each rank has a GPU of its own"
        sharing = [info for info in self.gpus if self._sharers[info.gpu] > 1]
        if all(Capability.CONCURRENT_PROCESSES in info.capabilities for info in sharing):
            return Barrier.SPIN, "the ranks share a GPU under MPS"
        if not gates:
            return Barrier.SPIN, "the device has no gates, though time slices make spinning slow"
        return Barrier.GATES, "processes that share a GPU without MPS are time-sliced"

    @cached_property
    def table(self) -> GpuPlan:
        """For the extension, which looks up every call in it."""
        eager, captured = (self.barrier(captured)[0] is Barrier.SPIN for captured in (False, True))
        # Each block of a move that meets the peers ends with a fence, so there are only as many as
        # fill the rank's share of its GPU. A long move gains 1 to 3 % from a second wave, which
        # evens out the first's ends.
        share = max(min(2 * s.multiprocessors // self._sharers[s.gpu] for s in self.gpus), 1)
        moves = (share, 2 * share) if self.one_gpu else (min(share, LINK_BLOCKS),) * 2
        has_clusters = all(Capability.DEPENDENT_LAUNCH in each.capabilities for each in self.gpus)
        cluster = _CLUSTER_BLOCKS if has_clusters else 1
        masks = {rank: sum(1 << peer for peer in group) for group in self.groups for rank in group}
        return GpuPlan(
            (eager, captured),
            astuple(self.limits),
            (self.push_blocks, _PUSH_BLOCK_BYTES, cluster, self.spin_blocks, *moves),
            [masks[rank] for rank in range(len(self.gpus))],
        )

    def algorithm(self, collective: Collective, nbytes: int) -> Algorithm:
        """Of an eager call whose transfers together have this length."""
        return list(Algorithm)[self.table.algorithm(collective, nbytes, False)]
