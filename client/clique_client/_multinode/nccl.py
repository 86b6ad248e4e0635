"""NCCL as a mover of bytes between GPUs.

It is called through CuPy, not through torch's ProcessGroupNCCL, whose watchdog ends the process
when a peer dies.
"""

import threading
from typing import Any

import torch

from clique_client._core.threads import Task, in_a_thread
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.gloo import Link, Parts

_ID_BYTES = 128
_ENTERED_SECONDS = 1.0  # a call that takes longer is waiting for a peer, until it is aborted
_CLOSING_SECONDS = 5.0


def load() -> Any:
    """CuPy's module, or None if there is no NCCL."""
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, AttributeError, RuntimeError):
        return None
    return nccl


class Nccl:
    def __init__(
        self, device: Any, link: Link, agreement: Agreement, detector: FailureDetector
    ) -> None:
        """Part of a call."""
        self._nccl = nccl = load()
        self._device = device
        self._link = link
        self._detector = detector
        self._lock = threading.Lock()
        self._ended: Task[None] | None = None
        name = agreement.share(nccl.get_unique_id() if link.rank == 0 else bytes(_ID_BYTES))[0]

        def connect() -> None:
            torch.cuda.set_device(device)
            self._comm = nccl.NcclCommunicator(link.size, name, link.rank)

        # Nothing can interrupt it, and it waits for ever for a rank that has died.
        in_a_thread(connect, "clique-nccl").result(detector.check)
        detector.on_halt.append(self._end)

    def exchange(self, sends: Parts, receives: Parts, stream: int) -> None:
        nccl = self._nccl
        with self._lock:
            if not self._detector.halted:
                nccl.groupStart()
                try:
                    for start, parts in ((self._comm.recv, receives), (self._comm.send, sends)):
                        for peer, part in parts:
                            if len(part):
                                start(part.data_ptr(), part.nbytes, nccl.NCCL_UINT8, peer, stream)
                finally:
                    nccl.groupEnd()
        self._link.bytes_sent += sum(part.nbytes for _, part in sends)

    def close(self) -> None:
        self._end().wait(_CLOSING_SECONDS)

    def _end(self) -> Task[None]:
        """Aborting also ends the kernels that wait for a peer."""

        def end() -> None:
            torch.cuda.set_device(self._device)
            if self._lock.acquire(timeout=_ENTERED_SECONDS):
                self._lock.release()
            (self._comm.abort if self._detector.failing else self._comm.destroy)()

        self._ended = self._ended or in_a_thread(end, "clique-nccl")
        return self._ended
