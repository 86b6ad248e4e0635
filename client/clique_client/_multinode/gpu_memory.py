"""GPU arrays across nodes. NCCL moves them where it can, and Gloo through the host where not."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from clique_client._arrays import View
from clique_client._calls.call import Call, digest
from clique_client._core.errors import UnsupportedError
from clique_client._gpu.markers import follow_producer
from clique_client._multinode import nccl
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.gloo import Link, Parts
from clique_client._multinode.memory import HostMemory, as_bytes
from clique_client._multinode.node import Node
from clique_client._runtime import cuda_driver
from clique_kernels import shapes
from clique_kernels._host import Halted
from clique_proto.layout import MAX_RANKS, DType, Op

_MOST_BLOCKS = 1 << 16
_MOST_SOURCES = MAX_RANKS


class GpuMemory(HostMemory):
    overlaps = False

    def __init__(
        self, device: int, link: Link, agreement: Agreement, detector: FailureDetector, node: Node
    ) -> None:
        if not torch.cuda.is_available():
            raise UnsupportedError("GPU arrays cross nodes only with a build of torch for CUDA")
        super().__init__(link)
        self.device = torch.device("cuda", device)
        self.carrier: str | None = None  # who moves the bytes and why, once that is decided
        self._agreement = agreement
        self._detector = detector
        self._node = node
        self._runtime = cuda_driver().runtime(device)
        self._stream = torch.cuda.Stream(self.device, priority=-1)
        self.stream = self._stream.cuda_stream
        self._nccl: nccl.Nccl | None = None
        self._words: Tensor | None = None

    def check(self, call: Call, stream: int) -> None:
        """Raises if the call must be refused."""
        with self._runtime.selected():
            if self._runtime.capture(stream):
                raise UnsupportedError("a call across nodes cannot be captured in a graph")

    def mark(self, call: Call, stream: int) -> Callable[[], None]:
        with self._runtime.selected():
            for view in filter(None, (call.source, call.target)):
                follow_producer(self._runtime, stream, view.producer)
            marker = self._runtime.native().mark(stream)

        def wait() -> None:
            marker.hold(self.stream)
            self._stream.synchronize()

        return wait

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            try:
                with self._runtime.selected():
                    yield
            except Exception as error:
                if not (self._node.has_failed() or self._detector.failing):
                    self._detector.crash(error)
                self._detector.running = False
                raise
            finally:  # the arrays must outlive the work, which a failure of the clique ends
                self._stream.synchronize()
            self._finish()

    def prepare(self) -> None:
        if self.carrier:
            return
        # NCCL tells GPUs apart by their host, for which NCCL_HOSTID may stand in.
        gpu = digest(self._runtime.uuid, os.environ.get("NCCL_HOSTID")) >> 1
        gpus = [row[0] for row in self._agreement.share_numbers([gpu if nccl.load() else -1])]
        if -1 in gpus:
            self.carrier = f"Gloo through host memory, because rank {gpus.index(-1)} has no NCCL"
        elif len(set(gpus)) < len(gpus):
            self.carrier = "Gloo through host memory, because NCCL refuses ranks that share a GPU"
        else:
            self._nccl = nccl.Nccl(self.device, self._link, self._agreement, self._detector)
            self.carrier = "NCCL"

    def exchange(self, sends: Parts, receives: Parts) -> None:
        if self._nccl:
            self._finish()
            self._nccl.exchange(sends, receives, self.stream)
            self._finish()
            return
        outgoing = {id(part): part for _, part in sends}  # a part may go to several nodes
        copies = {
            key: _pinned(part).copy_(part, non_blocking=True) for key, part in outgoing.items()
        }
        incoming = [(peer, _pinned(part)) for peer, part in receives]
        self._finish()
        self._link.exchange([(peer, copies[id(part)]) for peer, part in sends], incoming)
        for (_, part), (_, copy) in zip(receives, incoming, strict=True):
            part.copy_(copy, non_blocking=True)

    def expect(self, receives: Parts, is_pipelined: bool) -> Callable[[Parts], Callable[[], None]]:
        def send(sends: Parts) -> Callable[[], None]:
            self.exchange(sends, receives)
            return lambda: None

        return send

    def scratch(self, purpose: str, count: int, dtype: Any) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def combine(self, sources: Sequence[Tensor], target: Tensor, dtype: DType, op: Op) -> None:
        from clique_kernels.launch import DeviceComm

        if self._words is None:  # where the kernel looks whether its clique has failed
            self._words = torch.zeros(shapes.WORDS_BYTES, dtype=torch.uint8, device=self.device)
        comm = DeviceComm(0, self._words.data_ptr(), 0, 0, 1, 0)
        kernels = self._runtime.kernels(dtype, op)
        blocks = min(-(-target.nbytes // shapes.TILE_BYTES), _MOST_BLOCKS)
        addresses = [each.data_ptr() for each in sources]
        while len(addresses) > 1:
            part, stream = addresses[:_MOST_SOURCES], self.stream
            kernels.move(blocks, comm, part, [target.data_ptr()], target.nbytes, stream)
            addresses[:_MOST_SOURCES] = [target.data_ptr()]

    def close(self) -> None:
        if self._nccl:
            self._nccl.close()

    def _finish(self) -> None:
        """A node's failed GPU work leaves anything in its outputs, which must go no further."""
        self._stream.synchronize()
        if self._node.has_failed() or self._detector.halted:
            raise Halted

    def _wrap(self, view: View) -> Tensor:
        return torch.as_tensor(as_bytes(view, "__cuda_array_interface__"), device=self.device)

    def _copy(self, view: View, packed: Tensor, unpack: bool) -> None:
        arguments = (view.address, view.axes(), 0, view.nbytes, packed.data_ptr(), unpack)
        self._runtime.common_kernels().strided(*arguments, self.stream)


def _pinned(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
