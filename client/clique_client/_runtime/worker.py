"""An ordered queue of host work."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

Job = tuple[Future[None], Callable[[], object]]


class Worker:
    """A daemon thread, so that the interpreter's exit reaches the hooks that end its waits."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="clique-worker", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], object]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((future, function))
        return future

    def stop(self) -> None:
        """Ends the thread after the jobs that it has been given."""
        self._jobs.put(None)

    def _run(self) -> None:
        while job := self._jobs.get():
            settle(*job)
            del job  # it holds the call's arrays


def settle(future: Future[None], function: Callable[[], object]) -> None:
    try:
        function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
