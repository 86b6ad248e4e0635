"""When GPU memory may be given back.

A free waits for the GPU, and holds up the process's launches meanwhile. If the GPU is waiting for a
peer, and that peer for one of those launches, none of them ends. So frees take place in the
background, at times when the GPU can finish by itself.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from clique_client._runtime.base import Runtime
from clique_kernels import _host

RETRY_SECONDS = 0.005

# For each engine: whether its queued work may need more of this process than time.
needs_the_host: dict[object, Callable[[], bool]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def turn() -> Iterator[bool]:
    """Whether the block may free. If so, no collective is queued until it ends."""
    if _is_needed() or not _lock.acquire(blocking=False):
        yield False
        return
    try:
        _host.set_freeing(True)
        yield not _is_needed()
    finally:
        _host.set_freeing(False)
        _lock.release()


def _is_needed() -> bool:
    return any(needs() for needs in tuple(needs_the_host.values()))


class Lifetime:
    """When the last reference to this goes, and the GPU's queued work has run, `cleanup` runs."""

    def __init__(self, runtime: Runtime, cleanup: contextlib.ExitStack) -> None:
        weakref.finalize(self, _start_cleanup, runtime, cleanup, os.getpid()).atexit = False


def _start_cleanup(runtime: Runtime, cleanup: contextlib.ExitStack, pid: int) -> None:
    def run() -> None:
        while True:
            with turn() as allowed, runtime.selected():
                if allowed:
                    runtime.drain()
                    return cleanup.close()
            time.sleep(RETRY_SECONDS)

    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=run, name="clique-free", daemon=True).start()
