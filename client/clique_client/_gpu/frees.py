"""When GPU memory may be given back.

A free waits for the GPU and holds up the process's launches meanwhile. If ranks that are threads
replay graphs, one could then spin for another that cannot be queued. So while any of them has a
graph, nothing is freed.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Sized

from clique_client._runtime.base import Runtime

# The graphs of each engine that has a peer in this process.
graphs_among_threads: dict[object, Sized] = {}


def allowed() -> bool:
    return not any(tuple(graphs_among_threads.values()))


class Lifetime:
    """When the last reference to this goes, and the GPU's queued work has run, `cleanup` runs."""

    def __init__(self, runtime: Runtime, cleanup: contextlib.ExitStack) -> None:
        weakref.finalize(self, _start_cleanup, runtime, cleanup, os.getpid()).atexit = False


def _start_cleanup(runtime: Runtime, cleanup: contextlib.ExitStack, pid: int) -> None:
    def run() -> None:
        while not allowed():
            time.sleep(0.2)
        with runtime.selected():
            runtime.drain()
            cleanup.close()

    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=run, name="clique-free", daemon=True).start()
