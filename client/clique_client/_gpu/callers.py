"""What a GPU engine must know of the process's others."""

import contextlib
import threading
from collections.abc import Iterator

from clique_kernels._host import GpuQueue, add_reasons_to_wait

_lock = threading.Lock()
_first_callers: dict[GpuQueue, threading.Thread] = {}


@contextlib.contextmanager
def calling(queue: GpuQueue) -> Iterator[None]:
    """Ranks that are threads launch in no fixed order: see `GpuQueue::reasons_to_wait`."""
    with _counting_threads():
        _first_callers[queue] = acting_thread()
    try:
        yield
    finally:
        with _counting_threads():
            del _first_callers[queue]


def acting_thread() -> threading.Thread:
    """A thread that Python did not start, such as autograd's, acts for the main one."""
    thread = threading.current_thread()
    return threading.main_thread() if isinstance(thread, threading._DummyThread) else thread


@contextlib.contextmanager
def _counting_threads() -> Iterator[None]:
    with _lock:
        were_several = len(set(_first_callers.values())) > 1
        yield
        add_reasons_to_wait((len(set(_first_callers.values())) > 1) - were_several)
