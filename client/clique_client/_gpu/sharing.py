"""All the ways in which a rank's GPU memory gets to its peers, and theirs to it."""

import struct
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._bootstrap.lease import Check
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.symmetric_heap import SymmetricHeap
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Exports
from clique_client._gpu.imports import Imports
from clique_client._gpu.staging import Staging
from clique_client._runtime.base import Runtime
from clique_kernels._host import IpcTables

_ADDRESS = struct.Struct("Q")


class Sharing:
    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        heap: SymmetricHeap,
        address: int,
        counters: GpuCounters,
        sweep_calls: Callable[[], bool],
    ) -> None:
        """`address` is that of the clique's tables, in host memory."""
        self.address = address
        self.tables = IpcTables(address, session.rank, session.size)
        self.exports = Exports(session, runtime, self.tables, counters, sweep_calls)
        self.imports = Imports(session, runtime, self.tables)
        self.staging = Staging(runtime, self.exports)
        self.directory = self.exports.directory
        self.regions: dict[int, object] = {}  # what keeps each mapped
        self._session = session
        self._heap = heap

    def add_region(self, region: int, base: int, stride: int, keep: object) -> None:
        """Part of a call, as is dropping it."""
        bases = self._session.exchange(_ADDRESS.pack(base))
        self.directory.add_region(region, [_ADDRESS.unpack(each)[0] for each in bases], stride)
        self.regions[region] = keep

    def drop_region(self, region: int) -> object:
        """Returns what keeps it mapped, if some rank's graph may still use it."""
        keep, captured = self.regions.pop(region), self.directory.drop_region(region)
        return keep if b"\1" in self._session.exchange(bytes([captured])) else None

    def why_staged(self, view: View, across: bool) -> str | None:
        if view.strides is not None:
            return "it is not contiguous"
        return self.exports.why_staged(view) if across and not self._heap.find(view) else None

    def pass_descriptors(self, check: Check) -> None:
        self.exports.pass_descriptors(check)
        self.imports.map_descriptors(check)

    def sweep(self) -> None:
        self.exports.sweep()
        self.staging.sweep()

    def close(self) -> None:
        self.exports.close()
        self.imports.close()
        self.staging.close()
        self.regions.clear()
