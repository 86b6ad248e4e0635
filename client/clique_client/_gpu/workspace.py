"""Each rank's flags, inboxes and staging, which all ranks map side by side."""

import contextlib
import ctypes
import functools

from clique_client._bootstrap.session import Session
from clique_client._bootstrap.side_by_side import map_side_by_side
from clique_client._gpu.pinning import pin
from clique_client._gpu.plan import MIB, Placement
from clique_client._runtime.base import Runtime
from clique_client._runtime.host import address_of
from clique_kernels import shapes
from clique_proto.layout import MAX_RANKS

_DEVICE_STAGING_BYTES = 32 * MIB
_HOST_STAGING_BYTES = 4 * MIB
_PAGE = 2 * MIB


class Workspaces:
    """In GPU memory; or, if any rank cannot reach any other's, in host memory on all ranks."""

    def __init__(self, session: Session, runtime: Runtime, placement: Placement) -> None:
        self._session = session
        self._runtime = runtime
        self._cleanup = contextlib.ExitStack()
        signals = shapes.WORKSPACE_BYTES + shapes.inbox_bytes(placement.push_blocks, session.size)
        self._signal_bytes = -(-signals // _PAGE) * _PAGE
        self.base = self.stride = self.staging_bytes = 0
        self.fallback: str | None = None  # why they are in host memory

    def create(self, objection: str | None) -> None:
        """Part of the clique's first GPU call. `close` undoes as much as was done. `objection` is
        this rank's reason, if it has one, against using peers' GPU memory."""
        stream = self._runtime.create_stream()
        try:
            self.fallback = (
                self._session.first_complaint(objection)
                or self._map_device_memory(stream)
                or self._probe(stream)
            )
            if self.fallback:
                self._cleanup.close()
                self._map_host_memory(stream)
        finally:
            self._runtime.destroy_stream(stream)

    def staging(self, rank: int) -> int:
        return self.base + rank * self.stride + self._signal_bytes

    def close(self) -> None:
        self._cleanup.close()

    def _map_device_memory(self, stream: int) -> str | None:
        self.staging_bytes = _DEVICE_STAGING_BYTES
        self.stride = self._signal_bytes + self.staging_bytes
        clear = functools.partial(self._clear, stream)
        base = map_side_by_side(self._session, self._runtime, self.stride, self._cleanup, clear)
        if isinstance(base, str):
            return base
        self.base = base
        return None

    def _map_host_memory(self, stream: int) -> None:
        session = self._session
        self.staging_bytes = _HOST_STAGING_BYTES
        self.stride = self._signal_bytes + self.staging_bytes
        memory = session.share_memory(session.size * self.stride)
        self._cleanup.callback(memory.close)
        self.base = pin(self._runtime, address_of(memory), len(memory), self._cleanup)
        self._clear(stream, self.base)
        session.exchange(b"")

    def _clear(self, stream: int, base: int) -> None:
        own = base + self._session.rank * self.stride
        self._runtime.fill(own, 0, self._signal_bytes // 4, stream)
        self._runtime.fill(own, self._session.first_count % 2**32, shapes.EPOCHS_BYTES // 4, stream)
        self._runtime.synchronize_stream(stream)

    def _probe(self, stream: int) -> str | None:
        """A driver may grant peer access that does not work. So a kernel writes a word into every
        workspace and reads it back, and each owner checks that all the words have come."""
        runtime, rank, size = self._runtime, self._session.rank, self._session.size
        kernels = runtime.common_kernels()
        received = self.base + rank * self.stride + shapes.PROBE_OFFSET
        echoed = received + 4 * MAX_RANKS
        column = self.base + shapes.PROBE_OFFSET + 4 * rank
        axes = [(size, self.stride), (4, 1)]
        runtime.fill(self.staging(rank), rank + 1, size, stream)
        kernels.strided(column, axes, 0, 4 * size, self.staging(rank), True, stream)
        kernels.strided(column, axes, 0, 4 * size, echoed, False, stream)
        runtime.synchronize_stream(stream)
        self._session.exchange(b"")
        words = (ctypes.c_uint32 * (2 * MAX_RANKS))()
        runtime.copy(ctypes.addressof(words), received, ctypes.sizeof(words), stream)
        wrong = [p for p in range(size) if (words[p], words[MAX_RANKS + p]) != (p + 1, rank + 1)]
        complaint = f"peer access to rank {wrong[0]} does not work" if wrong else None
        return self._session.first_complaint(complaint)
