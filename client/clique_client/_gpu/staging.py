"""Room for arrays that peers cannot reach: those of messages, and those of collectives that do not
fit the workspace's staging."""

import contextlib
import os
import threading
import time
import weakref
from dataclasses import dataclass, field

from clique_client._gpu import frees
from clique_client._gpu.export import Kind, Memory
from clique_client._gpu.exports import Exports
from clique_client._gpu.pinning import pin_shared
from clique_client._runtime.base import DeviceError, Runtime
from clique_client._runtime.host import sealed_memfd

_PAGE = 2 << 20
_IDLE_SECONDS = 10
_LEASE_GRAIN = 256


@dataclass(eq=False)
class _Buffer:
    address: int
    nbytes: int
    on_host: bool
    is_overflow: bool  # it was wanted on the GPU
    lifetime: frees.Lifetime
    leases: "weakref.WeakSet[Lease]" = field(default_factory=weakref.WeakSet)

    def first_gap(self, nbytes: int) -> int | None:
        start = 0
        for offset, length in sorted((each.offset, each.nbytes) for each in self.leases):
            if offset - start >= nbytes:
                break
            start = offset + length
        return start if start + nbytes <= self.nbytes else None


@dataclass(eq=False)
class Lease:
    """Part of a buffer, for as long as any message holds this."""

    buffer: _Buffer
    offset: int
    nbytes: int
    place: tuple[int, int, int, bool]  # for `P2pQueue::declare`
    passed_to: int = 0  # the queue sets it to the id of a stream in whose order it is free again


class _Buffers:
    """A buffer goes when none has been needed for a while, and no call or graph holds it."""

    def __init__(self, runtime: Runtime, exports: Exports) -> None:
        self._runtime = runtime
        self._exports = exports
        self._buffers = weakref.WeakSet[_Buffer]()
        self._kept: list[_Buffer] = []
        self._used = 0.0
        self._listing, self._leasing = threading.Lock(), threading.Lock()

    def nbytes(self, on_host: bool) -> int:
        return sum(each.nbytes for each in self._alive() if each.on_host == on_host)

    def _alive(self) -> list[_Buffer]:
        with self._listing:
            return list(self._buffers)

    def sweep(self) -> None:
        if time.monotonic() - self._used > _IDLE_SECONDS:
            self.close()

    def close(self) -> None:
        self._kept = []

    def _allocate(self, nbytes: int, on_host: bool) -> _Buffer:
        nbytes = -(-nbytes // _PAGE) * _PAGE
        with contextlib.ExitStack() as cleanup:
            address = 0
            if not on_host:
                with contextlib.suppress(DeviceError):  # with no room, host memory will do
                    address = self._on_device(nbytes, cleanup)
            is_overflow, on_host = not (address or on_host), not address
            address = address or self._on_host(nbytes, cleanup)
            cleanup.callback(self._exports.retire_at, address)
            lifetime = frees.Lifetime(self._runtime, cleanup.pop_all())
        with self._listing:
            self._buffers.add(buffer := _Buffer(address, nbytes, on_host, is_overflow, lifetime))
        return buffer

    def _on_device(self, nbytes: int, cleanup: contextlib.ExitStack) -> int:
        runtime = self._runtime
        if self._exports.uses_ipc:
            cleanup.callback(runtime.free, address := runtime.allocate(nbytes))
            return address
        cleanup.callback(os.close, fd := runtime.allocate_shareable(nbytes))
        cleanup.callback(runtime.unreserve, address := runtime.reserve(nbytes), nbytes)
        runtime.map(address, nbytes, fd)
        cleanup.callback(runtime.unmap, address, nbytes)
        return self._describe(Kind.GPU_DESCRIPTORS, address, nbytes, fd)

    def _on_host(self, nbytes: int, cleanup: contextlib.ExitStack) -> int:
        cleanup.callback(os.close, fd := sealed_memfd(nbytes))
        address = pin_shared(self._runtime, fd, nbytes, cleanup)
        return self._describe(Kind.HOST_DESCRIPTOR, address, nbytes, fd)

    def _describe(self, kind: Kind, address: int, nbytes: int, fd: int) -> int:
        buffers = [self._runtime.buffer_id(address)]
        self._exports.staging[address] = Memory(
            kind, address, nbytes, buffers, descriptor_of=lambda _: os.dup(fd)
        )
        return address


class Staging(_Buffers):
    """One buffer serves all collectives, since each runs after the one before."""

    def take(self, nbytes: int, on_host: bool) -> tuple[int, object]:
        """Its address, and what keeps it."""
        self._used = time.monotonic()
        buffer = max(self._alive(), key=lambda each: each.nbytes, default=None)
        if buffer is None or buffer.nbytes < nbytes:
            buffer = self._allocate(max(nbytes, buffer.nbytes * 3 // 2 if buffer else 0), on_host)
        self._kept = [buffer]
        return buffer.address, buffer


class MessageStaging(_Buffers):
    """Messages are in no order, so each has room of its own. That is free again at once on a stream
    that waits for the message, so a host that runs ahead needs no more."""

    def lease(self, nbytes: int, on_host: bool, stream_id: int) -> Lease:
        """`stream_id` is 0 in a capture."""
        nbytes = -(-nbytes // _LEASE_GRAIN) * _LEASE_GRAIN
        with self._leasing:
            self._used = time.monotonic()
            # Those on the GPU first, and then those that a full GPU has left on the host.
            usable = (each for each in self._alive() if each.on_host == on_host or each.is_overflow)
            buffers = sorted(usable, key=lambda each: each.on_host)
            for lease in (each for buffer in buffers for each in buffer.leases):
                if stream_id and lease.passed_to == stream_id and lease.nbytes >= nbytes:
                    lease.passed_to = 0
                    return lease
            buffer = next((each for each in buffers if each.first_gap(nbytes) is not None), None)
            # They grow by half, so that few are needed: each takes a row of the export table.
            buffer = buffer or self._allocate(
                max(nbytes, sum(each.nbytes for each in buffers) // 2), on_host
            )
            self._kept = [*{*self._kept, buffer}]
            offset, by_descriptor = (
                buffer.first_gap(nbytes),
                buffer.address in self._exports.staging,
            )
            assert offset is not None
            place = (buffer.address, buffer.nbytes, offset, by_descriptor)
            buffer.leases.add(lease := Lease(buffer, offset, nbytes, place))
            return lease
