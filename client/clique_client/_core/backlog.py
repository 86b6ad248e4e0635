"""Jobs that run in the background, one at a time, in the order in which they were given."""

import os
import threading
from collections.abc import Callable

from clique_client._core import process_state
from clique_client._core.errors import CLOSED, FORKED, CliqueError
from clique_client._core.threads import Task, Worker


class Backlog:
    """The process does not exit before its jobs have ended: peers may need them, and a thread
    that is inside torch when the interpreter stops takes the process down.

    `interrupt` must make all jobs end soon. It is called if the process is exiting on an error.
    An owner that is itself in `process_state.present` sees to that, and gives none.
    """

    def __init__(self, interrupt: Callable[[str], None] | None = None) -> None:
        self._interrupt = interrupt
        self._worker = Worker("clique-calls")
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._pid = os.getpid()

    def idle(self) -> bool:
        return self._worker.idle()

    def submit(self, function: Callable[[], None]) -> Task[None]:
        """A job given by the callback of another's task runs at once, ahead of the rest.

        So the callback may wait for it. And it has the same place as on a rank where that task
        was already done, so that the callback ran in the caller's thread.
        """
        self.refuse_if_forked()
        if threading.current_thread() is self._thread:
            (task := Task[None]()).run(function)
            return task

        def run() -> None:
            self._thread = threading.current_thread()
            function()

        with self._lock:
            if self._stopped:
                raise CliqueError(CLOSED)
            process_state.queues.add(self)
            return self._worker.submit(run)

    def drain(self) -> None:
        """Wait for every job so far, and for its callbacks."""
        if not self._worker.idle() and threading.current_thread() is not self._thread:
            self.refuse_if_forked()
            self._worker.drain()

    def stop(self) -> None:
        """Ends the thread after the jobs that it has been given."""
        if os.getpid() == self._pid:
            with self._lock:
                if not self._stopped and self._worker.thread:
                    self._worker.submit(lambda: process_state.queues.discard(self))
                self._stopped = True
                self._worker.stop()

    def refuse_if_forked(self) -> None:
        if os.getpid() != self._pid:
            raise CliqueError(FORKED)

    def start_exit(self, uncaught: BaseException | None) -> None:
        if uncaught and self._interrupt and not self.idle():
            self._interrupt(f"it is exiting on {type(uncaught).__name__}")

    def close_at_exit(self) -> None:
        """Its owner may still have a last job for it."""

    def finish_at_exit(self) -> None:
        self.drain()

    def disown(self) -> None:
        """It knows its process."""
