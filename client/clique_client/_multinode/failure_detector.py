"""Finds out that a clique across nodes has failed and whose fault it is, and tells every rank.

A rank mostly waits for one that is itself waiting. So neither a node's own clique nor Gloo has a
timeout: this asks all ranks how far they are, and names those that have not arrived.
"""

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from clique_client._calls.call import Call
from clique_client._calls.failure_report import name_ranks
from clique_client._core import errors
from clique_client._core.errors import (
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
)
from clique_client._engine.base import abort_reason
from clique_client._multinode.backoff import backoff
from clique_client._multinode.heartbeat import Heartbeat
from clique_client._multinode.requests import BrokenLinkError
from clique_client._multinode.signatures import describe, difference, sign
from clique_kernels._host import awake_seconds

FAILURES = (PeerLostError, CollectiveTimeoutError, MismatchError, AbortedError)

# All in seconds.
_TICK = 0.05
_PING_EVERY = 0.25  # by a rank that has been waiting that long
_ANSWERING = 1.0  # a rank that takes longer is taken for stopped
CAUSE_DELAY = 3.0  # how long the cause of a failure may arrive after its effect
_STUCK = 60.0  # past the timeout, for a call that every rank is in


@dataclass(eq=False)
class _Wait:
    describe: Callable[[], str]
    number: int | None  # of a collective
    peer: int | None  # of a send or recv
    since: float = field(default_factory=awake_seconds)
    late_check: tuple[int, float] | None = None  # a ping sent after the timeout, and when
    peer_left: float | None = None  # when the peer was seen to have left


