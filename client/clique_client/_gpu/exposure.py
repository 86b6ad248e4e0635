"""Lets the ranks that do a call's work reach the other ranks' arrays."""

import struct
import threading
from collections.abc import Sequence

from clique_client._arrays import View
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Export, Exports
from clique_client._gpu.imports import Imports, Mapping
from clique_client._gpu.plan import Placement
from clique_client._runtime.cuda import CudaRuntime
from clique_client._session import Session
from clique_proto.layout import RankBlock, rank_offset

# For each array: its address for its owner (0 if it is staged), its row in the owner's table, its
# offset in that allocation, and whether the row is new.
_DECLARATION = struct.Struct("QQi?3x")
_STAGED = _DECLARATION.pack(0, 0, 0, False)
_Declaration = tuple[int, int, int, bool]


class Exposure:
    def __init__(
        self,
        session: Session,
        runtime: CudaRuntime,
        placement: Placement,
        counters: GpuCounters,
        stage_all: bool,
    ) -> None:
        self._session = session
        self._runtime = runtime
        self._stage_all = stage_all
        self._own_group = next(set(group) for group in placement.groups if session.rank in group)
        self._needs_handles = len(placement.groups) > 1
        tables = [
            RankBlock.from_buffer(session.control, rank_offset(rank)).exports
            for rank in range(session.size)
        ]
        self._lock = threading.Lock()
        self.exports = Exports(runtime, tables[session.rank], counters)
        self._imports = Imports(runtime, session.member, tables, counters)

    def trade(self, views: Sequence[View | None], works: bool, held: list[object]) -> list[int]:
        """Declare this rank's arrays, and learn where everybody's are: `len(views)` addresses for
        each rank in turn, 0 for an array that its owner stages. A rank that does no work cannot
        use the addresses. What must outlive the call is added to `held`."""
        new: list[Export] = []
        with self._lock:
            message = self._declare_all(views, new, held)
        declared: list[_Declaration] = list(
            _DECLARATION.iter_unpack(self._session.member.exchange(message))
        )
        if any(is_new for *_, is_new in declared):
            declared = self._open_new(declared, len(views), works, new)
        addresses = [address for address, *_ in declared]
        if works and self._needs_handles:
            for index, (address, offset, row, _) in enumerate(declared):
                if address and (rank := index // len(views)) not in self._own_group:
                    held.append(mapping := self._mapping(rank, row))
                    addresses[index] = mapping.base + offset
        return addresses

    def why_staged(self, view: View) -> str | None:
        if self._stage_all:
            return "peers cannot reach each other's GPU memory"
        if view.strides is not None:
            return "it is not contiguous"
        if self._needs_handles and not self._runtime.export(view.address):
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

    def _declare_all(
        self, views: Sequence[View | None], new: list[Export], held: list[object]
    ) -> bytes:
        parts: list[bytes] = []
        for index, view in enumerate(views):
            repeated = index and view is views[index - 1]
            parts.append(parts[-1] if repeated else self._declare(view, new, held))
        return b"".join(parts)

    def _declare(self, view: View | None, new: list[Export], held: list[object]) -> bytes:
        if view is None or view.strides is not None or not view.nbytes or self._stage_all:
            return _STAGED
        if not self._needs_handles:
            return _DECLARATION.pack(view.address, 0, 0, False)
        export, is_new = self.exports.find(view.address)
        if export is None:
            return _STAGED
        held.append(export.use())
        if is_new:
            new.append(export)
        return _DECLARATION.pack(
            view.address, view.address - export.base, export.row, export in new
        )

    def _open_new(
        self, declared: list[_Declaration], per_rank: int, works: bool, new: list[Export]
    ) -> list[_Declaration]:
        """If any rank cannot open any new handle, they are all staged, now and from now on."""
        rows = {(i // per_rank, row) for i, (_, _, row, is_new) in enumerate(declared) if is_new}
        with self._lock:
            opened = not works or all(
                self._imports.open(rank, row) for rank, row in rows if rank not in self._own_group
            )
        if all(self._session.member.exchange(bytes([opened]))):
            return declared
        for export in new:
            export.usable = False
        return [(0, 0, 0, False) if declaration[-1] else declaration for declaration in declared]

    def _mapping(self, rank: int, row: int) -> Mapping:
        try:
            return self._imports[rank, row]
        except KeyError:
            # The janitor has dropped it, because its owner has gone in the middle of the call.
            self._session.check()
            raise
