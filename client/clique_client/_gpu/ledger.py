"""What queued calls and live graphs still use, and the order of calls across streams."""

import ctypes
import os
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass, field

from clique_client._runtime.base import Capture, Runtime
from clique_kernels._host import Member


class Marker:
    """A point in a stream, which other streams can be held for."""

    def __init__(self, runtime: Runtime, stream: int) -> None:
        self._runtime = runtime
        self._event = runtime.create_event()
        weakref.finalize(self, _destroy, runtime, self._event, os.getpid()).atexit = False
        runtime.record(self._event, stream)

    @classmethod
    def after(cls, runtime: Runtime, stream: int, producer: int | None = None) -> "Marker":
        """The end of the stream, once that has been ordered after a producer's."""
        follow_producer(runtime, stream, producer)
        return cls(runtime, stream)

    def hold(self, stream: int) -> None:
        with self._runtime.selected():
            self._runtime.wait(stream, self._event)


def follow_producer(runtime: Runtime, stream: int, producer: int | None) -> None:
    if producer is not None and producer != stream:
        Marker(runtime, producer).hold(stream)


def _destroy(runtime: Runtime, event: int, pid: int) -> None:
    if os.getpid() == pid:
        runtime.destroy_event(event)


@dataclass(slots=True, eq=False)
class Entry:
    """An eager call, or all the calls of one graph."""

    event: int  # recorded after the (last) call
    held: list[object] = field(default_factory=list)
    calls: dict[int, bytes] = field(default_factory=dict)  # signatures, by ticket
    finished: bool = False


# The driver sets these words when graphs are destroyed, which may be after everything else is.
_flags: dict[int, ctypes.c_uint32] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_flags))


class Ledger:
    """Of one sequence of calls, each of which runs after the one before."""

    def __init__(self, runtime: Runtime, member: Member) -> None:
        self._runtime = runtime
        self._member = member
        self._lock = threading.RLock()
        self.queued: deque[Entry] = deque()
        self.graphs: dict[int, tuple[Entry, ctypes.c_uint32]] = {}
        # After a failure a finished call proves nothing: a peer may still be writing its arrays.
        self._quarantined: list[Entry] = []
        self._spare_events: list[int] = []

    def open(self, stream: int, capture: Capture | None) -> Entry:
        """Start a call on a stream, behind the call before it, whichever stream that is on."""
        runtime = self._runtime
        with self._lock:
            if capture is None:
                self._sweep_calls()
                if self.queued:
                    runtime.wait(stream, self.queued[-1].event)
                spare = self._spare_events
                return Entry(spare.pop() if spare else runtime.create_event())
            if known := self.graphs.get(capture.id):
                runtime.wait(stream, known[0].event)
                return known[0]
            flag = ctypes.c_uint32()
            _flags[id(flag)] = flag
            runtime.flag_when_destroyed(capture, ctypes.addressof(flag))
            entry = Entry(runtime.create_event())
            self.graphs[capture.id] = (entry, flag)
            return entry

    def commit(self, entry: Entry, stream: int, capture: Capture | None) -> None:
        with self._lock:
            if capture is None:
                self.queued.append(entry)
            self._runtime.record(entry.event, stream)

    def wait(self) -> None:
        """For the eager calls made so far. It polls, since the driver's waits ignore Ctrl-C."""
        with self._lock:
            last = self.queued[-1] if self.queued else None
        start = time.monotonic()
        while last and not last.finished:
            if (waited := time.monotonic() - start) > 1e-3:
                time.sleep(min(waited / 16, 5e-3))
            with self._lock:
                self._sweep_calls()

    def sweep(self) -> None:
        with self._lock:
            self._sweep_calls()
            for number, (entry, flag) in list(self.graphs.items()):
                if flag.value:
                    del self.graphs[number], _flags[id(flag)]
                    self._runtime.destroy_event(entry.event)
                    self._release(entry)

    def lift_quarantine(self) -> None:
        with self._lock:
            for entry in self._quarantined:
                entry.held.clear()

    def settled(self) -> bool:
        with self._lock:
            return not (self.queued or self.graphs or any(e.held for e in self._quarantined))

    def signature_of(self, ticket: int) -> bytes | None:
        with self._lock:
            graphs = (entry for entry, _ in self.graphs.values())
            entries = (*self.queued, *graphs, *self._quarantined)
            return next((e.calls[ticket] for e in entries if ticket in e.calls), None)

    def close(self) -> None:
        while self._spare_events:
            self._runtime.destroy_event(self._spare_events.pop())

    def _sweep_calls(self) -> None:
        while self.queued and self._runtime.done(self.queued[0].event):
            entry = self.queued.popleft()
            self._spare_events.append(entry.event)
            self._release(entry)

    def _release(self, entry: Entry) -> None:
        entry.finished = True
        if self._member.halted():
            self._quarantined.append(entry)
        else:
            entry.held.clear()
