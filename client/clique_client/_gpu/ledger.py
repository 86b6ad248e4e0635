"""What queued calls and live graphs still use, and the order of calls across streams."""

import ctypes
from collections import deque
from dataclasses import dataclass, field

from clique_client._runtime.cuda import Capture, CudaRuntime
from clique_kernels._host import Member
from clique_proto.layout import Signature


@dataclass(slots=True)
class Entry:
    """An eager call, or all the calls of one graph."""

    event: int  # recorded after the (last) call
    held: list[object] = field(default_factory=list)
    calls: dict[int, Signature] = field(default_factory=dict)  # by ticket


# The driver sets these words when graphs are destroyed, which may be after everything else is.
_flags: dict[int, ctypes.c_uint32] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_flags))


class Ledger:
    def __init__(self, runtime: CudaRuntime, member: Member) -> None:
        self._runtime = runtime
        self._member = member
        self.queued: deque[Entry] = deque()
        self.graphs: dict[int, tuple[Entry, ctypes.c_uint32]] = {}
        # After a failure a finished call proves nothing: a peer may still be writing its arrays.
        self.quarantined: list[Entry] = []
        self._spare_events: list[int] = []

    def open(self, stream: int, capture: Capture | None) -> Entry:
        """Start a call on a stream, behind the call before it, whichever stream that is on."""
        if capture is None:
            self.sweep_calls()
            if self.queued:
                self._runtime.wait(stream, self.queued[-1].event)
            return Entry(self._event())
        if known := self.graphs.get(capture.id):
            self._runtime.wait(stream, known[0].event)
            return known[0]
        flag = ctypes.c_uint32()
        _flags[id(flag)] = flag
        self._runtime.flag_when_destroyed(capture, ctypes.addressof(flag))
        entry = Entry(self._runtime.create_event())
        self.graphs[capture.id] = (entry, flag)
        return entry

    def commit(self, entry: Entry, stream: int, capture: Capture | None) -> None:
        if capture is None:
            self.queued.append(entry)
        self._runtime.record(entry.event, stream)

    def sweep_calls(self) -> None:
        while self.queued and self._runtime.done(self.queued[0].event):
            entry = self.queued.popleft()
            self._spare_events.append(entry.event)
            self._release(entry)

    def sweep(self) -> None:
        self.sweep_calls()
        for number, (entry, flag) in list(self.graphs.items()):
            if flag.value:
                del self.graphs[number], _flags[id(flag)]
                self._runtime.destroy_event(entry.event)
                self._release(entry)
        if self._member.halted() and not self.queued and self._member.idle():
            self._member.acknowledge()
            if self._member.all_acknowledged():
                for entry in self.quarantined:
                    entry.held.clear()

    def settled(self) -> bool:
        return not (self.queued or self.graphs or any(entry.held for entry in self.quarantined))

    def signature_of(self, ticket: int) -> Signature | None:
        graphs = (entry for entry, _ in self.graphs.values())
        for entry in (*self.queued, *graphs, *self.quarantined):
            if ticket in entry.calls:
                return entry.calls[ticket]
        return None

    def close(self) -> None:
        while self._spare_events:
            self._runtime.destroy_event(self._spare_events.pop())

    def _event(self) -> int:
        return self._spare_events.pop() if self._spare_events else self._runtime.create_event()

    def _release(self, entry: Entry) -> None:
        if self._member.halted():
            self.quarantined.append(entry)
        else:
            entry.held.clear()
