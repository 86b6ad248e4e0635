"""The host as a device: a stream is an ordered worker, and memory is the process's own."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from clique_client._core.limits import explained
from clique_client._core.threads import Task, Worker
from clique_client._runtime.base import Capability, Capture, DeviceError, Driver, Runtime

_MAP_FIXED = 0x10
_POPULATE_WRITE = 23
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_size_t,) * 2 + (ctypes.c_int,) * 3 + (ctypes.c_long,)
_libc.munmap.argtypes = (ctypes.c_size_t,) * 2
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


@dataclass
class _Event:
    reached: Task[object] | None = None
    time: float = 0.0


@dataclass
class _Graph:
    id: int
    steps: list[Callable[[], object]] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    waits: set[int] = field(default_factory=set)  # events, before all the steps
    records: set[int] = field(default_factory=set)  # and after them
    last_replay: Task[object] | None = None


class HostRuntime(Runtime):
    device = 0
    uuid = bytes(16)
    multiprocessors = os.cpu_count() or 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    capabilities = (
        Capability.GRAPHS
        | Capability.ORDERED_ALLOCATION
        | Capability.DESCRIPTORS
        | Capability.CONCURRENT_PROCESSES
    )

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._streams: dict[int, Worker] = {}
        self._events: dict[int, _Event] = {}
        self._captures: dict[int, _Graph] = {}
        self._graphs: dict[int, _Graph] = {}
        self._lengths: dict[int, int] = {}
        self._ending: set[Task[object]] = set()  # the last jobs of destroyed streams
        for state in (self._streams, self._ending):
            os.register_at_fork(after_in_child=state.clear)  # a child has no workers

    def launch(self, function: Callable[[], object], stream: int) -> Task[object]:
        """The host's kernels are functions."""
        if graph := self._captures.get(stream):
            graph.steps.append(function)
            return Task()
        if stream == 0 and 0 not in self._streams:
            self._streams[0] = Worker()
        return self._streams[stream].submit(function)

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        for worker in list(self._streams.values()):
            worker.drain()
        for last in list(self._ending):
            last.wait()

    def create_stream(self) -> int:
        self._streams[stream := next(self._numbers)] = Worker()
        return stream

    def destroy_stream(self, stream: int) -> None:
        worker = self._streams.pop(stream)
        last: Task[object] = worker.submit(lambda: None)
        self._ending.add(last)
        last.then(lambda: self._ending.discard(last))
        worker.stop()

    def synchronize_stream(self, stream: int) -> None:
        self._refuse_capture(stream)
        self.launch(lambda: None, stream).result()

    def create_event(self, timed: bool = False) -> int:
        self._events[event := next(self._numbers)] = _Event()
        return event

    def destroy_event(self, event: int) -> None:
        del self._events[event]

    def record(self, event: int, stream: int) -> None:
        self._refuse_capture(stream)
        self._events[event] = record = _Event()
        record.reached = self.launch(lambda: setattr(record, "time", time.perf_counter()), stream)

    def wait(self, stream: int, event: int) -> None:
        if reached := self._events[event].reached:
            self.launch(reached.result, stream)

    def done(self, event: int) -> bool:
        reached = self._events[event].reached
        return reached is None or reached.done

    def synchronize_event(self, event: int) -> None:
        if reached := self._events[event].reached:
            reached.result()

    def elapsed(self, start: int, end: int) -> float:
        return self._events[end].time - self._events[start].time

    def allocate(self, nbytes: int) -> int:
        address = _map(0, max(nbytes, 1), _READ_WRITE, _PRIVATE)
        self._lengths[address] = max(nbytes, 1)
        return address

    def free(self, address: int) -> None:
        _libc.munmap(address, self._lengths.pop(address))

    allocate_pinned = allocate
    free_pinned = free

    def allocate_async(self, nbytes: int, stream: int) -> int:
        return self.allocate(nbytes)

    def free_async(self, address: int, stream: int) -> None:
        self._refuse_capture(stream)
        self.launch(lambda: self.free(address), stream)

    def pin(self, address: int, nbytes: int) -> int:
        return address

    def unpin(self, address: int) -> None:
        """The host reaches all of its memory."""

    def copy_async(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.launch(lambda: ctypes.memmove(target, source, nbytes), stream)

    def fill(self, address: int, value: int, words: int, stream: int) -> None:
        pattern = bytes(ctypes.c_uint32(value))
        self.launch(lambda: ctypes.memmove(address, pattern * words, 4 * words), stream)

    def capture(self, stream: int) -> Capture | None:
        graph = self._captures.get(stream)
        return Capture(graph.id, graph) if graph else None

    def begin_capture(self, stream: int) -> None:
        self._refuse_capture(stream)
        self._captures[stream] = _Graph(next(self._numbers))

    def end_capture(self, stream: int) -> int:
        graph = self._captures.pop(stream)
        self._graphs[graph.id] = graph
        return graph.id

    def replay(self, graph: int, stream: int) -> None:
        found = self._graphs[graph]
        for event in found.waits:
            self.wait(stream, event)
        found.last_replay = self.launch(lambda: [step() for step in found.steps], stream)
        for event in found.records:
            self.record(event, stream)

    def wait_in_replays(self, stream: int, event: int) -> None:
        self._captures[stream].waits.add(event)

    def record_in_replays(self, stream: int, event: int, earlier: object) -> object:
        self._captures[stream].records.add(event)
        return event

    def flag_when_destroyed(self, capture: Capture, address: int) -> None:
        capture.graph.flags.append(address)

    def destroy_graph(self, graph: int) -> None:
        found = self._graphs.pop(graph)

        def raise_flags() -> None:
            for address in found.flags:
                ctypes.c_uint32.from_address(address).value = 1

        if found.last_replay:
            found.last_replay.then(raise_flags)
        else:
            raise_flags()

    def granularity(self) -> int:
        return mmap.PAGESIZE

    def allocate_shareable(self, nbytes: int) -> int:
        try:
            return sealed_memfd(nbytes)
        except OSError as error:
            raise DeviceError(
                f"cannot make {nbytes} B of shared memory: {explained(error)}"
            ) from error

    def reserve(self, nbytes: int) -> int:
        return _map(0, nbytes, 0, _PRIVATE)

    def unreserve(self, address: int, nbytes: int) -> None:
        _libc.munmap(address, nbytes)

    def map(self, address: int, nbytes: int, fd: int) -> None:
        _map(address, nbytes, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd)

    def unmap(self, address: int, nbytes: int) -> None:
        _map(address, nbytes, 0, _PRIVATE | _MAP_FIXED)

    def populate(self, address: int, nbytes: int) -> None:
        """Takes the pages now, near this thread's core. Linux before 5.14 waits for their use."""
        if _libc.madvise(address, nbytes, _POPULATE_WRITE) and ctypes.get_errno() != errno.EINVAL:
            raise DeviceError(f"cannot take {nbytes} B: {os.strerror(ctypes.get_errno())}")

    def _refuse_capture(self, stream: int) -> None:
        if stream in self._captures:
            raise DeviceError("the stream is being captured, and takes only copies and fills")


class HostDriver(Driver):
    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def runtime(self, device: int) -> HostRuntime:
        if device != 0:
            raise ValueError(f"the host is device 0, not {device}")
        return HOST


def sealed_memfd(nbytes: int) -> int:
    """It takes no room in /dev/shm, and no rank can shrink it under the others' mappings."""
    fd = os.memfd_create("clique", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def map_shared(fd: int, nbytes: int) -> mmap.mmap:
    """Borrows the descriptor. Given it directly, `mmap` would keep a copy open."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    HOST.map(address_of(memory), nbytes, fd)
    return memory


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _map(address: int, nbytes: int, protection: int, flags: int, fd: int = -1) -> int:
    mapped: int = _libc.mmap(address, nbytes, protection, flags, fd, 0)
    if mapped == -1:
        error = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        raise DeviceError(f"cannot map {nbytes} B: {explained(error)}")
    return mapped


HOST = HostRuntime()
