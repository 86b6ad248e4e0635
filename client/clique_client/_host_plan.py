"""How calls run on the host: a pure function of what all ranks share."""

from dataclasses import dataclass

from clique_proto.layout import INLINE_BYTES

KIB = 1024


@dataclass(frozen=True)
class HostPlan:
    size: int
    one_shot_bytes: int  # up to here every rank reads everything, in one step
    slice_bytes: int  # above, a rank combines this much in each step
    spins: int

    @property
    def arena_bytes_per_rank(self) -> int:
        return 2 * self.size * self.slice_bytes

    def explain(self, nbytes: int) -> str:
        if nbytes <= self.one_shot_bytes:
            where = "beside its flag" if nbytes <= INLINE_BYTES else "in shared memory"
            return f"one-shot with the data {where}, because it is at most {self.one_shot_bytes} B"
        return (
            f"two-shot in chunks of {self.size * self.slice_bytes} B through shared memory, "
            f"because it is over {self.one_shot_bytes} B"
        )


def plan_host(size: int, cores: int, threads: bool) -> HostPlan:
    """`cores` is how many the ranks may use between them; `threads`, whether any share a GIL."""
    crowded = size > cores
    # A chunk and its copies should stay in a core's L2 cache. Crowded ranks pay a context switch
    # for each step, and take fewer, longer ones.
    chunk_bytes = 1024 * KIB if crowded else 256 * KIB
    slice_bytes = max(chunk_bytes // size // (4 * KIB) * 4 * KIB, 32 * KIB)
    one_shot_bytes = max((128 if crowded else 32) * KIB // size, INLINE_BYTES)
    # A spinning rank keeps its core and the GIL, either of which a peer may be waiting for.
    return HostPlan(size, one_shot_bytes, slice_bytes, 0 if crowded or threads else 256)
