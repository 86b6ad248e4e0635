"""What the client needs of a device. `docs/runtimes.md` says what a new one must supply.

Streams, events, graphs and addresses are plain integers. Stream 0 is the device's default stream.
"""

import abc
import contextlib
import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clique_client._core.errors import CliqueError, UnsupportedError
from clique_proto.layout import DType, Op

if TYPE_CHECKING:
    from clique_kernels._host import Streams
    from clique_kernels.compiler import Program
    from clique_kernels.launch import Kernels


class DeviceError(CliqueError):
    """A driver call failed."""


class Capability(enum.IntFlag):
    KERNELS = enum.auto()  # load to native
    GATES = enum.auto()  # write_word, wait_for_any_bit
    GRAPHS = enum.auto()  # begin_capture to destroy_graph
    ORDERED_ALLOCATION = enum.auto()  # allocate_async, free_async
    DESCRIPTORS = enum.auto()  # granularity to descriptor_of
    HANDLES = enum.auto()  # buffer_id to close_handle
    DEPENDENT_LAUNCH = enum.auto()  # a kernel can start while the one before it is ending
    CONCURRENT_PROCESSES = enum.auto()  # processes that share the device run at the same time


@dataclass(frozen=True)
class Capture:
    """A graph that a stream is being captured into."""

    id: int
    graph: Any


class Driver(abc.ABC):
    """The devices of one kind."""

    @abc.abstractmethod
    def device_count(self) -> int: ...

    @abc.abstractmethod
    def current_device(self) -> int: ...

    @abc.abstractmethod
    def runtime(self, device: int) -> "Runtime":
        """The same object every time. Raises ValueError if there is no such device."""


