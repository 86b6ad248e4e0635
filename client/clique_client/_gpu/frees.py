"""When GPU memory may be given back.

A free waits for the GPU, and holds up the process's launches meanwhile. If the GPU is waiting for a
peer, and that peer for one of those launches, none of them ends. So frees take place in the
background, when no collective of the process is on the GPU and no stream waits for a message.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from clique_client._core.process_state import Finalizer
from clique_client._runtime.base import Runtime
from clique_kernels import _host

RETRY_SECONDS = 0.005
_PATIENT_SECONDS = 1.0
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 0.25, 8.0

at_rest: dict[object, Callable[[], bool]] = {}  # for each engine
# A thread's replay may spin for another's that has yet to be launched, and nothing can hold that.
graphs_among_threads: dict[object, Callable[[], bool]] = {}
_lock = threading.Lock()


class Turn:
    """One thread's tries to free something.

    A host that runs ahead may never be at rest. So after a while, new collectives are held until
    the queued ones have ended, as the free itself would hold them, but with a time limit.
    """

    def __init__(self) -> None:
        self._hold_seconds = _FIRST_HOLD_SECONDS
        self._hold_from: float | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[bool]:
        """Whether the block may free. If so, no collective is queued until it ends."""
        self._hold_from = self._hold_from or time.monotonic() + _PATIENT_SECONDS
        is_due = time.monotonic() >= self._hold_from
        has_graphs = any(has_any() for has_any in tuple(graphs_among_threads.values()))
        is_possible = not has_graphs and (is_due or _all_at_rest())
        if not (is_possible and _lock.acquire(blocking=False)):
            yield False
            return
        try:
            _host.set_freeing(True)
            deadline = time.monotonic() + self._hold_seconds * is_due
            while not (allowed := _all_at_rest()) and time.monotonic() < deadline:
                time.sleep(2e-4)
            if allowed or is_due:
                longer = min(2 * self._hold_seconds, _LONGEST_HOLD_SECONDS)
                self._hold_from, self._hold_seconds = (
                    None,
                    _FIRST_HOLD_SECONDS if allowed else longer,
                )
            yield allowed
        finally:
            _host.set_freeing(False)
            _lock.release()


def _all_at_rest() -> bool:
    return all(is_at_rest() for is_at_rest in tuple(at_rest.values()))


class Lifetime:
    """When the last reference to this goes, and the GPU's queued work has run, `cleanup` runs."""

    def __init__(self, runtime: Runtime, cleanup: contextlib.ExitStack) -> None:
        Finalizer(self, _start_cleanup, runtime, cleanup, os.getpid())


def _start_cleanup(runtime: Runtime, cleanup: contextlib.ExitStack, pid: int) -> None:
    def run() -> None:
        turn = Turn()
        while True:
            with turn.take() as allowed, runtime.selected():
                if allowed:
                    runtime.drain()
                    return cleanup.close()
            time.sleep(RETRY_SECONDS)

    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=run, name="clique-free", daemon=True).start()
