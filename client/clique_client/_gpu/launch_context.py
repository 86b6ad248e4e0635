"""What a call that brings its own kernels may use while it queues them."""

import ctypes
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clique_client._arrays import View
from clique_client._arrays.blank import blank, is_tensor
from clique_client._bootstrap.session import Session
from clique_client._calls import codec_options
from clique_client._gpu.markers import follow_producer
from clique_client._runtime.base import Runtime
from clique_kernels import shapes
from clique_kernels._host import GpuQueue

if TYPE_CHECKING:
    from clique_client._gpu.workspace import Workspaces
    from clique_kernels.launch import DeviceComm, Kernels


@dataclass(slots=True)
class LaunchContext:
    session: Session
    runtime: Runtime
    spaces: "Workspaces"
    queue: GpuQueue
    spins: bool  # or else rank 0 alone works between `enter` and `leave`
    kernels: "Kernels"
    comm: "DeviceComm"
    stream: int
    captured: bool
    held: list[object]  # what must outlive the call
    _copies: list[View] = field(default_factory=list)  # and what must last until it is queued

    def log(self) -> None:
        """Before the first launch: lets peers compare the call with theirs."""
        self.queue.log()

    def launch(self, name: str, blocks: int, argument: bytes) -> None:
        self.kernels.launch(name, blocks, self.comm, argument, self.stream)

    def enter(self) -> None:
        self.queue.enter(self.stream)

    def leave(self) -> None:
        self.queue.leave(self.stream)

    def barrier(self) -> None:
        """Kernels queued after this see what any rank's kernels before it have written."""
        self.enter()
        if not self.spins:
            self.leave()

    def use(self, view: View, *, large: bool = False) -> None:
        """Order the call after whoever writes an array that only this rank's kernels touch.

        Holding a `large` one for every queued call could fill the GPU. On its library's current
        stream it is left to that library, which frees it in stream order.
        """
        follow_producer(self.runtime, self.stream, None if self.captured else view.producer)
        # Of the libraries, only torch keeps a graph's memory for it.
        ordered = large and (is_tensor(view) if self.captured else view.maker is not None)
        if not (ordered and view.current_stream(self.runtime.device) == self.stream):
            self.held.append(view.owner)

    def contiguous(self, view: View) -> int:
        """The address of the array, or of a copy of it without strides."""
        if view.strides is None:
            return view.address
        copy = blank(view, view.shape, view.dtype)
        self.use(copy, large=True)
        self.copy(view, 0, view.nbytes, copy.address, False)
        self._copies.append(copy)
        return copy.address

    def copy(self, view: View, start: int, nbytes: int, packed: int, unpack: bool) -> None:
        self.runtime.common_kernels().strided(
            view.address, view.axes(), start, nbytes, packed, unpack, self.stream
        )


def read_tally(runtime: Runtime, workspace: int) -> codec_options.Counts:
    """What this rank's kernels have encoded so far. It does not wait for queued ones."""
    words = (ctypes.c_uint64 * 3)()
    with runtime.selected():
        stream = runtime.create_stream()
        try:
            tally = workspace + shapes.TALLY_OFFSET
            runtime.copy(ctypes.addressof(words), tally, ctypes.sizeof(words), stream)
        finally:
            runtime.destroy_stream(stream)
    before, groups, cast = words
    return codec_options.Counts(
        before + groups * codec_options.META_BYTES - cast * codec_options.SAVED_BYTES, groups, cast
    )
