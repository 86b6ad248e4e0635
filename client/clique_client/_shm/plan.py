"""How calls run on the host: a pure function of what all ranks share."""

import ctypes
from dataclasses import dataclass

from clique_kernels._host import RING_HEADER_BYTES, ipc_table_bytes
from clique_proto.layout import INLINE_BYTES, Collective, P2pTable

KIB = 1024
_PAGE = 64 * KIB  # the largest in use; GPUs pin whole pages
P2P_TABLE_BYTES = -(-ctypes.sizeof(P2pTable) // _PAGE) * _PAGE
# Reading a peer's array pins its pages. Below this length NumPy asks for no huge pages, and 8 ranks
# that read 1 MiB take up to a fifth longer than with copies.
DIRECT_BYTES = 4096 * KIB


@dataclass(frozen=True)
class HostPlan:
    size: int
    one_shot_bytes: int  # up to here every rank reads everything, in one step
    slice_bytes: int  # above, a rank combines this much in each step
    ring_bytes: int  # of each ordered pair of ranks, for send and recv
    spins: int
    unreadable: str | None  # why the ranks cannot read each other's own arrays

    @property
    def arena_bytes_per_rank(self) -> int:
        """The arena has all the boxes, all the rings, and the tables of GPU messages and of GPU
        exports. Only what is used takes memory."""
        return self._box_and_ring_bytes + P2P_TABLE_BYTES + ipc_bytes_per_rank(self.size)

    @property
    def tables_offset(self) -> int:
        return self.size * self._box_and_ring_bytes

    @property
    def _box_and_ring_bytes(self) -> int:
        used = self.size * (2 * self.slice_bytes + RING_HEADER_BYTES + self.ring_bytes)
        return -(-used // _PAGE) * _PAGE

    def explain(self, collective: Collective, nbytes: int, symmetric: bool) -> str:
        chunks = f"in chunks of up to {self.size * self.slice_bytes} B through shared memory"
        if collective in (Collective.SEND, Collective.RECV):
            return f"streamed through a ring of {self.ring_bytes} B that the two ranks share"
        if collective is Collective.SCATTER:
            if nbytes >= DIRECT_BYTES and not self.unreadable:
                return f"peers read the root's own array, because it has {DIRECT_BYTES} B or more"
            reason = self.unreadable or f"the array is under {DIRECT_BYTES} B"
            return f"the root copies each piece, {chunks}, because {reason}"
        if collective not in (Collective.ALL_REDUCE, Collective.ALL_REDUCE_NORM, Collective.REDUCE):
            return f"each piece goes straight to the ranks that want it, {chunks}"
        if symmetric and nbytes > INLINE_BYTES:
            return "two-shot on the array itself, because it is in symmetric memory"
        if nbytes <= self.one_shot_bytes:
            where = "beside its flag" if nbytes <= INLINE_BYTES else "in shared memory"
            return f"one-shot with the data {where}, because it is at most {self.one_shot_bytes} B"
        if collective is Collective.REDUCE and self.size <= 2:
            return f"combined by the root, {chunks}, because it has one peer at most"
        return f"two-shot {chunks}, because it is over {self.one_shot_bytes} B"


def ipc_bytes_per_rank(size: int) -> int:
    return -(-ipc_table_bytes(size) // _PAGE) * _PAGE


def plan_host(size: int, cores: int, threads: bool, unreadable: str | None) -> HostPlan:
    """`cores` is how many the ranks may use between them; `threads`, whether any share a GIL."""
    crowded = size > cores
    # A chunk and its copies should stay in a core's L2 cache. Crowded ranks pay a context switch
    # for each step, and take fewer, longer ones.
    chunk_bytes = 1024 * KIB if crowded else 256 * KIB
    slice_bytes = max(chunk_bytes // size // (4 * KIB) * 4 * KIB, 32 * KIB)
    # Where each rank has a core, two-shot wins early, unless there is one peer to read from.
    few_steps = 128 * KIB // size if crowded else 16 * KIB if size <= 2 else 0
    one_shot_bytes = max(few_steps, INLINE_BYTES)
    ring_bytes = min(2048 // size, 512) * KIB
    # A spinning rank keeps its core and the GIL, either of which a peer may be waiting for.
    spins = 0 if crowded or threads else 256
    return HostPlan(size, one_shot_bytes, slice_bytes, ring_bytes, spins, unreadable)
