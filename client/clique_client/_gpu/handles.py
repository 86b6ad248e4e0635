"""How one rank tells another where an array is, and how the other gets an address for it."""

import struct
import threading
from typing import NamedTuple

from clique_client._arrays import View
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Export, Exports
from clique_client._gpu.imports import Imports
from clique_client._runtime.base import Capability, Runtime
from clique_client._session import Session
from clique_client._symmetric import SymmetricHeap
from clique_kernels._host import Directory
from clique_proto.layout import RankBlock, rank_offset

DECLARATION = struct.Struct("QQQi?3x")
SYMMETRIC = -1
PLAIN = -2


class Declaration(NamedTuple):
    address: int = 0  # for its owner; 0 if the owner must stage it
    offset: int = 0  # in its allocation
    key: int = 0  # the allocation's buffer id, or its region's id
    row: int = PLAIN  # in the owner's export table; or it is SYMMETRIC, or only a PLAIN address
    is_new: bool = False  # no collective has had the ranks open it yet


class Handles:
    def __init__(
        self, session: Session, runtime: Runtime, heap: SymmetricHeap, counters: GpuCounters
    ) -> None:
        self._rank = session.rank
        self._runtime = runtime
        self._heap = heap
        tables = [
            RankBlock.from_buffer(session.control, rank_offset(rank)).exports
            for rank in range(session.size)
        ]
        self._lock = threading.Lock()
        self._exporting = Capability.HANDLES in runtime.capabilities
        self.directory = Directory()
        self.exports = Exports(runtime, tables[session.rank], self.directory, counters)
        self._imports = Imports(runtime, session.member, tables, self.directory, counters)

    def declare(
        self, view: View, across: bool, held: list[object]
    ) -> tuple[Declaration, Export | None]:
        """`across` is whether a rank in another context will read it. Adds to `held` what must
        outlive the call."""
        if view.strides is not None or not view.nbytes:
            return Declaration(), None
        if self._heap.regions and (region := self._heap.find(view)):
            own = region.base + self._rank * region.stride
            self.directory.add_own(region.id, SYMMETRIC, own, region.stride, region.owner)
            return Declaration(view.address, view.address - own, region.id, SYMMETRIC), None
        if not across:
            return Declaration(view.address), None
        with self._lock:
            export = self.exports.find(view.address) if self._exporting else None
            if export is None:
                return Declaration(), None
            held.append(use := export.use())
            if not export.is_new:
                self.directory.add_own(export.buffer, export.row, export.base, 0, use)
        offset = view.address - export.base
        return Declaration(view.address, offset, export.buffer, export.row, export.is_new), export

    def reach(self, owner: int, declared: Declaration, held: list[object]) -> int:
        """This rank's address for an array in another context, or 0 if there can be none."""
        if declared.row == SYMMETRIC and (region := self._heap.regions.get(declared.key)):
            held.append(region.owner)
            theirs = region.base + owner * region.stride
            self.directory.add_peers(owner, region.id, SYMMETRIC, theirs, region.owner)
            return theirs + declared.offset
        if declared.row < 0 or not self._exporting:
            return 0
        with self._lock:
            mapping = self._imports.find(owner, declared.row, declared.key)
            if mapping:
                self.directory.add_peers(owner, declared.key, declared.row, mapping.base, mapping)
        held.append(mapping)
        return mapping.base + declared.offset if mapping else 0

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
