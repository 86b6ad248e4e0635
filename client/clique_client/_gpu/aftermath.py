"""After a failure: which of a rank's queued GPU calls it struck, and which inputs they tore."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._calls import torn_inputs
from clique_client._calls.call import Call
from clique_client._gpu.executor import Executor
from clique_client._gpu.inflight import Inflight
from clique_client._gpu.outcome import InPlace, Outcome
from clique_client._runtime.base import DeviceError, Runtime
from clique_kernels import _host

# Peers acknowledge at their reclaimer's next tick. One that is stopped never does, but its kernels
# have ended by then.
_ACKNOWLEDGING_SECONDS = 0.3


class Aftermath:
    """Every answer waits for the rank's eager calls, which a failure ends."""

    def __init__(
        self,
        session: Session,
        runtime: Runtime,
        queue: _host.GpuQueue,
        inflight: Inflight,
        executor: Callable[[], Executor | None],
        acknowledge: Callable[[], bool],
    ) -> None:
        self.is_dealt_with = self.tore = False
        self._queue = queue
        self._member = session.member
        self._runtime = runtime
        self._collectives = inflight
        self._executor = executor
        self._acknowledge = acknowledge
        self._lock = threading.RLock()
        self._final: Outcome | None = None

    def has_failed_calls(self) -> bool:
        return bool(self._outcome().first_failed)

    def has_failed(self, number: int) -> bool:
        outcome, call = self._outcome(), _host.seq(number)
        entries = self._collectives.in_doubt()
        return outcome.failed(call) and any(call in entry.calls for entry in entries)

    def mark_torn_inputs(self) -> None:
        with self._lock, self._runtime.selected():
            if self.is_dealt_with or not (executor := self._executor()):
                self.is_dealt_with = True
                return
            torn = list(self._torn())
            deadline = time.monotonic() + _ACKNOWLEDGING_SECONDS
            while torn and not self._acknowledge() and time.monotonic() < deadline:
                time.sleep(1e-3)
            for view in torn:
                self.tore = True
                with contextlib.suppress(DeviceError), self._stream() as stream:
                    executor.fill(view, _host.add_torn(*view.extent()), stream)
            self.is_dealt_with = True

    def conclude(self) -> None:
        """Before the workspaces go."""
        with self._lock:
            self._final = self._outcome() if self._member.halted() else Outcome()
            self.is_dealt_with = True

    def _outcome(self) -> Outcome:
        with self._lock:
            if self._final or not (executor := self._executor()):
                return self._final or Outcome()
            with self._runtime.selected():
                self._collectives.wait()
                try:
                    with self._stream() as stream:
                        return executor.outcome(stream)
                except DeviceError:  # the context has broken, which the program's next use shows
                    return Outcome()

    def _torn(self) -> Iterator[View]:
        self._collectives.wait()
        entries = self._collectives.in_doubt()
        outcome = self._outcome() if entries else Outcome()
        seen = set()
        for entry in entries:
            if entry.event and not {outcome.first_failed, *outcome.begun} & entry.calls.keys():
                continue  # a graph that was not being replayed
            if not (outcome.first_failed or self._queue.raised_in in entry.calls):
                continue
            for call in entry.held:
                if not isinstance(call, InPlace):
                    continue
                raised = call.seq == self._queue.raised_in and outcome.has_begun(call.seq)
                view = _view_of(call) if raised or outcome.tore(call) else None
                if view and (place := (view.address, *view.axes())) not in seen:
                    seen.add(place)
                    yield view

    @contextlib.contextmanager
    def _stream(self) -> Iterator[int]:
        stream = self._runtime.create_stream()
        try:
            yield stream
        finally:
            self._runtime.destroy_stream(stream)


def check_torn(runtime: Runtime, call: Call, stream: int, async_op: bool) -> None:
    """`torn_inputs.check`, in the order of the call's stream."""

    def read(address: int, nbytes: int) -> bytes:
        found = ctypes.create_string_buffer(nbytes)
        runtime.copy(ctypes.addressof(found), address, nbytes, stream)
        return found.raw

    with runtime.selected():
        if not runtime.capture(stream):
            torn_inputs.check(call, async_op, read)


def _view_of(call: InPlace) -> View | None:
    """A tensor that is held can still lose its storage."""
    try:
        view = _arrays.view(_bytes_of(call) if call.axes else call.array)
    except (TypeError, ValueError):
        return None
    return view if view.address == call.address else None


def _bytes_of(call: InPlace) -> object:
    """A tensor of bytes in the storage, or None if that has gone or moved."""
    import torch

    assert callable(call.array)
    if (storage := call.array()) is None:
        return None
    offset, (lengths, strides) = call.address - storage.data_ptr(), zip(*call.axes, strict=True)
    if not 0 <= offset < storage.nbytes() - sum((n - 1) * stride for n, stride in call.axes):
        return None
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, offset, lengths, strides)
