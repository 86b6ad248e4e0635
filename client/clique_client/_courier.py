"""Keeps sends and receives going while their rank does something else."""

import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from clique_client._calls import Call
from clique_client._session import Session
from clique_kernels._host import Halted

# It yields what `Member.post` returns, and is resumed when that transfer has finished.
Errand = Generator[int, None, Any]

_PATIENT_NS = 50_000_000  # between looks at the timeout


class Delivery:
    """Like a future, which would take a tenth of a small transfer's time."""

    def __init__(self, call: Call, errand: Errand) -> None:
        self.call, self.errand = call, errand
        self.over = False
        self.result: Any = Halted  # unless the errand returns
        self._latch = threading.Lock()
        self._latch.acquire()

    def end(self) -> None:
        if not self.over:
            self.over = True
            self._latch.release()

    def wait(self, seconds: float) -> None:
        if self._latch.acquire(timeout=seconds):
            self._latch.release()


class Courier:
    """One thread at a time runs all the errands. Starting or waking one takes longer than a small
    transfer, so that is a caller who would only wait; or else the courier's own, which stays until
    it has had nothing to do for a twentieth of a second."""

    def __init__(self, session: Session, on_error: Callable[[BaseException], None]) -> None:
        self._member = session.member
        self._on_error = on_error
        self._lock = threading.RLock()
        self._waiting: dict[int, Delivery] = {}
        self._runner: object = None

    def idle(self) -> bool:
        return not self._waiting

    def start(self, call: Call, errand: Errand) -> Delivery:
        """The errand runs up to its first yield here, so transfers are posted in call order."""
        delivery = Delivery(call, errand)
        with self._lock:
            self._waiting[next(errand)] = delivery
            self._find_a_runner()
        return delivery

    def deliver(self, call: Call, errand: Errand) -> Any:
        """`start`, and then `wait`."""
        delivery, start = Delivery(call, errand), time.monotonic_ns()
        try:
            with self._lock:
                self._runner = self._runner or delivery
                self._waiting[next(errand)] = delivery
            while self._runner is delivery:
                finished = self._member.collect()
                with self._lock:
                    self._resume(finished)
                    if delivery.over:
                        self._runner = None
                        self._find_a_runner()
                    else:
                        self._check(call, start)
        except BaseException as error:
            if self._runner is delivery or self._runner is None:
                self._give_up(error)
            raise
        return self.wait(delivery)

    def wait(self, delivery: Delivery) -> Any:
        """What the errand returned. The timeout runs only while somebody waits."""
        start = time.monotonic_ns()
        while not delivery.over:
            self._check(delivery.call, start)
            delivery.wait(_PATIENT_NS / 1e9)
        if delivery.result is Halted:
            raise Halted
        return delivery.result

    def drain(self) -> None:
        while True:
            with self._lock:
                delivery = next(iter(self._waiting.values()), None)
            if delivery is None:
                return
            self.wait(delivery)

    def _check(self, call: Call, since_ns: int) -> None:
        if (waited := time.monotonic_ns() - since_ns) >= _PATIENT_NS:
            self._member.check_wait(call.signature(call.tag), waited)

    def _find_a_runner(self) -> None:
        if self._waiting and not self._runner:
            thread = threading.Thread(target=self._run, name="clique-courier", daemon=True)
            thread.start()
            self._runner = thread

    def _run(self) -> None:
        try:
            while True:
                finished = self._member.collect()
                with self._lock:
                    if not (finished or self._waiting):
                        self._runner = None
                        return
                    self._resume(finished)
        except BaseException as error:
            self._give_up(error)

    def _resume(self, finished: list[int]) -> None:
        for number in finished:
            delivery = self._waiting[number]
            try:
                self._waiting[next(delivery.errand)] = delivery
            except StopIteration as end:
                delivery.result = end.value
                delivery.end()
            del self._waiting[number]

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, Halted):
            self._on_error(error)
        with self._lock:
            for delivery in self._waiting.values():
                delivery.errand.close()
                delivery.end()
            self._waiting.clear()
            self._runner = None
