"""Work on other threads, which a signal's handler cannot leave half arranged.

A handler's exception can land after any call in the main thread. `threading.Condition`, and with it
`Event`, `Thread.start` and `concurrent.futures`, may then keep a lock for good. What the main
thread runs here uses only locks and queues that are written in C, and waits in short naps.
"""

import _thread
import contextlib
import copy
import functools
import math
import mmap
import threading
import traceback
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from clique_client._core.errors import CliqueError
from clique_kernels._host import Halted, JobQueue, awake_seconds

T = TypeVar("T")
NAP_SECONDS = 0.01
_THREAD_BYTES = 32 << 20
_STARTING_SECONDS = 60


class Task(Generic[T]):
    """The result of a function that some thread runs."""

    _result: T

    def __init__(self) -> None:
        self.done = False
        self._error: BaseException | None = None
        self._callbacks: deque[Callable[[], object]] = deque()
        self._latch = threading.Lock()
        self._latch.acquire()

    def run(self, function: Callable[[], T]) -> None:
        try:
            self.finish(function())
        except BaseException as error:
            self.fail(error)

    def finish(self, result: T) -> None:
        if not self.done:
            self._result = result
            self._end()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self._error = _without_frames(error)
            self._end()

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it has ended by then."""
        if not self.done:
            deadline = awake_seconds() + seconds
            while not self.done and (left := deadline - awake_seconds()) > 0:
                if self._latch.acquire(timeout=min(left, 4 * NAP_SECONDS)):
                    self._latch.release()
        return self.done

    def result(self, check: Callable[[], object] | None = None) -> T:
        """Calls `check` about every 10 ms while it waits, and gives up if that raises."""
        while not self.wait(NAP_SECONDS if check else math.inf):
            assert check
            check()
        if self._error:
            raise _without_frames(self._error)
        return self._result

    def then(self, callback: Callable[[], object]) -> None:
        """It runs in the thread that ends the task, or at once if that has happened."""
        self._callbacks.append(callback)
        if self.done:
            self._call_back()

    def _end(self) -> None:
        self.done = True
        self._latch.release()
        self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            with contextlib.suppress(IndexError):  # another thread has taken it
                self._callbacks.popleft()()


def _without_frames(error: BaseException) -> BaseException:
    """A copy. A traceback's frames have the task, so they would form a cycle, which keeps their
    arrays and shared memory until the collector finds it. They stay as text, in a note."""
    try:
        bare = copy.copy(error)
        if error.__traceback__ and not isinstance(error, CliqueError | Halted):
            bare.add_note("On Clique's thread:\n" + "".join(traceback.format_exception(error)))
    except Exception:  # it cannot be copied, and the task must still end
        return error
    return bare


def start_thread(function: Callable[[], object], name: str) -> threading.Thread:
    """A daemon thread, so that the interpreter's exit reaches the hooks that end its waits.

    After an interrupt here it may or may not run.
    """
    thread, started = threading.Thread(target=function, name=name, daemon=True), Task[None]()
    # One that gets its stack and then no memory ends without a word, and `start` waits for ever.
    mmap.mmap(-1, _THREAD_BYTES, mmap.MAP_PRIVATE, prot=0).close()
    _thread.start_new_thread(started.run, (thread.start,))
    if not started.wait(_STARTING_SECONDS):
        raise MemoryError("a new thread did not start")
    started.result()
    return thread


def in_a_thread(function: Callable[[], T], name: str) -> Task[T]:
    task = Task[T]()
    start_thread(lambda: task.run(function), name)
    return task


class Worker:
    """Runs jobs one at a time, in the order given. Its thread starts with the first."""

    def __init__(self, name: str = "clique-worker") -> None:
        self.thread: threading.Thread | None = None
        self._name = name
        self._jobs = JobQueue()
        self._lock = threading.RLock()

    def idle(self) -> bool:
        return not self._jobs.finished < self._jobs.pushed

    def set_eager(self, is_eager: bool) -> None:
        """Of the thread that is running: see `JobQueue` in `bindings/engine.h`."""
        self._jobs.is_eager = is_eager

    def push(self, job: Callable[[], object]) -> Callable[..., bool]:
        """The job must not raise. The result waits for it, for ever or for some seconds, and says
        whether it has ended.

        A job's arrays go before it counts as ended. Exit waits no longer than that, and the process
        aborts if the interpreter ends a thread in a tensor's destructor.
        """
        with self._lock:
            if self.thread is None:
                # A thread whose start was interrupted is left with a queue that nobody fills.
                self.stop()
                self._jobs = JobQueue()
                self.thread = start_thread(self._jobs.serve, self._name)
            return functools.partial(self._jobs.wait, self._jobs.push(job))

    def submit(self, function: Callable[[], T]) -> Task[T]:
        """Like `push`, for a job that has a result or may raise."""
        task = Task[T]()
        self.push(functools.partial(task.run, function))
        return task

    def drain(self) -> None:
        """Wait for every job so far, and for its callbacks."""
        jobs = self._jobs
        jobs.wait(jobs.pushed)

    def stop(self) -> None:
        """Ends the thread after the jobs that it has been given. Another job starts a new one."""
        with self._lock:
            self.thread = None
            self._jobs.push(None)
