"""A rank's mappings of its peers' allocations."""

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from clique_client._gpu.counters import GpuCounters
from clique_client._runtime.cuda import CudaRuntime, DeviceError
from clique_kernels._host import Member
from clique_proto import layout


@dataclass(eq=False)
class Mapping:
    """Open for as long as anybody holds it: the cache, a queued call or a live graph."""

    buffer: int
    base: int


class Imports:
    """Mirrors the peers' export tables, and so has their bound and their order of eviction."""

    def __init__(
        self,
        runtime: CudaRuntime,
        member: Member,
        tables: Sequence["ctypes.Array[layout.Export]"],
        counters: GpuCounters,
    ) -> None:
        self._runtime = runtime
        self._member = member
        self._tables = tables
        self._counters = counters
        self._mappings: dict[tuple[int, int], Mapping] = {}
        self._unused: deque[int] = deque()

    def __getitem__(self, peer_and_row: tuple[int, int]) -> Mapping:
        return self._mappings[peer_and_row]

    def open(self, peer: int, row: int) -> bool:
        """Map a row that the peer has just filled. Returns whether that was possible."""
        self.drop_retired()
        export = self._tables[peer][row]
        try:
            base = self._runtime.open_handle(bytes(export.handle))
        except DeviceError:
            self.close_unused()  # a mapping of freed memory may be in the way
            try:
                base = self._runtime.open_handle(bytes(export.handle))
            except DeviceError:
                return False
        mapping = self._mappings[peer, row] = Mapping(export.buffer, base)
        weakref.finalize(mapping, self._unused.append, base).atexit = False
        self._counters.imports_opened += 1
        return True

    def drop_retired(self) -> None:
        for (peer, row), mapping in list(self._mappings.items()):
            gone = self._member.state(peer) >= layout.State.LEFT
            if gone or self._tables[peer][row].buffer != mapping.buffer:
                del self._mappings[peer, row]

    def close_unused(self) -> None:
        """This may wait for the GPU, so calls leave it to the janitor. It needs no lock."""
        while True:
            try:
                base = self._unused.popleft()
            except IndexError:
                return
            self._runtime.close_handle(base)
            self._counters.imports_closed += 1

    def close(self) -> None:
        self._mappings.clear()
        self.close_unused()
