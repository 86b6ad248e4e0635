"""A rank's mappings of its peers' allocations."""

import contextlib
import ctypes
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from clique_client._gpu.counters import GpuCounters
from clique_client._runtime.base import DeviceError, Runtime
from clique_kernels._host import Directory, Member
from clique_proto import layout


@dataclass(eq=False)
class Mapping:
    """Open for as long as anybody holds it: a cache, a queued call or a live graph."""

    buffer: int
    base: int


# All the cliques of a process share its mappings, by device and handle.
_open: weakref.WeakValueDictionary[tuple[int, bytes], Mapping] = weakref.WeakValueDictionary()
_unused: defaultdict[int, deque[tuple[int, GpuCounters]]] = defaultdict(deque)


class Imports:
    """Mirrors the peers' export tables, and so has their bound and their order of eviction."""

    def __init__(
        self,
        runtime: Runtime,
        member: Member,
        tables: Sequence["ctypes.Array[layout.Export]"],
        directory: Directory,
        counters: GpuCounters,
    ) -> None:
        self._directory = directory
        self._runtime = runtime
        self._member = member
        self._tables = tables
        self._counters = counters
        self._mappings: dict[tuple[int, int], Mapping] = {}
        self._unused = _unused[runtime.device]

    def find(self, peer: int, row: int, buffer: int, own_base: int) -> Mapping | None:
        """The mapping of a row that the peer has declared, or None if it cannot be opened.
        `own_base` is its address if the peer is a thread of this process, on another GPU."""
        mapping = self._mappings.get((peer, row))
        if mapping and mapping.buffer == buffer:
            return mapping
        del mapping
        self.drop_retired()
        handle = bytes(self._tables[peer][row].handle)
        mapping = _open.get((self._runtime.device, handle))
        if not (mapping and mapping.buffer == buffer) and not (
            mapping := self._reach(buffer, own_base) if own_base else self._map(buffer, handle)
        ):
            return None
        self._mappings[peer, row] = mapping
        return mapping

    def drop_retired(self) -> None:
        for (peer, row), mapping in list(self._mappings.items()):
            gone = self._member.state(peer) >= layout.State.LEFT
            if gone or self._tables[peer][row].buffer != mapping.buffer:
                self._directory.clear()
                del self._mappings[peer, row]

    def close_unused(self) -> None:
        """This may wait for the GPU, so calls leave it to the reclaimer. It needs no lock."""
        with contextlib.suppress(IndexError):
            while True:
                base, counters = self._unused.popleft()
                self._runtime.close_handle(base)
                counters.imports_closed += 1

    def close(self) -> None:
        self._directory.clear()
        self._mappings.clear()
        self.close_unused()

    def _reach(self, buffer: int, base: int) -> Mapping | None:
        try:
            return Mapping(buffer, self._runtime.reach_own(base))
        except DeviceError:
            return None

    def _map(self, buffer: int, handle: bytes) -> Mapping | None:
        try:
            base = self._runtime.open_handle(handle)
        except DeviceError:
            self.close_unused()  # a mapping of freed memory may be in the way
            try:
                base = self._runtime.open_handle(handle)
            except DeviceError:
                return None
        mapping = _open[self._runtime.device, handle] = Mapping(buffer, base)
        weakref.finalize(mapping, self._unused.append, (base, self._counters)).atexit = False
        self._counters.imports_opened += 1
        return mapping
