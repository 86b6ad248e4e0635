"""Keeps sends and receives going while their rank does something else."""

import threading
from collections.abc import Callable, Generator
from typing import Any

from clique_client._bootstrap.session import Session
from clique_client._calls.call import Call
from clique_client._core import process_state
from clique_client._core.threads import Task, start_thread
from clique_kernels._host import Halted, awake_seconds
from clique_proto.layout import Collective

# It yields what `Member.post` returns, and is resumed when that transfer has finished.
P2pOp = Generator[int, None, Any]

_PATIENT_SECONDS = 0.04  # between looks at the timeout


class P2pRequest(Task[Any]):
    def __init__(self, call: Call, p2p_op: P2pOp) -> None:
        super().__init__()
        self.call, self.p2p_op = call, p2p_op


class P2pProgress:
    """One thread runs all the p2p_ops. Starting it takes longer than a small transfer, so it stays
    until it has had nothing to do for a twentieth of a second."""

    def __init__(self, session: Session, on_error: Callable[[BaseException], None]) -> None:
        self.lost_a_send = False
        self._member = session.member
        self._on_error = on_error
        self._lock = threading.RLock()
        self._waiting: dict[int, P2pRequest] = {}
        self._runner: object = None
        self._last_progress = 0.0

    def idle(self) -> bool:
        return not self.pending()

    def pending(self) -> list[P2pRequest]:
        """Nobody waits for a refused call, which only keeps its place."""
        return [each for each in self._waiting.copy().values() if not each.call.is_refused]

    def start(self, call: Call, p2p_op: P2pOp) -> P2pRequest:
        """The op runs up to its first yield here, so transfers are posted in call order."""
        request = P2pRequest(call, p2p_op)
        with self._lock:
            self._waiting[next(p2p_op)] = request
            self._find_a_runner()
        return request

    def wait(self, request: P2pRequest) -> Any:
        """What the op returned. The timeout runs only while somebody waits."""
        if not request.done:
            start = awake_seconds()
            while not request.wait(_PATIENT_SECONDS):
                self._check(request.call, start)
                with self._lock:
                    self._find_a_runner()  # an interrupt may have kept one from starting
        if (result := request.result()) is Halted:
            raise Halted
        return result

    def drain(self) -> None:
        """When the process is exiting, it raises `Halted` if no peer matches what is left."""
        while pending := self.pending():
            for request in pending:
                self._check_exit()
                self.wait(request)

    def _check(self, call: Call, since: float) -> None:
        now = awake_seconds()
        if now - since < _PATIENT_SECONDS:
            return
        self._member.check_wait(call.signature(call.tag), round((now - since) * 1e9))
        self._check_exit()

    def _check_exit(self) -> None:
        still_ns = round((awake_seconds() - self._last_progress) * 1e9)
        if self._member.exit_grace_is_over(still_ns) and not any(
            self._member.matched(each.call.root) for each in self.pending()
        ):
            raise Halted

    def _find_a_runner(self) -> None:
        if self._waiting and not self._runner:
            runner = object()
            start_thread(lambda: self._run(runner), "clique-p2p")
            self._runner = runner

    def _run(self, runner: object) -> None:
        process_state.join_at_exit()
        with self._lock:
            if self._runner is not runner:  # its start was interrupted
                return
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
            request = self._waiting[number]
            try:
                self._waiting[next(request.p2p_op)] = request
            except StopIteration as end:
                request.finish(end.value)
            del self._waiting[number]
            self._last_progress = awake_seconds()

    def _give_up(self, error: BaseException) -> None:
        if not isinstance(error, Halted):
            self._on_error(error)
        with self._lock:
            self.lost_a_send |= any(d.call.collective is Collective.SEND for d in self.pending())
            for request in self._waiting.values():
                request.p2p_op.close()
                request.finish(Halted)
            self._waiting.clear()
            self._runner = None
