"""Keeps sends and receives going while their rank does something else."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from clique_client._calls import Call
from clique_client._session import Session
from clique_kernels._host import Halted

# It yields what `Member.post` returns, and is resumed when that transfer has finished.
Errand = Generator[int, None, Any]


@dataclass
class Delivery:
    call: Call
    future: Future[Any]
    errand: Errand


class Courier:
    """Its thread exists only while there are errands."""

    def __init__(self, session: Session, on_error: Callable[[BaseException], None]) -> None:
        self._member = session.member
        self._on_error = on_error
        self._lock = threading.RLock()
        self._waiting: dict[int, Delivery] = {}
        self._running = False

    def idle(self) -> bool:
        return not self._running

    def start(self, call: Call, errand: Errand) -> Delivery:
        """The errand runs up to its first yield here, so transfers are posted in call order."""
        delivery = Delivery(call, Future(), errand)
        with self._lock:
            self._waiting[next(errand)] = delivery
            if not self._running:
                threading.Thread(target=self._run, name="clique-courier", daemon=True).start()
                self._running = True
        return delivery

    def wait(self, delivery: Delivery) -> Any:
        """What the errand returned. The timeout runs only while somebody waits."""
        start = time.monotonic_ns()
        while True:
            try:
                return delivery.future.result(0.05)
            except TimeoutError:
                call = delivery.call
                self._member.check_wait(call.signature(call.tag), time.monotonic_ns() - start)

    def drain(self) -> None:
        while True:
            with self._lock:
                delivery = next(iter(self._waiting.values()), None)
            if delivery is None:
                return
            self.wait(delivery)

    def _run(self) -> None:
        try:
            while self._resume(self._member.collect()):
                pass
        except BaseException as error:
            if not isinstance(error, Halted):
                self._on_error(error)
            with self._lock:
                for delivery in self._waiting.values():
                    delivery.errand.close()
                    delivery.future.set_exception(Halted())
                self._waiting.clear()
                self._running = False

    def _resume(self, finished: list[int]) -> bool:
        with self._lock:
            for number in finished:
                delivery = self._waiting[number]
                try:
                    self._waiting[next(delivery.errand)] = delivery
                except StopIteration as end:
                    delivery.future.set_result(end.value)
                del self._waiting[number]
            self._running = bool(self._waiting)
            return self._running
