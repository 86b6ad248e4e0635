"""Some of a rank's GPU memory that it offers to peers, and how its descriptors get to them."""

import enum
import os
import struct
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from clique_client._bootstrap.connection import Descriptor
from clique_client._bootstrap.lease import Check, Lease
from clique_client._runtime.base import DeviceError, Runtime
from clique_kernels._host import LONGEST_EXPORT, IpcTables

# A row has room for this many of the daemon's handles, so longer runs of pieces go in turns.
PIECES_A_TURN = 8
HANDLES = struct.Struct(f"{PIECES_A_TURN}Q")


class Kind(enum.IntEnum):
    """As in `gpu/ipc_tables.h`."""

    IPC = 0
    GPU_DESCRIPTORS = 1  # a run of mappings, as in torch's expandable segments
    HOST_DESCRIPTOR = 2


@dataclass(frozen=True)
class Memory:
    """Pieces of one length, side by side. Each is known by the driver's buffer id and never by its
    address: a freed address comes back, and its old handle would then name the old memory."""

    kind: Kind
    base: int
    piece_bytes: int
    buffers: list[int]
    handle: bytes = bytes(HANDLES.size)
    descriptor_of: Callable[[int], int] = os.dup  # a new one, for the piece at an address

    @classmethod
    def around(cls, runtime: Runtime, address: int, nbytes: int, ipc: bool) -> "Memory | None":
        """None if there is no way to share it."""
        if ipc and (allocation := runtime.export(address)):
            base, length, handle = allocation
            found = cls(Kind.IPC, base, length, [runtime.buffer_id(base)], handle)
        elif first := runtime.piece_at(address):
            base, length = first
            starts = range(base, address + nbytes, length)
            if any(runtime.piece_at(start) != (start, length) for start in starts[1:]):
                return None
            buffers = list(map(runtime.buffer_id, starts))
            found = cls(
                Kind.GPU_DESCRIPTORS, base, length, buffers, descriptor_of=runtime.descriptor_of
            )
        else:
            return None
        return found if found.nbytes < LONGEST_EXPORT and found.covers(address, nbytes) else None

    @property
    def nbytes(self) -> int:
        return len(self.buffers) * self.piece_bytes

    def covers(self, address: int, nbytes: int) -> bool:
        return self.base <= address <= self.base + self.nbytes - nbytes

    def pieces_under(self, address: int, nbytes: int) -> range:
        start = address - self.base
        return range(start // self.piece_bytes, -(-(start + nbytes) // self.piece_bytes))

    def pieces_left(self, runtime: Runtime) -> int:
        """That have not been freed."""
        starts = range(self.base, self.base + self.nbytes, self.piece_bytes)
        return sum(runtime.buffer_id(at) == id for at, id in zip(starts, self.buffers, strict=True))


class Use:
    """While anybody holds one, its export is not evicted."""


@dataclass(eq=False)
class Export:
    memory: Memory
    row: int
    name: int
    importers: int  # a bit mask
    uses: "weakref.WeakSet[Use]" = field(default_factory=weakref.WeakSet)
    is_usable: bool = True  # by calls that do not use it yet
    storage: object = None  # a weak reference to that of the tensor for which it was made
    is_orphan: bool = False  # that has gone
    has_been_waited_for: bool = False
    offered: int = 0
    descriptors: deque[Descriptor] = field(default_factory=deque)  # of the next pieces
    described: int = 0  # the pieces that are offered, or among those
    handles: list[int] = field(default_factory=list)  # that the daemon is serving

    def use(self) -> Use:
        self.uses.add(token := Use())
        return token

    def pieces_mapped(self, tables: IpcTables) -> list[int]:
        return tables.pieces_mapped(self.name, self.importers, len(self.memory.buffers))

    def is_mapped(self, tables: IpcTables) -> bool:
        return min(self.pieces_mapped(tables)) == len(self.memory.buffers)

    def is_mapped_anywhere(self, tables: IpcTables) -> bool:
        return max(self.pieces_mapped(tables)) > 0

    def has_descriptors_to_pass(self) -> bool:
        return self.is_usable and bool(self.handles or self.descriptors)

    def lacks_descriptors(self) -> range:
        """The pieces that do."""
        return range(self.described, len(self.memory.buffers) * (self.memory.kind is not Kind.IPC))

    def make_descriptors(self, most: int) -> None:
        """Only in a call on an array that lies in these pieces. The driver crashes on a piece that
        an allocator is mapping or unmapping."""
        memory = self.memory
        try:
            for piece in self.lacks_descriptors()[: max(most, 0) * self.is_usable]:
                made = Descriptor(memory.descriptor_of(memory.base + piece * memory.piece_bytes))
                self.descriptors.append(made)
                self.described = piece + 1
        except DeviceError:
            self.is_usable = False

    def pass_descriptors(self, tables: IpcTables, lease: Lease, check: Check) -> None:
        """Offers the next pieces, once all importers have those before."""
        mapped = min(self.pieces_mapped(tables))
        if 0 <= mapped < self.offered:
            return
        self.withdraw_descriptors(lease)
        self.is_usable &= mapped >= 0
        turn = list(self.descriptors.copy())[: PIECES_A_TURN * self.is_usable]
        try:
            self.handles.extend(lease.offer(each, check) for each in turn)
        except BaseException:
            self.withdraw_descriptors(lease)
            raise
        if turn:
            handles = [0] * PIECES_A_TURN
            for handle in self.handles:
                handles[self.offered % PIECES_A_TURN] = handle
                self.offered += 1
                self.descriptors.popleft()
            tables.offer(self.name, self.offered, HANDLES.pack(*handles))

    def withdraw_descriptors(self, lease: Lease) -> None:
        while self.handles:
            lease.withdraw(self.handles.pop())
