"""Jobs that run in the background, one at a time, in the order in which they were given."""

import atexit
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from clique_client._dispatcher import CLOSED, FORKED
from clique_client._errors import CliqueError
from clique_client._runtime.worker import Job, settle


class Backlog:
    """The process does not exit before its jobs have ended: peers may need them, and a thread
    that is inside torch when the interpreter stops takes the process down.

    `interrupt` must make all jobs end soon. It is called if the process is exiting on an error.
    """

    def __init__(self, interrupt: Callable[[str], None]) -> None:
        self._interrupt = interrupt
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._pending = 0
        self._stopped = False
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None

    def idle(self) -> bool:
        return not self._pending

    def submit(self, function: Callable[[], object]) -> Future[None]:
        """A job given by the callback of another's future runs at once, ahead of the rest.

        So the callback may wait for it. And it has the same place as on a rank where that future
        was already done, so that the callback ran in the caller's thread.
        """
        future: Future[None] = Future()
        self.refuse_if_forked()
        if threading.current_thread() is self._thread:
            settle(future, function)
            return future
        with self._changed:
            if self._stopped:
                raise CliqueError(CLOSED)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="clique-calls", daemon=True)
                self._thread.start()
                atexit.register(self._finish_at_exit)
            self._pending += 1
            self._jobs.put((future, function))
        return future

    def drain(self) -> None:
        """Wait for every job so far, and for its callbacks."""
        if self._pending and threading.current_thread() is not self._thread:
            self.refuse_if_forked()
            with self._changed:
                self._changed.wait_for(self.idle)

    def stop(self) -> None:
        """Ends the thread after the jobs that it has been given."""
        if os.getpid() == self._pid:
            with self._changed:
                self._stopped = True
                self._jobs.put(None)

    def refuse_if_forked(self) -> None:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)

    def _run(self) -> None:
        while job := self._jobs.get():
            settle(*job)
            del job  # it holds the call's arrays
            with self._changed:
                self._pending -= 1
                self._changed.notify_all()
        atexit.unregister(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        if os.getpid() == self._pid and self._thread:
            if self._pending and (uncaught := getattr(sys, "last_value", None)):
                self._interrupt(f"it is exiting on {type(uncaught).__name__}")
            self.drain()


def in_a_thread(function: Callable[[], object], name: str) -> Future[None]:
    future: Future[None] = Future()
    threading.Thread(target=settle, args=(future, function), name=name, daemon=True).start()
    return future
