"""All the ways in which a rank's GPU memory gets to its peers, and theirs to it."""

import contextlib
import struct
import threading
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._bootstrap.lease import Check
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.symmetric_heap import SymmetricHeap
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Exports
from clique_client._gpu.imports import Imports
from clique_client._gpu.pinning import pin
from clique_client._gpu.staging import MessageStaging, Staging
from clique_client._runtime.base import Runtime
from clique_client._shm.plan import ipc_bytes_per_rank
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
        self.tables = IpcTables(address, session.rank, session.size)
        self.exports = Exports(session, runtime, self.tables, counters, sweep_calls)
        self.imports = Imports(session, runtime, self.tables)
        self.staging = Staging(runtime, self.exports)
        self.message_staging = MessageStaging(runtime, self.exports)
        self.directory = self.exports.directory
        self.regions: dict[int, object] = {}  # what keeps each mapped
        self._session = session
        self._heap = heap
        self._runtime = runtime
        self._address, self._on_device = address, 0
        self._pinned = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._kept_for_messages: list[object] = []

    def answers(self) -> int:
        """The device's address for the tables."""
        with self._lock:
            nbytes = self._session.size * ipc_bytes_per_rank(self._session.size)
            self._on_device = self._on_device or pin(
                self._runtime, self._address, nbytes, self._pinned
            )
            return self._on_device

    def add_region(self, region: int, base: int, stride: int, keep: object) -> None:
        """Part of a call, as is dropping it."""
        bases = self._session.exchange(_ADDRESS.pack(base))
        self.directory.add_region(region, [_ADDRESS.unpack(each)[0] for each in bases], stride)
        self.regions[region] = keep

    def drop_region(self, region: int, has_messages: bool) -> object:
        """Returns what keeps it mapped, if some rank's graph may still use it. With a message that
        a peer has yet to launch, it stays mapped to the end."""
        keep, captured = self.regions.pop(region), self.directory.drop_region(region)
        uses = self._session.exchange(bytes([captured, has_messages]))
        if any(messages for _, messages in uses):
            self._kept_for_messages.append(keep)
        return keep if any(graphs for graphs, _ in uses) else None

    def staging_bytes(self, on_host: bool) -> int:
        return self.staging.nbytes(on_host) + self.message_staging.nbytes(on_host)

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
        self.message_staging.sweep()

    def close(self) -> None:
        self.exports.close()
        self.imports.close()
        self.staging.close()
        self.message_staging.close()
        self.regions.clear()
        self._kept_for_messages.clear()
        self._pinned.close()
