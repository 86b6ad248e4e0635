"""Whether several threads of this process act as ranks: see `GpuQueue::reasons_to_wait`."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from clique_kernels._host import add_reasons_to_wait

_callers_lock = threading.Lock()
_first_callers: list[threading.Thread] = []  # of the process's engines


@contextlib.contextmanager
def calling_from(thread: threading.Thread) -> Iterator[None]:
    """Ranks that are threads launch in no fixed order. One that Python did not start, such as
    autograd's, acts for another."""
    if isinstance(thread, threading._DummyThread):
        thread = threading.main_thread()
    _change_callers(_first_callers.append, thread)
    try:
        yield
    finally:
        _change_callers(_first_callers.remove, thread)


def _change_callers(change: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    with _callers_lock:
        before = len(set(_first_callers)) > 1
        change(thread)
        add_reasons_to_wait((len(set(_first_callers)) > 1) - before)
