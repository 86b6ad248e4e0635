"""Gloo's connections between all ranks. They only move bytes."""

import contextlib
import datetime
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clique_client._core import process_state
from clique_client._core.errors import UnsupportedError
from clique_client._core.threads import Worker, in_a_thread
from clique_client._multinode.backoff import backoff
from clique_client._multinode.failure_detector import FailureDetector, died
from clique_kernels._host import Halted, awake_seconds

Parts = Sequence[tuple[int, Tensor]]  # with the peer that each goes to or comes from

_CONNECTING = datetime.timedelta(seconds=30)
_AT_ONCE = datetime.timedelta(milliseconds=1)
# When a wait of Gloo's runs out, it closes every connection. So the failure detector times them.
_FOR_EVER = datetime.timedelta(seconds=1e8)
# For a thread to come out of Gloo, as it must before the interpreter stops.
_GRACE_SECONDS = 0.3
_NAP_SECONDS = 0.05
# Each direction between two ranks has a connection of its own, and a thread on either side. Gloo
# picks it by the lowest bit of the tag.
_LANES = 2
# Gloo matches by tag and in order, and ends the process if a message is too long for its receive.
# No tag is a hash. That of a collective's data is its length, and that of a message its number.
SIGNATURE_TAG, _UNUSED_TAG, _DATA_TAGS, _MESSAGE_TAGS, _RANGE = 0, 1, 1 << 28, 1 << 29, 1 << 28


class Link:
    def __init__(self, detector: FailureDetector) -> None:
        self.rank, self.size = detector.rank, len(detector.roster.members)
        self.bytes_sent = 0
        self._detector = detector
        self._group: Any = None
        self._sender = Worker("clique-sends")
        self._severed = math.inf
        self._waiting: set[int] = set()  # the threads that are inside Gloo
        # Gloo's thread may use an unfinished transfer's memory until the link is severed.
        self._unfinished: dict[int, list[tuple[int, Any]]] = {}
        detector.on_halt.append(self._sever)

    def connect(self) -> None:
        """Gloo cannot be interrupted, and takes minutes to give up on a rank that has died."""
        detector, gloo = self._detector, dist.ProcessGroupGloo

        def connect() -> Any:
            process_state.join_at_exit()
            options = gloo._Options()
            options._threads, options._timeout = 1, _CONNECTING
            # Gloo's threads inherit this policy. Without it, they preempt the thread whose lock
            # they then spin on, which costs milliseconds a call when cores are few.
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            host = detector.mesh.host
            options._devices = [gloo.create_device(host, lazy_init=False) for _ in range(_LANES)]
            return gloo(_Addresses(detector), self.rank, self.size, options)

        try:
            self._group = in_a_thread(connect, "clique-gloo").result(detector.check)
        except RuntimeError as error:
            text = f"Gloo cannot connect rank {self.rank}, at {detector.mesh.host}: {error}"
            detector.suspect(UnsupportedError(text))
        detector.check()

    def post(self, verb: str, peer: int, tensor: Tensor, tag: int) -> Any:
        """Gloo's `Work`, which may be waited for once."""
        is_send = verb == "send"
        self.bytes_sent += is_send and tensor.nbytes
        lane = is_send == (self.rank < peer)
        try:
            return getattr(self._group, verb)([tensor], peer, tag * _LANES + lane)
        except (RuntimeError, AttributeError):
            self._detector.suspect(died([peer]))
            raise Halted from None

    def wait(self, peer: int, work: Any) -> None:
        """When a connection closes, Gloo ends the waits for transfers that have not begun. One
        whose first bytes have moved is forgotten, and its thread must be left behind."""
        self._waiting.add(thread := threading.get_ident())
        try:
            work.wait(_FOR_EVER)
        except RuntimeError:
            self._detector.suspect(died([peer]))
            raise Halted from None
        finally:
            self._waiting.discard(thread)
        if self._detector.halted:  # the program may have been told that its arrays are free
            raise Halted

    def start(self, verb: str, parts: Parts, tag: int | None = None) -> Callable[[], None]:
        """Begins a collective's sends or receives, and returns the function that waits for them."""
        started: list[tuple[int, Any]] = []
        self._unfinished[id(started)] = started
        for peer, part in parts:
            if nbytes := part.nbytes:
                own = _DATA_TAGS + nbytes % _RANGE if tag is None else tag
                started.append((peer, self.post(verb, peer, part, own)))

        def wait() -> None:
            for peer, work in started:
                self.wait(peer, work)
            self._unfinished.pop(id(started), None)

        return wait

    def send_aside(self, parts: Parts) -> Callable[[], None]:
        """Like `start`. If the peer is ready, Gloo writes the data in the thread that posts it, and
        here that is not the caller's."""
        task = self._sender.submit(lambda: self.start("send", parts))
        return lambda: task.result()()

    def exchange(self, sends: Parts, receives: Parts) -> None:
        for wait in (self.start("recv", receives), self.start("send", sends)):
            wait()

    def outwait(self, ended: Callable[[float], bool], thread: int | None) -> bool:
        """Waits for a job of that thread's. False if Gloo keeps the thread for good."""
        while not ended(_NAP_SECONDS):
            if awake_seconds() - self._severed > _GRACE_SECONDS and thread in self._waiting:
                return False
        return True

    def close(self) -> None:
        self._sender.drain()
        self._sender.stop()
        self._group = None

    def _sever(self) -> None:
        """Closes the connections, which Gloo does only on a timeout. It then touches no memory."""
        for lane in range(_LANES if (group := self._group) else 0):
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    room = torch.empty(1, device="cpu")
                    group.recv([room], peer, _UNUSED_TAG * _LANES + lane).wait(_AT_ONCE)
        self._unfinished.clear()
        self._severed = awake_seconds()


def message_tag(number: int) -> int:
    return _MESSAGE_TAGS + number % _RANGE


class _Addresses(dist.Store):  # type: ignore[misc]
    """As much of torch's store as Gloo needs. A lane has one key for each rank."""

    def __init__(self, detector: FailureDetector) -> None:
        super().__init__()
        self._detector = detector

    def set(self, key: str, value: bytes) -> None:
        """Waits for all ranks', so that a late one runs into no timeout of Gloo's."""
        lane, detector = key.rpartition("/")[0], self._detector
        detector.publish(lane, value.hex())
        for _ in backoff(math.inf):
            detector.check()
            if len(detector.notes[lane]) == len(detector.roster.members):
                return

    def get(self, key: str) -> bytes:
        lane, _, rank = key.rpartition("/")
        return bytes.fromhex(self._detector.notes[lane][int(rank)])

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        """`set` has."""
