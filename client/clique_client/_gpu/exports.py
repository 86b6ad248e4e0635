"""A rank's table of exports, in which the extension's `Directory` looks up arrays."""

import contextlib
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from clique_client._arrays import View
from clique_client._bootstrap.lease import Check
from clique_client._bootstrap.session import Session
from clique_client._core.errors import CliqueError
from clique_client._gpu import small_allocations
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.export import Export, Kind, Memory, Use
from clique_client._runtime.base import Runtime
from clique_kernels import shapes
from clique_kernels._host import Directory, IpcTables

_OPEN_DESCRIPTORS = 32  # that wait to be passed. Each takes a call 0.1 ms to make
_MAPPING_SECONDS = 0.1  # that a capture gives the peers' threads
_UNMAPPING_SECONDS = 0.1
# A peer's mapping keeps memory alive after its owner has freed it. An allocator that is short of
# memory frees its cache and tries again at once. So mappings may outlive their tensors for this
# share of the GPU's memory only.
_ORPHANS_SHARE = 1 / 8


class Exports:
    """Bounded, least recently used first."""

    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        tables: IpcTables,
        counters: GpuCounters,
        sweep_calls: Callable[[], bool],
    ) -> None:
        """`sweep_calls` lets go of what finished calls use, and says whether all have finished."""
        self.directory = Directory(runtime.native(), tables)
        self.staging: dict[int, Memory] = {}  # by address, where it has a descriptor
        self.uses_ipc = True
        self._session = session
        self._lease = session.membership.lease
        self._runtime = runtime
        self._tables = tables
        self._counters = counters
        self._sweep_calls = sweep_calls
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, Export] = OrderedDict()  # by name
        self._free_rows = deque(range(shapes.EXPORT_ROWS))
        self._staging_rows = deque(range(shapes.EXPORT_ROWS, shapes.ALL_EXPORT_ROWS))
        self._closing: dict[int, Export] = {}  # retired small allocations, by row
        self._passing: list[Export] = []  # that have descriptors to pass, or to withdraw

    def __len__(self) -> int:
        return len(self._entries)

    def find(
        self, address: int, nbytes: int, importers: int, array: Any, captured: bool
    ) -> tuple[int, int, int, int, list[int], Use] | None:
        """An entry for `gpu/directory.cpp`, or None if the array must be staged. Staging itself
        comes with no array.

        Kernels wait for an IPC handle to be opened. Descriptors need the daemon and the peers'
        GILs, so an array that has those is staged until they have been mapped.
        """
        with self._lock:
            export = self._look_up(address, nbytes, importers, array)
            if export is None:
                return None
            memory, use = export.memory, export.use()
            if array is None:
                export.make_descriptors(1)
                if export.has_descriptors_to_pass():
                    export.pass_descriptors(self._tables, self._lease, self._session.check)
            elif export.lacks_descriptors():
                self._start_passing(export)
        if captured and not export.has_been_waited_for:
            # Or else every replay would look for the peers' answers, or be staged.
            export.has_been_waited_for = True
            _wait_until(lambda: export.is_mapped(self._tables), _MAPPING_SECONDS)
        lacks = -1 in export.pieces_mapped(self._tables)
        lacks |= memory.kind is not Kind.IPC and not export.is_mapped(self._tables)
        if lacks and array is not None:
            return None
        return export.name, export.importers, memory.base, memory.piece_bytes, memory.buffers, use

    def why_staged(self, view: View) -> str | None:
        """Of a contiguous array that ranks in other contexts work on."""
        if not Memory.around(self._runtime, view.address, view.nbytes, self.uses_ipc):
            return "its memory cannot be exported"
        return None

    def stop_using_ipc(self) -> None:
        with self._lock:
            self.uses_ipc = False
            for export in self._entries.values():
                export.is_usable &= export.memory.kind is not Kind.IPC
            self.directory.clear()

    def pass_descriptors(self, check: Check) -> None:
        """For the reclaimer. It waits for the daemon, so calls must be able to go on meanwhile."""
        for export in list(self._passing):
            try:
                if export.is_usable and export.name in self._entries:
                    export.pass_descriptors(self._tables, self._lease, check)
            except (CliqueError, OSError):
                return  # until the daemon answers again, or there are descriptors to spare
            with self._lock:
                if not (export.has_descriptors_to_pass() and export.name in self._entries):
                    export.withdraw_descriptors(self._lease)
                    export.descriptors.clear()
                    self._passing.remove(export)

    def sweep(self) -> None:
        with self._lock:
            self._retire_freed()
            self._cap_orphans()
            self._note_closed()

    def retire_at(self, base: int) -> None:
        with self._lock:
            self.staging.pop(base, None)
            for export in [each for each in self._entries.values() if each.memory.base == base]:
                self._retire(export)

    def close(self) -> None:
        with self._lock:
            for export in list(self._entries.values()):
                self._retire(export)
            for export in self._passing:
                export.withdraw_descriptors(self._lease)
                export.descriptors.clear()
            self._note_closed()

    def _look_up(self, address: int, nbytes: int, importers: int, array: Any) -> Export | None:
        for export in reversed(self._entries.values()):
            memory = export.memory
            if not memory.covers(address, nbytes) or not self._is_whole(memory):
                continue
            lacking, held = export.lacks_descriptors(), memory.pieces_under(address, nbytes)
            if lacking and not (lacking[0] in held and lacking[-1] in held):
                continue
            if not importers & ~export.importers:
                self._entries.move_to_end(export.name)
                self._counters.export_hits += 1
                return export if export.is_usable else None
            importers |= export.importers
        found = self.staging.get(address) or Memory.around(
            self._runtime, address, nbytes, self.uses_ipc
        )
        self._note_closed()
        if not found or small_allocations.is_blocked(found):
            return None
        self._counters.export_misses += 1
        rows = self._staging_rows if array is None else self._free_rows
        if not rows:
            self._make_room(array is None)
        if not rows:
            return None
        row, shape = rows.popleft(), (found.base, len(found.buffers), found.piece_bytes)
        name = self._tables.publish(row, found.kind, array is None, importers, *shape, found.handle)
        export = self._entries[name] = Export(found, row, name, importers)
        self._closing.pop(row, None)  # the answers to it will be overwritten
        small_allocations.count(export, 1)
        if hasattr(array, "untyped_storage"):
            on_death = (weakref.ref(self), weakref.ref(export), os.getpid())
            # It goes with the export, and is then never called.
            export.storage = weakref.ref(
                array.untyped_storage(), partial(Exports._orphan, *on_death)
            )
        return export

    def _start_passing(self, export: Export) -> None:
        waiting = sum(len(each.descriptors) for each in self._passing)
        export.make_descriptors(_OPEN_DESCRIPTORS - waiting)
        if export not in self._passing:
            self._passing.append(export)
        self._tables.wake_reclaimers(1 << self._session.rank)

    def _note_closed(self) -> None:
        for export in list(self._closing.values()):
            if not export.is_mapped_anywhere(self._tables):
                small_allocations.count(self._closing.pop(export.row), -1)

    def _is_whole(self, memory: Memory) -> bool:
        return memory.pieces_left(self._runtime) == len(memory.buffers)

    def _retire_freed(self) -> None:
        """Peers then close their mappings, which keep the memory alive."""
        for export in list(self._entries.values()):
            left = export.memory.pieces_left(self._runtime)
            if left < len(export.memory.buffers):
                self.directory.clear()
                if not (left and export.uses):
                    self._retire(export)

    def _idle(self) -> list[Export]:
        """Least recently used first."""
        for name in filter(self._entries.__contains__, self.directory.exports_by_use()):
            self._entries.move_to_end(name)
        self.directory.clear()
        return [export for export in self._entries.values() if not export.uses]

    def _make_room(self, for_staging: bool) -> None:
        for export in self._idle():
            if (export.row >= shapes.EXPORT_ROWS) == for_staging:
                return self._retire(export)

    def _excess_of_orphans(self) -> float:
        orphans = (each for each in tuple(self._entries.values()) if each.is_orphan)
        allowed = _ORPHANS_SHARE * self._runtime.memory_bytes
        return sum(each.memory.nbytes for each in orphans) - allowed

    def _cap_orphans(self) -> list[Export]:
        retired = []
        excess = self._excess_of_orphans()
        for export in self._idle() if excess > 0 else ():
            if export.is_orphan and excess > 0:
                excess -= export.memory.nbytes
                retired.append(export)
                self._retire(export)
        return retired

    @staticmethod
    def _orphan(
        table: "weakref.ref[Exports]", orphan: "weakref.ref[Export]", pid: int, _: object
    ) -> None:
        """In whichever thread drops the tensor, perhaps in the middle of a method of this class."""
        self, export = table(), orphan()
        if self is None or export is None or os.getpid() != pid:
            return
        export.is_orphan = True
        if self._excess_of_orphans() <= 0:
            return
        with contextlib.suppress(CliqueError), self._runtime.selected():
            is_at_rest = self._sweep_calls()
            if not self._lock.acquire(blocking=False):
                return
            try:
                retired = self._cap_orphans()
            finally:
                self._lock.release()
            # Peers can close a mapping at once only if their GPUs have finished too.
            for each in retired if is_at_rest else ():
                self._tables.wake_reclaimers(each.importers)
            _wait_until(
                lambda: not any(each.is_mapped_anywhere(self._tables) for each in retired),
                _UNMAPPING_SECONDS * is_at_rest,
            )

    def _retire(self, export: Export) -> None:
        self.directory.clear()
        del self._entries[export.name]
        self._tables.withdraw(export.name)
        (self._free_rows if export.row < shapes.EXPORT_ROWS else self._staging_rows).append(
            export.row
        )
        if small_allocations.is_small(export.memory):
            self._closing[export.row] = export
        if export not in self._passing:
            export.withdraw_descriptors(self._lease)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(1e-4)
