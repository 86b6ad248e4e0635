"""What happens to a process's ranks when it exits or forks."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import ClassVar, Protocol

from clique_kernels import _host

_LAST_THREAD_SECONDS = 5


class Resident(Protocol):
    """At exit, all take each of the first three steps before any takes the next."""

    def start_exit(self, uncaught: BaseException | None) -> None:
        """Must not wait."""

    def close_at_exit(self) -> None: ...
    def finish_at_exit(self) -> None: ...
    def disown(self) -> None: ...


# Every rank of this process that has not finished leaving its clique.
present: set[Resident] = set()
# Queues of calls that those ranks have yet to be given.
queues: set[Resident] = set()
_ending = weakref.WeakKeyDictionary[threading.Thread, None]()
# For each rank that has left: the failure of its queued calls, until the program has been told.
unreported: dict[object, Exception] = {}


class Finalizer:
    """Runs a function once: when it is called, or when its owner goes. At exit it does nothing.

    `weakref.finalize` walks its table at exit. If a thread of ours changed that table meanwhile,
    the walk would raise, and the program's own finalizers would be skipped.
    """

    exiting = False
    _pending: ClassVar[dict["Finalizer", Callable[[], object]]] = {}

    def __init__(self, owner: object, function: Callable[..., object], *arguments: object) -> None:
        self._owner = weakref.ref(owner, self)
        self._pending[self] = functools.partial(function, *arguments)

    def __call__(self, _: object = None) -> None:
        if (function := self._pending.pop(self, None)) and not self.exiting:
            function()

    def cancel(self) -> None:
        self._pending.pop(self, None)


def join_at_exit() -> None:
    """For a thread that ends when its rank has left, and on the way out frees what it held. The
    process would abort if the interpreter ended it in a destructor of ours or of torch's."""
    _ending[threading.current_thread()] = None


def warn(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # it has been closed
        print(f"clique: {text}", file=sys.stderr, flush=True)


def _leave_all(uncaught: BaseException | None) -> bool:
    """Peers may need this process's queued work, so it lives until that is done or has failed.

    Returns whether a failure has come to light that the program never saw.
    """
    for resident in (*queues, *present):
        resident.start_exit(uncaught)
    for residents in (queues, present):
        leaving = list(residents)
        for resident in leaving:
            resident.close_at_exit()
        for resident in leaving:
            resident.finish_at_exit()
    for reference in _ending.keyrefs():  # a copy made at once, since threads may still be added
        if thread := reference():
            thread.join(_LAST_THREAD_SECONDS)
    failures = list(unreported.values())
    unreported.clear()
    for failure in failures:
        warn(f"a queued call failed, and nothing raised it: {type(failure).__name__}: {failure}")
    return bool(failures)


@atexit.register
def _leave() -> None:
    Finalizer.exiting = True
    if _leave_all(getattr(sys, "last_value", None)):
        _host.fail_at_exit()


def _leave_child() -> None:
    """A forked child of multiprocessing's ends with `os._exit`, which runs no other hook."""
    error = sys.exception()
    threading._shutdown()  # type: ignore[attr-defined]  # its next step: they may be ranks too
    uncaught, status = (None, error.code) if isinstance(error, SystemExit) else (error, error)
    if _leave_all(uncaught) and not (status or _child_status()):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


def _child_status() -> object:
    """From Python 3.13 the hooks run after the child's exception has become a status, which only
    the frame that is about to call `os._exit` has."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    names = ("multiprocessing.popen_fork", "multiprocessing.forkserver")
    starter = next((f for f in frames if f.f_globals.get("__name__") in names), None)
    return starter.f_locals.get("code") if starter and sys.version_info >= (3, 13) else None


def _hook_into_child(_: object = None) -> None:
    if multiprocessing.get_start_method(allow_none=True) != "spawn":  # which exits as usual
        multiprocessing.util.Finalize(None, _leave_child, exitpriority=-sys.maxsize)


def _disown_all() -> None:
    for residents in (queues, present):
        while residents:
            residents.pop().disown()
    unreported.clear()
    _host.forget_watchdog()


os.register_at_fork(after_in_child=_disown_all)
multiprocessing.util.register_after_fork(_hook_into_child, _hook_into_child)
if multiprocessing.parent_process():
    _hook_into_child()
