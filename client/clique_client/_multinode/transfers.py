"""Waits for Gloo's transfers that always end.

When a connection closes, Gloo ends the waits for transfers that have not begun. One whose first
bytes have moved is forgotten, and nothing can interrupt the wait for it. So only threads that can
be left behind wait inside Gloo.
"""

import contextlib
import datetime
import queue
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

# When a wait of Gloo's runs out, it closes every connection. Timeouts are the watch's job.
_FOR_EVER = datetime.timedelta(seconds=1e8)
# For a thread to come out of Gloo, as it must before the interpreter stops.
_GRACE_SECONDS = 0.5
_SEVERED = object()


class BrokenLinkError(Exception):
    def __init__(self, peer: int) -> None:
        self.peer = peer


class Transfer(NamedTuple):
    """It may be waited for once."""

    peer: int
    work: Any

    def end_within(self, longest: datetime.timedelta) -> bool:
        """Whether it arrived. If the time runs out, all the link's connections close."""
        try:
            self.work.wait(longest)
        except RuntimeError:
            return False
        return True


class _Waiter:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Sequence[Transfer]] = queue.SimpleQueue()
        self.news: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.peer = 0  # of the transfer that it is at
        threading.Thread(target=self._run, name="clique-transfers", daemon=True).start()

    def arrived(self, seconds: float | None) -> bool:
        with contextlib.suppress(queue.Empty):
            news = self.news.get(timeout=seconds)
            return (self.news.get(timeout=_GRACE_SECONDS) if news is _SEVERED else news) is True
        return False

    def _run(self) -> None:
        while transfers := self.jobs.get():
            arrived = all(map(self._await, transfers))
            del transfers  # they hold the call's arrays
            self.news.put(arrived)

    def _await(self, transfer: Transfer) -> bool:
        self.peer = transfer.peer
        return transfer.end_within(_FOR_EVER)


class Waiters:
    """Of one link."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Waiter] = []
        self._busy: set[_Waiter] = set()
        self._severed = False

    def wait(self, transfers: Sequence[Transfer], seconds: float | None = None) -> None:
        if not transfers:
            return
        with self._lock:
            waiter = self._idle.pop() if self._idle else _Waiter()
            self._busy.add(waiter)
            if self._severed:
                waiter.news.put(_SEVERED)
        waiter.peer = transfers[0].peer
        waiter.jobs.put(transfers)
        arrived = waiter.arrived(seconds)
        with self._lock:
            self._busy.remove(waiter)
            if arrived and not self._severed:
                self._idle.append(waiter)
                return
        waiter.jobs.put(())
        if not arrived:
            raise BrokenLinkError(waiter.peer)

    def release(self) -> None:
        """The connections have closed, so Gloo touches no more memory."""
        with self._lock:
            if not self._severed:
                self._severed = True
                for waiter in self._busy:
                    waiter.news.put(_SEVERED)
                while self._idle:
                    self._idle.pop().jobs.put(())
