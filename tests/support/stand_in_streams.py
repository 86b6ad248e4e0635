"""The stand-in's streams, events and graphs: a stream is a thread that runs jobs in order."""

import contextlib
import ctypes
import itertools
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from clique_client._core.threads import Task, Worker
from clique_client._runtime.base import Capture, DeviceError
from clique_client._runtime.host import HostMemory


@dataclass
class _Event:
    reached: Task[object] | None = None


@dataclass
class _Graph:
    id: int
    steps: list[Callable[[], object]] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    waits: set[int] = field(default_factory=set)  # events, before all the steps
    records: set[int] = field(default_factory=set)  # and after them
    last_replay: Task[object] | None = None


class Streams(HostMemory):
    device = 0
    multiprocessors = os.cpu_count() or 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._streams: dict[int, Worker] = {}
        self._events: dict[int, _Event] = {}
        self._captures: dict[int, _Graph] = {}
        self._graphs: dict[int, _Graph] = {}
        self._ending: set[Task[object]] = set()  # the last jobs of destroyed streams
        for state in (self._streams, self._ending):
            os.register_at_fork(after_in_child=state.clear)  # a child has no workers

    def launch(self, function: Callable[[], object], stream: int) -> Task[object]:
        """Kernels are functions."""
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

    drain = synchronize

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

    def create_event(self) -> int:
        self._events[event := next(self._numbers)] = _Event()
        return event

    def destroy_event(self, event: int) -> None:
        del self._events[event]

    def record(self, event: int, stream: int) -> None:
        self._refuse_capture(stream)
        self._events[event] = record = _Event()
        record.reached = self.launch(lambda: None, stream)

    def wait(self, stream: int, event: int) -> None:
        if reached := self._events[event].reached:
            self.launch(reached.result, stream)

    def done(self, event: int) -> bool:
        reached = self._events[event].reached
        return reached is None or reached.done

    def pin(self, address: int, nbytes: int) -> int:
        return address

    def unpin(self, address: int) -> None:
        """The host reaches all of its memory."""

    def copy_async(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.launch(lambda: ctypes.memmove(target, source, nbytes), stream)

    def copy(self, target, source, nbytes, stream):
        self.copy_async(target, source, nbytes, stream)
        self.synchronize_stream(stream)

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

    def _refuse_capture(self, stream: int) -> None:
        if stream in self._captures:
            raise DeviceError("the stream is being captured, and takes only copies and fills")
