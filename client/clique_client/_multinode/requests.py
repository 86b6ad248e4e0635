"""Waits for Gloo's transfers that always end.

When a connection closes, Gloo ends the waits for transfers that have not begun. One whose first
bytes have moved is forgotten, and nothing can interrupt the wait for it. So only threads that can
be left behind wait inside Gloo.
"""

import datetime
import math
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from clique_client._core.threads import Worker
from clique_kernels._host import awake_seconds

# When a wait of Gloo's runs out, it closes every connection. So the failure detector times them.
_FOR_EVER = datetime.timedelta(seconds=1e8)
# For a thread to come out of Gloo, as it must before the interpreter stops.
_GRACE_SECONDS = 0.5
_NAP_SECONDS = 0.05


class BrokenLinkError(Exception):
    def __init__(self, peer: int) -> None:
        self.peer = peer


class Request(NamedTuple):
    """A send or receive that Gloo has been given. It may be waited for once."""

    peer: int
    work: Any

    def end_within(self, longest: datetime.timedelta) -> bool:
        """Whether it arrived. If the time runs out, all the link's connections close."""
        try:
            self.work.wait(longest)
        except RuntimeError:
            return False
        return True


class Waiters:
    """The threads that wait for one link's requests."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._severed = False

    def wait(self, requests: Sequence[Request], seconds: float = math.inf) -> None:
        if not (pending := deque(requests)):
            return

        def await_all() -> None:
            while pending and pending[0].end_within(_FOR_EVER):
                pending.popleft()

        with self._lock:
            worker = self._idle.pop() if self._idle else Worker("clique-transfers")
        wait, deadline = worker.push(await_all), awake_seconds() + seconds
        while not wait(_NAP_SECONDS) and (now := awake_seconds()) < deadline:
            if self._severed:
                deadline = min(deadline, now + _GRACE_SECONDS)
        with self._lock:
            if not (pending or self._severed):
                self._idle.append(worker)
                return
        worker.stop()
        if unfinished := pending.copy():
            raise BrokenLinkError(unfinished[0].peer)

    def release(self) -> None:
        """The connections have closed, so Gloo touches no more memory."""
        with self._lock:
            self._severed = True
            while self._idle:
                self._idle.pop().stop()
