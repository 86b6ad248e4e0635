"""A rank's table of IPC handles for the allocations that its arrays are in."""

import ctypes
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field

from clique_client._gpu.counters import GpuCounters
from clique_client._runtime.base import Runtime
from clique_kernels._host import Directory
from clique_proto import layout


class _Use:
    """While anybody holds one, its export is not evicted."""


@dataclass(eq=False)
class Export:
    buffer: int
    base: int
    row: int
    is_new: bool = True
    usable: bool = True  # false once a peer has failed to open it
    uses: "weakref.WeakSet[_Use]" = field(default_factory=weakref.WeakSet)

    def use(self) -> object:
        self.uses.add(token := _Use())
        return token


class Exports:
    """Bounded, least recently used first. The key is the driver's buffer id, never the address:
    a freed address comes back, and its old handle would then name the old memory."""

    def __init__(
        self,
        runtime: Runtime,
        table: "ctypes.Array[layout.Export]",
        directory: Directory,
        counters: GpuCounters,
    ) -> None:
        self._directory = directory
        self._runtime = runtime
        self._table = table
        self._counters = counters
        self._entries: OrderedDict[int, Export] = OrderedDict()
        self._free_rows = list(range(len(table)))

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, address: int) -> Export | None:
        """The export, if the memory can have one and there is room for it."""
        buffer = self._runtime.buffer_id(address)
        if export := self._entries.get(buffer):
            self._entries.move_to_end(buffer)
            self._counters.export_hits += 1
            return export if export.usable else None
        found = self._runtime.export(address) if buffer else None
        if not found:
            return None
        self._counters.export_misses += 1
        self.retire_freed()  # peers must close a freed allocation before they open its successor
        if not self._make_room():
            return None
        base, handle = found
        export = self._entries[buffer] = Export(buffer, base, self._free_rows.pop())
        row = self._table[export.row]
        row.handle[:] = handle
        row.buffer = buffer
        return export

    def announce(self, buffer: int, opened: bool) -> None:
        """Every rank that works has tried to open it."""
        if (export := self._entries.get(buffer)) and export.is_new:
            export.is_new, export.usable = False, opened

    def retire_freed(self) -> None:
        """Peers see the empty rows and close their mappings, which keep the memory alive."""
        for export in list(self._entries.values()):
            if self._runtime.buffer_id(export.base) != export.buffer:
                self._retire(export)

    def close(self) -> None:
        for export in list(self._entries.values()):
            self._retire(export)

    def _make_room(self) -> bool:
        if not self._free_rows:
            for buffer in filter(self._entries.__contains__, self._directory.exports_by_use()):
                self._entries.move_to_end(buffer)
            self._directory.clear()
            if idle := next((export for export in self._entries.values() if not export.uses), None):
                self._retire(idle)
        return bool(self._free_rows)

    def _retire(self, export: Export) -> None:
        self._directory.clear()
        del self._entries[export.buffer]
        self._table[export.row].buffer = 0
        self._free_rows.append(export.row)
