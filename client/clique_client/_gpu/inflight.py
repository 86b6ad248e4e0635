"""What queued calls and live graphs still use, and the order of calls across streams."""

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from clique_client._bootstrap.session import Session
from clique_client._gpu.outcome import InPlace
from clique_client._runtime.base import Capture, Runtime
from clique_client._runtime.host import address_of
from clique_kernels import _host
from clique_kernels._host import InflightOps
from clique_proto.layout import RankBlock, rank_offset

# A call's sequence number and signature, what it holds, and the rest of each `InPlace`.
InflightOp = tuple[int, bytes, list[object], list[tuple[Any, ...]]]


@dataclass(slots=True, eq=False)
class Entry:
    """An eager call, or all the calls of one graph."""

    held: list[object] = field(default_factory=list)
    calls: dict[int, bytes] = field(default_factory=dict)  # signatures, by sequence number
    event: int = 0  # of a graph, and of nothing else: recorded after its last call
    record: object = None  # likewise: where its replays record the sequence's event

    def add(self, op: InflightOp) -> "Entry":
        seq, signature, held, overwritten = op
        self.calls[seq] = signature
        self.held += [*held, *(InPlace(seq, *each) for each in overwritten)]
        return self


# The driver sets these words when graphs are destroyed, which may be after everything else is.
_flags: dict[int, ctypes.c_uint32] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_flags))


class Inflight:
    """Of a rank's collectives, each of which runs after the one before.

    A replay runs no host code. So while there are graphs, each of them and each eager call waits
    for one event and then records it.
    """

    def __init__(self, runtime: Runtime, session: Session, control: int) -> None:
        """`control` is the device's address for the control block."""
        self._runtime = runtime
        self._member = session.member
        self._lock = threading.RLock()
        word = rank_offset(session.rank) + RankBlock.completed.offset
        on_host = address_of(session.control) + word
        with runtime.selected():
            self.queued = InflightOps(runtime.native(), on_host, control + word)
            self._event = runtime.create_event()
        self.graphs: dict[int, tuple[Entry, ctypes.c_uint32]] = {}
        # After a failure a finished call proves nothing: a peer may still be writing its arrays.
        self._quarantined: list[Entry] = []

    def open(self, stream: int, capture: Capture | None) -> Entry:
        """Start a call on a stream, behind the call before it, whichever stream that is on."""
        runtime = self._runtime
        with self._lock:
            if capture is None:
                self.sweep_calls()
                self.queued.follow(stream)
                return Entry()
            if known := self.graphs.get(capture.id):
                runtime.wait(stream, known[0].event)
                return known[0]
            if not self.graphs:
                self._start_ordering_replays()
            runtime.wait_in_replays(stream, self._event)
            flag = ctypes.c_uint32()
            _flags[id(flag)] = flag
            runtime.flag_when_destroyed(capture, ctypes.addressof(flag))
            entry = Entry(event=runtime.create_event())
            self.graphs[capture.id] = (entry, flag)
            return entry

    def commit(self, entry: Entry, stream: int, capture: Capture | None) -> None:
        with self._lock:
            if capture is None:
                ((seq, signature),) = entry.calls.items()
                self.queued.add(stream, seq, signature, entry.held)
            else:
                self._runtime.record(entry.event, stream)
                entry.record = self._runtime.record_in_replays(stream, self._event, entry.record)

    def wait(self) -> None:
        """For the eager calls made so far."""
        made = self.queued.added
        poll_until(lambda: self.queued.completed >= made, self.sweep_calls)

    def sweep_calls(self) -> bool:
        """Returns whether all have finished."""
        with self._lock:
            finished = self.queued.sweep()
            if self._member.halted():
                self._quarantined += (Entry().add(op) for op in finished)
            return not self.queued

    def has_finished(self, calls: int) -> bool:
        """That many eager calls, and all replays."""
        with self._lock:
            self.sweep_calls()
            replaying = self.graphs and not self._runtime.native().done(self._event)
            return self.queued.completed >= calls and not replaying

    def add_to_graphs(self, keep: object) -> None:
        with self._lock:
            for entry, _ in self.graphs.values():
                entry.held.append(keep)

    def sweep(self) -> None:
        with self._lock:
            self.sweep_calls()
            for number, (entry, flag) in list(self.graphs.items()):
                if flag.value:
                    del self.graphs[number], _flags[id(flag)]
                    self._runtime.destroy_event(entry.event)
                    if self._member.halted():
                        self._quarantined.append(entry)
            if not self.graphs:
                self.queued.replays_event = 0

    def in_doubt(self) -> list[Entry]:
        """After a failure: the calls that had not been seen to finish, and the graphs."""
        with self._lock:
            return [*self._quarantined, *(entry for entry, _ in self.graphs.values())]

    def lift_quarantine(self) -> None:
        with self._lock:
            for entry in self._quarantined:
                entry.held.clear()

    def settled(self) -> bool:
        with self._lock:
            return not (self.queued or self.graphs or any(e.held for e in self._quarantined))

    def signature_of(self, tag: int) -> bytes | None:
        with self._lock:
            entries = (*(entry for entry, _ in self.graphs.values()), *self._quarantined)
            calls = (each for entry in entries for each in entry.calls.values())
            known = (call for call in calls if tag == _host.tag(call))
            return self.queued.signature_of(tag) or next(known, None)

    def close(self) -> None:
        with self._lock:
            self.queued.close()
            self._runtime.destroy_event(self._event)

    def _start_ordering_replays(self) -> None:
        stream = self._runtime.create_stream()
        try:
            self.queued.follow(stream)
            self._runtime.record(self._event, stream)
        finally:
            self._runtime.destroy_stream(stream)
        self.queued.replays_event = self._event


def poll_until(is_done: Callable[[], bool], sweep: Callable[[], object]) -> None:
    """The driver's waits would ignore Ctrl-C. The sleeps are short, since the GPU may idle through
    the last one."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > 1e-3:
            time.sleep(min(waited / 64, 5e-4))
        sweep()
