"""Opens and evicts the IPC handles that the extension's `Directory` looks up."""

import threading

from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.symmetric_heap import SymmetricHeap
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Exports
from clique_client._gpu.imports import Imports, Mapping
from clique_client._runtime.base import Capability, Runtime
from clique_kernels._host import Directory
from clique_proto.layout import RankBlock, rank_offset


class Handles:
    def __init__(
        self, session: Session, runtime: Runtime, heap: SymmetricHeap, counters: GpuCounters
    ) -> None:
        self._rank, self._processes = session.rank, session.processes
        self._runtime = runtime
        self._heap = heap
        tables = [
            RankBlock.from_buffer(session.control, rank_offset(rank)).exports
            for rank in range(session.size)
        ]
        self._lock = threading.Lock()
        self._exporting = Capability.HANDLES in runtime.capabilities
        self.directory = Directory(runtime.native(), session.rank)
        self.exports = Exports(runtime, tables[session.rank], self.directory, counters)
        self._imports = Imports(runtime, session.member, tables, self.directory, counters)

    def export(self, address: int) -> tuple[int, int, bool, object] | None:
        """The allocation's base and row, whether peers have yet to open it, and what keeps it in
        the table. None if it must be staged."""
        with self._lock:
            export = self.exports.find(address) if self._exporting else None
            return (export.base, export.row, export.is_new, export.use()) if export else None

    def announce(self, buffer: int, opened: bool) -> None:
        with self._lock:
            self.exports.announce(buffer, opened)

    def open(self, owner: int, row: int, buffer: int, base: int) -> Mapping | None:
        """`base` is the allocation's address for its owner."""
        own_base = base if self._processes[owner] == self._processes[self._rank] else 0
        with self._lock:
            return self._imports.find(owner, row, buffer, own_base) if self._exporting else None

    def why_staged(self, view: View, across: bool) -> str | None:
        if view.strides is not None:
            return "it is not contiguous"
        if not across or self._heap.find(view):
            return None
        if not (self._exporting and self._runtime.export(view.address)):
            return "its memory cannot be exported"
        return None

    def sweep(self) -> None:
        with self._lock:
            self.exports.retire_freed()
            self._imports.drop_retired()
        self._imports.close_unused()

    def close(self) -> None:
        self.exports.close()
        self._imports.close()
