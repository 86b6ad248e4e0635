"""The life of a communicator's GPU side: its calls, its background upkeep and its end."""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._calls import Call
from clique_client._errors import UnsupportedError
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.executor import Executor
from clique_client._gpu.ledger import Ledger
from clique_client._runtime.cuda import Capture, CudaRuntime
from clique_client._runtime.worker import Worker
from clique_client._session import Session
from clique_client._verdict import ticket
from clique_kernels import shapes
from clique_kernels._host import Halted
from clique_proto.layout import Device, Signature

_TICK_SECONDS = 0.2
_CLOSING_TICK_SECONDS = 0.02

# Engines with a peer in this process. While one has a graph, no janitor frees anything: a free
# waits for the GPU and holds up launches, so a replay would spin for one that cannot be queued.
_among_threads: set["GpuEngine"] = set()


class GpuEngine:
    def __init__(self, session: Session, runtime: CudaRuntime) -> None:
        self._session = session
        self._member = session.member
        self._runtime = runtime
        self._counters = GpuCounters()
        self._executor: Executor | None = None
        self._cleanup = contextlib.ExitStack()
        self._lock = threading.RLock()  # of the ledger; never held while waiting
        self._ledger = Ledger(runtime, session.member)
        self._on_closed: Callable[[], None] | None = None
        self._exiting = False
        self._wake = threading.Event()
        if session.processes.count(session.processes[session.rank]) > 1:
            _among_threads.add(self)
        self._janitor = threading.Thread(target=self._tend, name="clique-janitor", daemon=True)
        self._janitor.start()
        session.member.watch_device()

    @property
    def is_set_up(self) -> bool:
        return self._executor is not None

    def check(self, call: Call) -> None:
        """Raises if the call must be refused."""
        if call.device != self._runtime.device:
            raise ValueError(
                f"this rank's communicator is on cuda:{self._runtime.device}, "
                f"and the call on cuda:{call.device}"
            )
        for view in (call.source, call.target):
            if view and view.strides is not None and len(view.axes()) > shapes.MAX_AXES:
                raise UnsupportedError(f"the array has over {shapes.MAX_AXES - 1} strided axes")

    def run(
        self, number: int, call: Call, stream: int, async_op: bool
    ) -> Callable[[], None] | None:
        """Queue a call. With `async_op`, returns what orders the then current stream after it."""
        runtime = self._runtime
        with runtime.selected():
            capture = runtime.capture(stream)
            fields = (call.collective, Device.CUDA, call.dtype, call.op, call.root, bool(capture))
            self._member.begin(number, *fields, call.count, call.digest)
            try:
                signature = Signature(number, call.count, call.digest, *fields)
                self._queue(call, signature, stream, capture)
            except Halted:
                # Peers hold this rank's arrays until they acknowledge a failure, so it needs one.
                self._member.abort("closed in the middle of a call")
                raise
            return self._follower(call, stream) if async_op else None

    def synchronize(self) -> None:
        with self._lock:
            last = self._ledger.queued[-1] if self._ledger.queued else None
        start = time.monotonic()
        with self._runtime.selected():
            while True:  # a blocking wait in the driver would ignore Ctrl-C
                with self._lock:
                    self._ledger.sweep()
                    if not any(entry is last for entry in reversed(self._ledger.queued)):
                        break
                waited = time.monotonic() - start
                if waited > 1e-3:
                    time.sleep(min(waited / 16, 5e-3))
        # Replays are on streams that only the caller knows. With other ranks in this context, a
        # wait for all of it could include their next replay, which waits for this rank's.
        if self._ledger.graphs and self not in _among_threads:
            worker = Worker()
            waiting = worker.submit(self._synchronize_device)
            worker.stop()
            waiting.result()

    def explain(self, view: View) -> str:
        assert self._executor
        with self._runtime.selected():
            return self._executor.explain(view)

    def counters(self) -> GpuCounters:
        counters = self._counters
        return dataclasses.replace(
            counters,
            exports=len(self._executor.exposure.exports) if self._executor else 0,
            imports=counters.imports_opened - counters.imports_closed,
        )

    def signature_of(self, ticket: int) -> Signature | None:
        with self._lock:
            return self._ledger.signature_of(ticket)

    def close(self, on_closed: Callable[[], None]) -> None:
        """Returns at once. Everything is freed when no call, graph or peer uses it any more."""
        self._on_closed = on_closed
        self._wake.set()

    def drain_at_exit(self) -> None:
        """The process's end would take queued work with it. Every wait in that work is bounded."""
        self._exiting = True
        self._wake.set()
        self._janitor.join()
        if self._ledger.queued or self._ledger.graphs:
            with contextlib.suppress(Exception):
                self._synchronize_device()

    def _queue(
        self, call: Call, signature: Signature, stream: int, capture: Capture | None
    ) -> None:
        runtime = self._runtime
        kernels = runtime.kernels(call.dtype, call.op)  # loaded before any peer can be waiting
        if self._executor is None:
            self._executor = Executor(self._session, runtime, self._counters, self._cleanup)
        with self._lock:
            entry = self._ledger.open(stream, capture)
        try:
            entry.calls[ticket(signature.call)] = signature
            for view in (call.source, call.target):
                if view:
                    entry.held.append(view.owner)
                    if view.producer not in (None, stream) and capture is None:
                        runtime.record(entry.event, view.producer or 0)
                        runtime.wait(stream, entry.event)
            self._executor.run(
                call, kernels, ticket(signature.call), bool(capture), stream, entry.held
            )
        finally:
            with self._lock:
                self._ledger.commit(entry, stream, capture)
        self._counters.gpu_calls += 1
        self._counters.captured_calls += bool(capture)

    def _follower(self, call: Call, stream: int) -> Callable[[], None]:
        runtime = self._runtime
        event = runtime.create_event()
        runtime.record(event, stream)

        def follow() -> None:
            with runtime.selected():
                runtime.wait(call.current_stream(), event)

        weakref.finalize(follow, runtime.destroy_event, event).atexit = False
        return follow

    def _synchronize_device(self) -> None:
        with self._runtime.selected():
            self._runtime.synchronize()

    def _tend(self) -> None:
        """The janitor: it does what may wait for the GPU, and what is due when no call is made."""
        with self._runtime.selected():
            while not self._exiting:
                self._wake.wait(_CLOSING_TICK_SECONDS if self._on_closed else _TICK_SECONDS)
                self._wake.clear()
                closing = self._on_closed if self._member.idle() else None
                with self._lock:
                    self._ledger.sweep()
                    settled = self._ledger.settled()
                if any(engine._ledger.graphs for engine in tuple(_among_threads)):
                    continue
                if closing and settled:
                    _among_threads.discard(self)
                    self._cleanup.close()
                    self._ledger.close()
                    self._executor = self._on_closed = None
                    closing()
                    return
                if self._executor:
                    self._executor.exposure.sweep()
