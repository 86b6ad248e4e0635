"""Runs calls on host arrays."""

import functools
import operator
import os
import struct

import numpy as np

from clique_client._bootstrap.session import Session
from clique_client._calls.call import Call
from clique_client._core.dtypes import has_gaps
from clique_client._runtime.host import address_of
from clique_client._shm.p2p_progress import P2pOp
from clique_client._shm.plan import DIRECT_BYTES, P2P_TABLE_BYTES, plan_host
from clique_kernels._host import read_process
from clique_proto.layout import ANY_RANK

_CORE_MASK_BYTES = 256
_TOKEN = struct.Struct("QQ16s")  # a pid, an address, and what is there


class HostEngine:
    def __init__(self, session: Session) -> None:
        """Part of the clique's first call."""
        self._member = session.member
        threads = len(set(session.processes)) < session.size
        cores = _count_cores(session) // session.busy_threads
        pids, unreadable = _try_reading_peers(session)
        self.plan = plan = plan_host(session.size, cores, threads, unreadable)
        arena = session.share_memory(session.size * plan.arena_bytes_per_rank)
        self._member.configure(
            arena, plan.one_shot_bytes, plan.slice_bytes, plan.ring_bytes, plan.spins
        )
        if not unreadable:
            self._member.read_directly(DIRECT_BYTES, pids)
        self.p2p_tables = address_of(arena) + plan.tables_offset
        self.ipc_tables = self.p2p_tables + session.size * P2P_TABLE_BYTES
        self.shared_bytes = plan.arena_bytes_per_rank + len(session.control) // session.size

    def run(self, number: int, call: Call) -> None:
        self._member.begin(call.signature(number))
        if call.on_host:
            return call.on_host(number)
        arrays = _Contiguous(call)
        self._member.run(arrays.source, arrays.target, call.sends, call.receives, arrays.scratch)
        arrays.unpack()
        if call.then:
            call.then(0)

    def transfer(self, call: Call) -> None:
        arrays = _Contiguous(call)
        self._member.transfer(call.signature(call.tag), arrays.source or arrays.target, *call.sends)
        arrays.unpack()

    def refusal(self, call: Call) -> P2pOp:
        """Takes the place of a send or recv."""
        yield self._member.post(call.signature(call.tag), 0, 0)

    def p2p_op(self, call: Call) -> P2pOp:
        arrays = _Contiguous(call)
        address = arrays.source or arrays.target
        yield (number := self._member.post(call.signature(call.tag), address, *call.sends))
        arrays.unpack()
        return self._member.take_sender(number) if call.root == ANY_RANK else None


class _Contiguous:
    """The addresses of a call's arrays, or of private copies of those that have strides. A
    target with gaps between its fields has one too."""

    __slots__ = ("_call", "_packed", "_result", "source", "target")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._result = None
        source, target = call.source, call.target
        self.source = source.address if source else 0
        self.target = target.address if target else 0
        if source and source.strides is not None:
            self._packed = np.array(source.numpy(), order="C")
            self.source = self._packed.ctypes.data
        if target and (target.strides is not None or has_gaps(target.dtype)):
            same = target is source and source.strides is not None
            self._result = self._packed if same else np.empty_like(target.numpy(), order="C")
            self.target = self._result.ctypes.data

    @property
    def scratch(self) -> bool:
        return self._result is not None

    def unpack(self) -> None:
        if self._result is not None and self._call.target:
            self._call.target.unpack(self._result)


def _count_cores(session: Session) -> int:
    """Launchers bind each rank to cores of its own, so it is the union that counts."""
    mine = sum({1 << core % (8 * _CORE_MASK_BYTES) for core in os.sched_getaffinity(0)})
    masks = session.exchange(mine.to_bytes(_CORE_MASK_BYTES))
    return int(functools.reduce(operator.or_, map(int.from_bytes, masks)).bit_count())


def _try_reading_peers(session: Session) -> tuple[list[int], str | None]:
    """The ranks' pids, and why they cannot read each other's memory, if so. In another PID
    namespace a peer's pid names a stranger, which lacks its random token."""
    token = np.frombuffer(os.urandom(16), np.uint8)
    own = _TOKEN.pack(os.getpid(), token.ctypes.data, token.tobytes())
    offers = [_TOKEN.unpack(each) for each in session.exchange(own)]
    readable = bytes(read_process(pid, at, len(want)) == want for pid, at, want in offers)
    obstacles = (
        f"rank {reader} may not read the memory of rank {row.index(False)}"
        for reader, row in enumerate(session.exchange(readable))
        if not all(row)
    )
    return [pid for pid, *_ in offers], next(obstacles, None)
