"""Room for arrays that peers cannot reach and that do not fit the workspace's staging."""

import contextlib
import os
import time
import weakref
from dataclasses import dataclass

from clique_client._gpu import frees
from clique_client._gpu.export import Kind, Memory
from clique_client._gpu.exports import Exports
from clique_client._gpu.imports import pin_shared
from clique_client._runtime.base import DeviceError, Runtime
from clique_client._runtime.host import sealed_memfd

_PAGE = 2 << 20
_IDLE_SECONDS = 10


@dataclass(eq=False)
class _Buffer:
    address: int
    nbytes: int
    on_host: bool
    lifetime: frees.Lifetime


class Staging:
    """One buffer serves all calls, since each runs after the one before. It grows when a call needs
    more, and goes when no call has needed it for a while and no graph holds it."""

    def __init__(self, runtime: Runtime, exports: Exports) -> None:
        self._runtime = runtime
        self._exports = exports
        self._buffers = weakref.WeakSet[_Buffer]()
        self._kept: _Buffer | None = None
        self._used = 0.0

    def nbytes(self, on_host: bool) -> int:
        return sum(each.nbytes for each in tuple(self._buffers) if each.on_host == on_host)

    def take(self, nbytes: int, on_host: bool) -> tuple[int, object]:
        """Its address, and what keeps it."""
        self._used = time.monotonic()
        buffer = self._kept or max(self._buffers, key=lambda each: each.nbytes, default=None)
        if buffer is None or buffer.nbytes < nbytes:
            wanted = max(nbytes, buffer.nbytes * 3 // 2 if buffer else 0)
            self._buffers.add(buffer := self._allocate(-(-wanted // _PAGE) * _PAGE, on_host))
        self._kept = buffer
        return buffer.address, buffer

    def sweep(self) -> None:
        if time.monotonic() - self._used > _IDLE_SECONDS:
            self._kept = None

    def close(self) -> None:
        self._kept = None

    def _allocate(self, nbytes: int, on_host: bool) -> _Buffer:
        with contextlib.ExitStack() as cleanup:
            address = 0
            if not on_host:
                with contextlib.suppress(DeviceError):  # with no room, host memory will do
                    address = self._on_device(nbytes, cleanup)
            on_host = not address
            address = address or self._on_host(nbytes, cleanup)
            cleanup.callback(self._exports.retire_at, address)
            return _Buffer(
                address, nbytes, on_host, frees.Lifetime(self._runtime, cleanup.pop_all())
            )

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
