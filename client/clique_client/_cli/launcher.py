"""Start the ranks of a job, and see them to their end."""

import contextlib
import math
import os
import signal
import time
import uuid
from collections.abc import Callable, Sequence

from clique_client._bootstrap.launcher import RESPAWN_COUNT, free_port
from clique_client._calls.failure_report import name_ranks
from clique_client._cli.messages import say
from clique_client._cli.mps import private_mps
from clique_client._cli.sessions import Sessions
from clique_client._cli.signals import caught, signal_name

DEFAULT_GRACE = 10.0

_LOOPBACK = "127.0.0.1"
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGCHLD, signal.SIGTSTP, signal.SIGUSR1, signal.SIGUSR2)


def launch(
    command: Sequence[str],
    size: int,
    *,
    mps: bool = False,
    grace: float = DEFAULT_GRACE,
    gpus: int = 0,
    respawn: int = 0,
) -> int:
    """Run `size` ranks of `command` and return the job's exit status. Main thread only.

    With `gpus`, the ranks are dealt round that many. Each may be started `respawn` more times.
    """
    numbers = {*_STOPPING, *_OTHERS}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        numbers.remove(signal.SIGHUP)
    # Unwinds in reverse: the ranks end, then their MPS server, and only then may a signal
    # interrupt the launcher again.
    with contextlib.ExitStack() as stack:
        wait = stack.enter_context(caught(numbers))
        shared = {**os.environ, **_job_variables(size)}
        if mps:
            shared |= stack.enter_context(private_mps())
        sessions = stack.enter_context(Sessions())

        def start(rank: int, respawns: int) -> int:
            own = _rank_variables(rank, gpus or size) | {RESPAWN_COUNT: str(respawns)}
            return sessions.start(command, shared | own)

        return _Supervisor(sessions, start, size, grace, respawn).watch(wait)


def _job_variables(size: int) -> dict[str, str]:
    variables = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "ROLE_WORLD_SIZE": str(size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(free_port(_LOOPBACK)),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        # The launcher hosts no store, so torch.distributed's rank 0 has to.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = "1"
    return variables


def _rank_variables(rank: int, devices: int) -> dict[str, str]:
    return {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(rank % devices)}


class _Supervisor:
    """Decides when the job is over and with what status. `Sessions` ends what is left of it."""

    def __init__(
        self,
        sessions: Sessions,
        start: Callable[[int, int], int],
        size: int,
        grace: float,
        most_respawns: int,
    ) -> None:
        self._sessions = sessions
        self._start = start
        self._running = {rank: start(rank, 0) for rank in range(size)}
        self._respawns = [0] * size
        self._most_respawns = most_respawns
        self._grace = grace
        self._deadline = math.inf
        self._first_failure = 0
        self._stopped_by: int | None = None

    def watch(self, wait: Callable[[float], list[int]]) -> int:
        """Return the status once every rank has ended or the grace has run out."""
        while self._running and time.monotonic() < self._deadline:
            for number in wait(self._deadline - time.monotonic()):
                self._pass_on(number)
            self._collect()
        if not self._running:
            return self._first_failure
        say(f"ending {name_ranks(list(self._running))}, still running")
        return self._first_failure or 128 + (self._stopped_by or signal.SIGTERM)

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGCHLD:
            return
        if number == signal.SIGTSTP:
            # The kernel discards SIGTSTP for a group with no parent in its session, as a rank's is.
            self._sessions.signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._sessions.signal(signal.SIGCONT)
            return
        self._sessions.signal(number)
        if number in _STOPPING:
            second_ctrl_c = number == self._stopped_by == signal.SIGINT
            self._stopped_by = number
            self._end_within(0.0 if second_ctrl_c else self._grace)

    def _collect(self) -> None:
        ended = [
            (code, rank)
            for rank, pid in self._running.items()
            if (code := self._sessions.returncode(pid)) is not None
        ]
        failed_before = self._first_failure != 0
        # Of ranks found dead together, one killed by a signal is the likelier cause: it goes first.
        for code, rank in sorted(ended, key=lambda entry: entry[0] > 0):
            pid = self._running.pop(rank)
            if code == 0:
                continue
            fate = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
            is_ending = self._stopped_by is not None or self._deadline < math.inf
            if self._respawns[rank] < self._most_respawns and not is_ending:
                self._respawns[rank] += 1
                count = f"{self._respawns[rank]} of {self._most_respawns}"
                say(f"rank {rank} (pid {pid}) {fate}; starting it again ({count})")
                self._sessions.forget(pid)
                self._running[rank] = self._start(rank, self._respawns[rank])
                continue
            say(f"rank {rank} (pid {pid}) {fate}")
            self._first_failure = self._first_failure or (code if code > 0 else 128 - code)
        if self._first_failure and not failed_before and self._stopped_by is None:
            self._end_within(self._grace)
            if self._running and 0 < self._grace < math.inf:
                say(f"the other ranks have {self._grace:g} s to finish (--grace)")

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)
