"""What the client needs of a device. `docs/runtimes.md` says what a new one must supply.

Streams, events and addresses are plain integers. Stream 0 is the device's default stream.
"""

import enum
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from clique_client._core.errors import CliqueError
from clique_proto.layout import DType, Op

if TYPE_CHECKING:
    from clique_kernels._host import Streams
    from clique_kernels.compiler import Program
    from clique_kernels.launch import Kernels


class DeviceError(CliqueError):
    """A driver call failed."""


class Capability(enum.IntFlag):
    GATES = enum.auto()  # streams can write words of pinned memory, and wait for them
    DESCRIPTORS = enum.auto()  # `allocate_shareable` works
    DEPENDENT_LAUNCH = enum.auto()  # a kernel can start while the one before it is ending
    CONCURRENT_PROCESSES = enum.auto()  # processes that share the device run at the same time


@dataclass(frozen=True)
class Capture:
    """A graph that a stream is being captured into."""

    id: int
    graph: Any


class Driver(Protocol):
    """The devices of one kind."""

    def device_count(self) -> int: ...
    def current_device(self) -> int: ...
    def device_of(self, address: int) -> int: ...
    def runtime(self, device: int) -> "Runtime":
        """The same object every time. Raises ValueError if there is no such device."""


class MappableMemory(Protocol):
    """Memory that travels as a file descriptor, and lives while anybody holds or maps it."""

    def allocate_shareable(self, nbytes: int) -> int:
        """Returns the descriptor."""

    def reserve(self, nbytes: int) -> int:
        """Addresses to `map` into."""

    def unreserve(self, address: int, nbytes: int) -> None: ...
    def map(self, address: int, nbytes: int, fd: int) -> None: ...
    def unmap(self, address: int, nbytes: int) -> None: ...


class Runtime(MappableMemory, Protocol):
    """One device. Its methods are called inside `selected()`, from any thread."""

    device: int
    uuid: bytes  # 16 bytes, the same in every process
    multiprocessors: int
    memory_bytes: int
    capabilities: Capability

    def selected(self) -> AbstractContextManager[None]:
        """Makes this the thread's device, and then restores the one before."""

    def native(self) -> "Streams":
        """The extension's own way to the driver: see `gpu/device_api.h`."""

    def load(self, program: "Program") -> "Kernels": ...
    def common_kernels(self) -> "Kernels": ...
    def kernels(self, dtype: DType, op: Op) -> "Kernels": ...
    def synchronize(self) -> None: ...
    def drain(self) -> None:
        """Like `synchronize`, but allowed while another thread is capturing a graph."""

    # Streams and events

    def create_stream(self) -> int: ...
    def destroy_stream(self, stream: int) -> None:
        """Does not wait. What is queued still runs."""

    def synchronize_stream(self, stream: int) -> None: ...
    def create_event(self) -> int: ...
    def destroy_event(self, event: int) -> None: ...
    def record(self, event: int, stream: int) -> None: ...
    def wait(self, stream: int, event: int) -> None:
        """Hold the stream until the event's latest record, as of now, has run."""

    # Graphs

    def capture(self, stream: int) -> Capture | None:
        """What the stream is being captured into, by whichever library."""

    def wait_in_replays(self, stream: int, event: int) -> None:
        """In a capture: each replay waits here for the record that is latest at its launch."""

    def record_in_replays(self, stream: int, event: int, earlier: Any) -> object:
        """In a capture: each replay records the event here, which counts from its launch. The
        result, given as `earlier` later in the capture, moves the record there."""

    def flag_when_destroyed(self, capture: Capture, address: int) -> None:
        """Set a 32-bit host word once the graph is destroyed and its replays have run."""

    # Memory

    def allocate(self, nbytes: int) -> int:
        """Aligned to 256 bytes. Raises DeviceError if there is no room."""

    def free(self, address: int) -> None: ...
    def allocate_pinned(self, nbytes: int) -> int:
        """Host memory that the device reaches at the same address, for good."""

    def pin(self, address: int, nbytes: int) -> int:
        """Let the device reach some host memory. Returns the address that it knows it by."""

    def unpin(self, address: int) -> None: ...
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """In any direction, after the stream's earlier work. Returns when it has been done."""

    def fill(self, address: int, value: int, words: int, stream: int) -> None:
        """With a 32-bit value."""

    def granularity(self) -> int:
        """What the lengths of shareable memory must be multiples of."""

    # Other libraries' memory

    def buffer_id(self, address: int) -> int:
        """Unique to an allocation for the life of the process; 0 where there is none."""

    def export(self, address: int) -> tuple[int, int, bytes] | None:
        """The start, length and 64-byte handle of an allocation, if its kind has one."""

    def open_handle(self, data: bytes) -> int: ...
    def close_handle(self, address: int) -> None: ...
    def reach_own(self, address: int) -> int:
        """In the place of `open_handle`, for this process's allocation on any device."""

    def piece_at(self, address: int) -> tuple[int, int] | None:
        """The start and length of a mapping, if its memory has descriptors."""

    def descriptor_of(self, piece: int) -> int: ...
