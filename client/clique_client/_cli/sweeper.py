"""A program that ends a job's sessions once its launcher is gone, however the launcher went.

It reads session ids from stdin until end of file, which comes even after a SIGKILL; a negative one
is to be forgotten. It runs as a script and uses the standard library alone, so that it starts in
milliseconds.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Set

_TERM_WAIT = 2.0
# A process stuck in the kernel outlasts SIGKILL, and must not hold up the launcher for ever.
_KILL_WAIT = 10.0
_POLL = 0.01


def _members(sessions: Set[int]) -> list[int]:
    """The processes of those sessions that still run."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                # The command name comes before these fields and may itself hold brackets.
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            continue
        if not fields or int(fields[3]) not in sessions:
            continue
        # A process whose main thread has ended shows as a zombie while its other threads run.
        if fields[0] != b"Z" or int(fields[17]) > 1:
            found.append(int(name))
    return found


def _end(sessions: Set[int], number: signal.Signals, patience: float) -> None:
    """Signal each member once, those forked meanwhile too, until none is left or time is up."""
    deadline = time.monotonic() + patience
    signalled: set[int] = set()
    while (members := _members(sessions)) and time.monotonic() < deadline:
        for pid in set(members) - signalled:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)  # A stopped process runs no handler.
        signalled.update(members)
        time.sleep(_POLL)


def sweep(sessions: Set[int]) -> None:
    _end(sessions, signal.SIGTERM, _TERM_WAIT)
    _end(sessions, signal.SIGKILL, _KILL_WAIT)


def _main() -> None:
    sessions: set[int] = set()
    for number in map(int, sys.stdin):
        if number > 0:
            sessions.add(number)
        else:
            sessions.discard(-number)
    sweep(sessions)


if __name__ == "__main__":
    _main()
