"""What a GPU engine must know of the process's others."""

import contextlib
import threading
from collections.abc import Iterator

from clique_kernels._host import GpuQueue, add_reasons_to_wait

_lock = threading.Lock()
_first_callers: dict[GpuQueue, threading.Thread] = {}


@contextlib.contextmanager
def calling(queue: GpuQueue) -> Iterator[None]:
    """Ranks that are threads launch in no fixed order: see `GpuQueue::reasons_to_wait`. A thread
    that Python did not start, such as autograd's, acts for another."""
    thread = threading.current_thread()
    with _counting_threads():
        is_helper = isinstance(thread, threading._DummyThread)
        _first_callers[queue] = threading.main_thread() if is_helper else thread
    try:
        yield
    finally:
        with _counting_threads():
            del _first_callers[queue]


def wait_for_peers() -> bool:
    """Whether any has queued a collective that some peer has yet to make."""
    return any(queue.waits_for_a_peer() for queue in tuple(_first_callers))


@contextlib.contextmanager
def _counting_threads() -> Iterator[None]:
    with _lock:
        were_several = len(set(_first_callers.values())) > 1
        yield
        add_reasons_to_wait((len(set(_first_callers.values())) > 1) - were_several)