class Runtime(abc.ABC):
    """One device. Its methods are called inside `selected()`, from any thread."""

    device: int
    uuid: bytes  # 16 bytes, the same in every process
    multiprocessors: int
    memory_bytes: int
    capabilities: Capability

    @abc.abstractmethod
    def selected(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the thread's device, and then restores the one before."""

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    def drain(self) -> None:
        """Like `synchronize`, but allowed while another thread is capturing a graph."""
        self.synchronize()

    # Streams and events

    @abc.abstractmethod
    def create_stream(self) -> int: ...

    @abc.abstractmethod
    def destroy_stream(self, stream: int) -> None:
        """Does not wait. What is queued still runs."""

    @abc.abstractmethod
    def synchronize_stream(self, stream: int) -> None: ...

    @abc.abstractmethod
    def create_event(self, timed: bool = False) -> int: ...

    @abc.abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abc.abstractmethod
    def record(self, event: int, stream: int) -> None: ...

    @abc.abstractmethod
    def wait(self, stream: int, event: int) -> None:
        """Hold the stream until the event's latest record, as of now, has run."""

    @abc.abstractmethod
    def done(self, event: int) -> bool: ...

    @abc.abstractmethod
    def synchronize_event(self, event: int) -> None: ...

    @abc.abstractmethod
    def elapsed(self, start: int, end: int) -> float:
        """The seconds between two timed events that are done."""

    # Memory

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Aligned to 256 bytes. Raises DeviceError if there is no room."""

    @abc.abstractmethod
    def free(self, address: int) -> None: ...

    @abc.abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Host memory that the device reaches at the same address."""

    @abc.abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abc.abstractmethod
    def pin(self, address: int, nbytes: int) -> int:
        """Let the device reach some host memory. Returns the address that it knows it by."""

    @abc.abstractmethod
    def unpin(self, address: int) -> None: ...

    @abc.abstractmethod
    def copy_async(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """In any direction: the addresses say which."""

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        """After the stream's earlier work. Returns when the bytes have arrived."""
        self.copy_async(target, source, nbytes, stream)
        self.synchronize_stream(stream)

    @abc.abstractmethod
    def fill(self, address: int, value: int, words: int, stream: int) -> None:
        """With a 32-bit value."""

    # The rest is there only with its capability.

    def allocate_async(self, nbytes: int, stream: int) -> int:
        raise self._lacks(Capability.ORDERED_ALLOCATION)

    def free_async(self, address: int, stream: int) -> None:
        raise self._lacks(Capability.ORDERED_ALLOCATION)

    def load(self, program: "Program") -> "Kernels":
        raise self._lacks(Capability.KERNELS)

    def common_kernels(self) -> "Kernels":
        raise self._lacks(Capability.KERNELS)

    def kernels(self, dtype: DType, op: Op) -> "Kernels":
        raise self._lacks(Capability.KERNELS)

    def native(self) -> "Streams":
        """The extension's own way to the driver: see `gpu/device_api.h`."""
        raise self._lacks(Capability.KERNELS)

    def write_word(self, stream: int, address: int, value: int) -> None:
        """Store 32 bits in pinned memory, once the stream's earlier work is visible."""
        raise self._lacks(Capability.GATES)

    def wait_for_any_bit(self, stream: int, address: int) -> None:
        """Hold the stream, and nothing else, while 64 bits of pinned memory are zero."""
        raise self._lacks(Capability.GATES)

    def capture(self, stream: int) -> Capture | None:
        """What the stream is being captured into, by whichever library."""
        return None

    def begin_capture(self, stream: int) -> None:
        raise self._lacks(Capability.GRAPHS)

    def end_capture(self, stream: int) -> int:
        raise self._lacks(Capability.GRAPHS)

    def replay(self, graph: int, stream: int) -> None:
        raise self._lacks(Capability.GRAPHS)

    def wait_in_replays(self, stream: int, event: int) -> None:
        """In a capture: each replay waits here for the record that is latest at its launch."""
        raise self._lacks(Capability.GRAPHS)

    def record_in_replays(self, stream: int, event: int, earlier: object) -> object:
        """In a capture: each replay records the event here, which counts from its launch. The
        result, given as `earlier` later in the capture, moves the record there."""
        raise self._lacks(Capability.GRAPHS)

    def flag_when_destroyed(self, capture: Capture, address: int) -> None:
        """Set a 32-bit host word once the graph is destroyed and its replays have run."""
        raise self._lacks(Capability.GRAPHS)

    def destroy_graph(self, graph: int) -> None:
        raise self._lacks(Capability.GRAPHS)

    def granularity(self) -> int:
        """What the lengths of shareable memory must be multiples of."""
        raise self._lacks(Capability.DESCRIPTORS)

    def allocate_shareable(self, nbytes: int) -> int:
        """A descriptor for new memory, which lives while anybody holds or maps it."""
        raise self._lacks(Capability.DESCRIPTORS)

    def reserve(self, nbytes: int) -> int:
        """Addresses to `map` into."""
        raise self._lacks(Capability.DESCRIPTORS)

    def unreserve(self, address: int, nbytes: int) -> None:
        raise self._lacks(Capability.DESCRIPTORS)

    def map(self, address: int, nbytes: int, fd: int) -> None:
        raise self._lacks(Capability.DESCRIPTORS)

    def unmap(self, address: int, nbytes: int) -> None:
        raise self._lacks(Capability.DESCRIPTORS)

    def piece_at(self, address: int) -> tuple[int, int] | None:
        """The start and length of any library's mapping, if its memory has descriptors."""
        raise self._lacks(Capability.DESCRIPTORS)

    def descriptor_of(self, piece: int) -> int:
        raise self._lacks(Capability.DESCRIPTORS)

    def buffer_id(self, address: int) -> int:
        """Unique to an allocation for the life of the process; 0 where there is none."""
        raise self._lacks(Capability.HANDLES)

    def export(self, address: int) -> tuple[int, int, bytes] | None:
        """The start, length and 64-byte handle of any library's allocation, if its kind has one."""
        raise self._lacks(Capability.HANDLES)

    def open_handle(self, data: bytes) -> int:
        raise self._lacks(Capability.HANDLES)

    def reach_own(self, address: int) -> int:
        """In the place of `open_handle`, for this process's allocation on any device."""
        raise self._lacks(Capability.HANDLES)

    def close_handle(self, address: int) -> None:
        raise self._lacks(Capability.HANDLES)

    def _lacks(self, capability: Capability) -> UnsupportedError:
        return UnsupportedError(f"{type(self).__name__} does not have {capability.name}")
