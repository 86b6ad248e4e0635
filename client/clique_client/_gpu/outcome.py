"""What became of a rank's queued GPU calls, in a clique that has failed."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

from clique_client._calls.failure_report import SEQ_BIT
from clique_client._gpu.plan import Barrier
from clique_kernels._host import seq


class Progress(ctypes.Structure):
    """Sequence numbers that a rank's kernels leave in its workspace: see `comm.cuh`."""

    _fields_ = tuple((name, ctypes.c_uint32) for name in ("begun", "abandoned", "completed"))


class InPlace(NamedTuple):
    """The input of a queued call that overwrites it."""

    seq: int
    array: object  # or a weak reference to a tensor's storage
    address: int  # where it was then
    axes: list[tuple[int, int]]  # only with a storage
    in_rounds: bool
    copied_back: bool  # a kernel writes it whatever has happened, as one that copies from staging


@dataclass(frozen=True)
class Outcome:
    """In sequence numbers, of which 0 is none."""

    first_failed: int = 0
    begun: tuple[int, ...] = ()  # each rank's last call that may have written an array
    in_doubt: int = 0  # a call of which a round was done, though there may have been more

    @classmethod
    def read(
        cls, ranks: list[Progress], rank: int, barrier: Barrier, stranded: bool, last: int
    ) -> "Outcome":
        """`stranded`: whether this rank's stream has passed a gate that rank 0 never opened.
        `last` is this rank's latest call: rank 0 may have given up a later one."""
        begun, worker = tuple(each.begun for each in ranks), ranks[0]
        if barrier is Barrier.GATES and worker.begun != worker.completed:
            return cls(worker.begun, begun)
        if ranks[rank].abandoned:
            return cls(ranks[rank].abandoned, begun)
        if barrier is not Barrier.SPIN and _not_after(worker.abandoned, last):
            return cls(worker.abandoned, begun)
        if stranded:
            return cls(seq(worker.completed + 1), begun, worker.completed)
        return cls(0, begun)

    def failed(self, call: int) -> bool:
        return _not_after(self.first_failed, call)

    def tore(self, call: InPlace) -> bool:
        if call.in_rounds and call.seq == self.in_doubt:
            return True
        return self.failed(call.seq) and (call.copied_back or self.has_begun(call.seq))

    def has_begun(self, call: int) -> bool:
        return any(_not_after(call, last) for last in self.begun)


def _not_after(first: int, second: int) -> bool:
    """Sequence numbers wrap."""
    return bool(first and second) and (second - first) % SEQ_BIT < SEQ_BIT // 2
