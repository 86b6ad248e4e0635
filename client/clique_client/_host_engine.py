"""Runs calls on host arrays."""

import functools
import operator
import os

import numpy as np

from clique_client._calls import Call
from clique_client._host_plan import plan_host
from clique_client._session import Session
from clique_proto import layout
from clique_proto.layout import Collective

_CORE_MASK_BYTES = 256


class HostEngine:
    def __init__(self, session: Session) -> None:
        """Part of the clique's first call."""
        self._member = session.member
        threads = len(set(session.processes)) < session.size
        self.plan = plan = plan_host(session.size, _count_cores(session), threads)
        arena = session.share_memory(session.size * plan.arena_bytes_per_rank)
        self._member.configure(arena, plan.one_shot_bytes, plan.slice_bytes, plan.spins)
        self.shared_bytes = plan.arena_bytes_per_rank + len(session.control) // session.size

    def run(self, number: int, call: Call) -> None:
        member = self._member
        member.begin(
            number,
            call.collective,
            layout.Device.CPU,
            call.dtype,
            call.op,
            call.root,
            False,
            call.count,
            call.digest,
        )
        if call.collective is Collective.BARRIER:
            member.exchange(b"")
            return
        source, target = call.source, call.target
        assert source and target
        if source.strides is None and target.strides is None:
            member.all_reduce(source.address, target.address, source.nbytes)
            return
        packed = np.array(source.numpy(), order="C")
        member.all_reduce(packed.ctypes.data, packed.ctypes.data, source.nbytes)
        target.numpy()[...] = packed


def _count_cores(session: Session) -> int:
    """Launchers bind each rank to cores of its own, so it is the union that counts."""
    mine = sum({1 << core % (8 * _CORE_MASK_BYTES) for core in os.sched_getaffinity(0)})
    masks = session.exchange(mine.to_bytes(_CORE_MASK_BYTES))
    return int(functools.reduce(operator.or_, map(int.from_bytes, masks)).bit_count())
