"""Raises KeyboardInterrupt at a chosen one of the points where Python runs signals' handlers."""

import _thread
import contextlib
import signal
import sys
import threading

import pytest


class _Raiser:
    # A subscript, unlike a call, is not followed by a look for signals.
    __getitem__ = staticmethod(_thread.interrupt_main)


class interrupting_at:
    """Gives a list, which has the place once the interrupt has landed. Main thread only.

    The handler raises its own signal again as it returns, and so runs at every such point.
    """

    def __init__(self, point):
        self._left, self._landed, self._raiser = point, [], _Raiser()

    def __enter__(self):
        # One that lands in a finalizer is only printed.
        self._hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        signal.signal(signal.SIGUSR1, self._handle)
        self._raiser[signal.SIGUSR1]
        return self._landed

    def __exit__(self, *_):
        self._left, sys.unraisablehook = -1, self._hook

    def _handle(self, number, frame):
        if self._left < 0:
            return
        if frame.f_code.co_filename != __file__:
            self._left -= 1
        if self._left < 0:
            self._landed.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt(self._landed[0])
        self._raiser[number]


def _with_leaks_a_lock(point):
    lock = threading.Lock()
    # Code in this file is never interrupted.
    code = compile("with lock: pass", "probe", "exec")
    with contextlib.suppress(KeyboardInterrupt), interrupting_at(point):
        exec(code, {"lock": lock})
    return lock.locked()


def require_whole_with_statements():
    before = signal.getsignal(signal.SIGUSR1)
    leaks = any(map(_with_leaks_a_lock, range(8)))
    signal.signal(signal.SIGUSR1, before)
    if leaks:
        pytest.skip("in this Python an interrupt can land between `with`'s __enter__ and its body")