class FailureDetector:
    def __init__(self, heartbeat: Heartbeat, neighbours: Sequence[int], timeout: float) -> None:
        """`neighbours` are the ranks of this node."""
        self.heartbeat = heartbeat
        self.timeout = timeout
        self.error: CliqueError | None = None
        self.on_failure: list[Callable[[], object]] = []  # each ends some waits
        self.check_node: Callable[[], None] = lambda: None
        self._rank = heartbeat.link.rank
        self._neighbours = neighbours
        self._lock = threading.RLock()
        self._waits: set[_Wait] = set()
        heartbeat.is_waiting = functools.partial(bool, self._waits)
        self._pinged = -_PING_EVERY
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="clique-detector", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.error:
            raise self.failure() from None

    def failure(self) -> CliqueError:
        assert self.error
        with self._lock:  # until Gloo has let go of the call's arrays
            return copy.copy(self.error)

    def fail(self, error: CliqueError) -> None:
        """The first error stands. Every rank passes it on before it does what others would see."""
        with self._lock:
            if self.error is None:
                self.error = copy.copy(error)
                culprits = getattr(error, "ranks", [])
                self.heartbeat.report_failure(type(error).__name__, str(error), culprits)
                for end_waits in self.on_failure:
                    end_waits()

    def abort(self, reason: str) -> None:
        self.fail(AbortedError(f"rank {self._rank} aborted the clique: {reason}"))

    def mismatch(self, text: str) -> NoReturn:
        self.fail(error := MismatchError(text))
        raise error

    def poll(self) -> None:
        self.heartbeat.poll()
        if self.heartbeat.failures and not self.error:
            name, text, culprits = next(iter(self.heartbeat.failures.copy().values()))
            kind = getattr(errors, name, CliqueError)
            self.fail(kind(text, culprits) if culprits else kind(text))

    @contextlib.contextmanager
    def waiting(
        self, describe: Callable[[], str], *, number: int | None = None, peer: int | None = None
    ) -> Iterator[None]:
        """Times the block, and guards it."""
        self._waits.add(wait := _Wait(describe, number, peer))
        try:
            with self.guarding(describe):
                yield
        finally:
            self._waits.discard(wait)

    def waiting_for_peer(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """The timeout of a send or recv runs only while somebody waits."""
        return self.waiting(lambda: describe(sign(call, call.tag)), peer=call.root)

    @contextlib.contextmanager
    def guarding(self, describe: Callable[[], str] = lambda: "a call") -> Iterator[None]:
        """What goes wrong in the block fails the clique."""
        try:
            yield
        except BrokenLinkError as error:
            self._trace_loss([error.peer], describe())
        except FAILURES as error:
            self._trace(error, describe())
        except BaseException as error:
            if not (self.error and isinstance(error, Exception)):
                self.abort(abort_reason(error))
                raise
        else:
            return
        self.check()

    def ping_all(self) -> None:
        """A death shows only when something is sent to the dead."""
        if (now := awake_seconds()) - self._pinged >= _PING_EVERY:
            self._pinged = now
            self.heartbeat.ping(self.heartbeat.link.peers)

    def await_cause(self) -> None:
        """After an effect of a failure, give its cause time to arrive."""
        for _ in backoff(CAUSE_DELAY):
            self.poll()
            if self.error:
                return

    def close(self, shrunk: bool = False) -> None:
        self._stopped.set()
        self._thread.join()
        with self._lock:
            self.on_failure, self.check_node = [], lambda: None
            self.heartbeat.close(shrunk)

    def _trace(self, error: CliqueError, call: str) -> None:
        """An error of this node's own clique."""
        if not self.error:
            error = renumber(error, self._neighbours)
            if isinstance(error, PeerLostError):
                self._trace_loss(error.ranks, call)
            elif isinstance(error, AbortedError):
                self.await_cause()
            self.fail(error)

    def _trace_loss(self, suspects: list[int], call: str) -> None:
        """They may only have reacted to a failure. If so, its report is ahead of their end."""
        heartbeat = self.heartbeat
        for _ in backoff(CAUSE_DELAY):
            heartbeat.ping(suspects)
            gone = all(r in heartbeat.unreachable or r in heartbeat.departures for r in suspects)
            self.poll()
            if gone or self.error:
                break
        self._fail_for_loss(suspects, call)

    def _fail_for_loss(self, ranks: list[int], call: str) -> None:
        if dead := [rank for rank in ranks if rank not in self.heartbeat.departures]:
            text = f"{name_ranks(dead)} died, exited without closing, or cannot be reached"
            self.fail(PeerLostError(text, dead))
        else:
            self.fail(PeerLostError(f"{name_ranks(ranks)} left the clique before {call}", ranks))

    def _run(self) -> None:
        while not self._stopped.wait(_TICK):
            now, waits = awake_seconds(), self._waits.copy()
            if any(now - wait.since >= _PING_EVERY for wait in waits):
                self.ping_all()
            unreachable = self.heartbeat.unreachable.copy()  # first: final messages come before it
            self.poll()
            if not self.error:
                with contextlib.suppress(CliqueError), self.guarding():
                    self.check_node()
                self._judge_calls()
                for wait in waits & self._waits:
                    self._judge_losses(wait, unreachable, now)
                    if now - wait.since >= self.timeout:
                        self._judge_timeout(wait, now)

    def _judge_calls(self) -> None:
        calls, signed = self.heartbeat.progress
        for peer, (_, theirs, _) in self.heartbeat.answers.copy().items():
            if theirs.calls == calls and signed and theirs.signed not in (signed, b""):
                self.fail(MismatchError(difference(self._rank, signed, peer, theirs.signed)))

    def _judge_losses(self, wait: _Wait, unreachable: set[int], now: float) -> None:
        departures = self.heartbeat.departures.copy()
        lost = unreachable - departures.keys()
        if wait.number is not None:
            lost |= {rank for rank, (calls, _) in departures.items() if calls <= wait.number}
        elif wait.peer is not None and wait.peer in departures:
            wait.peer_left = wait.peer_left or now
            if (
                now - wait.peer_left >= CAUSE_DELAY
            ):  # its last message may still have been on the way
                lost.add(wait.peer)
        if lost:
            self._fail_for_loss(sorted(lost), wait.describe())

    def _judge_timeout(self, wait: _Wait, now: float) -> None:
        late = [wait.peer] if wait.peer is not None else self._late_ranks(wait, now)
        waited = f"rank {self._rank} waited {now - wait.since:.3g} s"
        if late:
            text = f"{name_ranks(late)} did not arrive at {wait.describe()}: {waited}"
            self.fail(CollectiveTimeoutError(text, late))
        elif now - wait.since >= 2 * self.timeout + _STUCK:
            text = f"every rank is in {wait.describe()}, but it does not end: {waited}"
            self.fail(CollectiveTimeoutError(text))

    def _late_ranks(self, wait: _Wait, now: float) -> list[int]:
        """The ranks that are stopped or have not begun the call, once that is known."""
        heartbeat = self.heartbeat
        peers = [peer for peer in heartbeat.link.peers if peer not in heartbeat.departures]
        ping, when = wait.late_check = wait.late_check or (heartbeat.ping(peers), now)
        answers = {r: each for r, each in heartbeat.answers.copy().items() if each.ping >= ping}
        if not answers.keys() >= set(peers) and now - when < _ANSWERING:
            return []
        wait.late_check = None
        begun = {r for r, each in answers.items() if each.progress.calls > (wait.number or 0)}
        late = [peer for peer in peers if peer not in begun]
        # Culprits are left out of `shrink`, so spare those that are held up in an earlier call.
        return [peer for peer in late if not (peer in answers and answers[peer].is_waiting)] or late


def renumber(error: CliqueError, ranks: Sequence[int]) -> CliqueError:
    """The error of a clique of these ranks, with their numbers in the larger one."""

    def replace(found: re.Match[str]) -> str:
        numbers = (ranks[n] if n < len(ranks) else n for n in map(int, found[2].split(", ")))
        return f"{found[1]} {', '.join(map(str, numbers))}"

    text = re.sub(r"\b(ranks?|peer) (\d+(?:, \d+)*)", replace, str(error))
    if isinstance(error, PeerLostError | CollectiveTimeoutError):
        return type(error)(text, [ranks[rank] for rank in error.ranks])
    return type(error)(text)
