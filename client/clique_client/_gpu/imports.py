"""A rank's mappings of its peers' memory: what `gpu/importer.h` leaves to the reclaimer."""

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

from clique_client._bootstrap.lease import Check
from clique_client._bootstrap.session import Session
from clique_client._core.errors import DaemonError
from clique_client._gpu.export import HANDLES, PIECES_A_TURN, Kind
from clique_client._gpu.pinning import pin_shared
from clique_client._runtime.base import DeviceError, Runtime
from clique_kernels._host import Importer, IpcTables


class Offer(NamedTuple):
    """A peer's export whose descriptors have not all been mapped."""

    owner: int
    name: int
    kind: int
    is_awaited: bool  # by kernels
    pieces: int
    piece_bytes: int
    offered: int
    handles: bytes


@dataclass
class _Mapping:
    base: int = 0
    pieces: int = 0
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Imports:
    """They mirror the peers' exports, and so have their bound and their order of eviction. An owner
    keeps an export for as long as its own calls use it, and these end after the peers' work."""

    def __init__(self, session: Session, runtime: Runtime, tables: IpcTables) -> None:
        self.closed = 0
        self._lease = session.membership.lease
        self._runtime = runtime
        self._importer = Importer(runtime.native(), session.member, tables, session.own_process)
        self._mappings: dict[tuple[int, int], _Mapping] = {}  # of descriptors, by owner and name
        self._mapped = 0
        self._withdrawn: list[tuple[int, int, int]] = []

    @property
    def opened(self) -> int:
        return self._importer.opened + self._mapped

    def is_awaited(self) -> bool:
        return any(Offer(*each).is_awaited for each in self._importer.pending())

    def map_descriptors(self, check: Check) -> None:
        offers = map(Offer._make, self._importer.pending())
        for offer in sorted(offers, key=lambda each: not each.is_awaited):
            try:
                self._map(offer, check)
            except DeviceError:
                self._importer.answer(offer.owner, offer.name, 0, 0)
            except (DaemonError, OSError):
                continue  # until the daemon has the descriptors again, or there is room for one

    def can_close_any(self) -> bool:
        self._withdrawn += self._importer.take_withdrawn()
        return bool(self._withdrawn)

    def close_withdrawn(self) -> None:
        """It waits for the GPU."""
        unused, self._withdrawn = self._withdrawn, []
        if any(each[:2] in self._mappings for each in unused):
            with contextlib.suppress(DeviceError):
                self._runtime.drain()  # an unmap does not wait by itself
        for owner, name, opened in unused:
            if mapping := self._mappings.pop((owner, name), None):
                mapping.cleanup.close()
            elif opened:
                self._runtime.close_handle(opened)
            self.closed += bool(mapping or opened)
            self._importer.forget(owner, name)

    def stop(self) -> None:
        self._importer.stop()

    def close(self) -> None:
        self.stop()
        if self.can_close_any():
            self.close_withdrawn()

    def _map(self, offer: Offer, check: Check) -> None:
        runtime, length = self._runtime, offer.piece_bytes
        if (mapping := self._mappings.get(offer[:2])) is None:
            mapping = self._mappings[offer[:2]] = _Mapping()
            self._mapped += 1
        if mapping.pieces == offer.offered:
            return
        for piece in range(mapping.pieces, offer.offered):
            handle = HANDLES.unpack(offer.handles)[piece % PIECES_A_TURN]
            with contextlib.closing(self._lease.fetch(handle, 0, check)) as descriptor:
                if offer.kind == Kind.HOST_DESCRIPTOR:
                    mapping.base = pin_shared(runtime, descriptor.fd, length, mapping.cleanup)
                else:
                    if not mapping.base:
                        whole = offer.pieces * length
                        mapping.base = runtime.reserve(whole)
                        mapping.cleanup.callback(runtime.unreserve, mapping.base, whole)
                    runtime.map(mapping.base + piece * length, length, descriptor.fd)
                    mapping.cleanup.callback(runtime.unmap, mapping.base + piece * length, length)
            mapping.pieces += 1
        is_whole = mapping.pieces == offer.pieces
        self._importer.answer(offer.owner, offer.name, mapping.base * is_whole, mapping.pieces)
