"""Child processes that cannot outlive their owner.

Each child leads a session of its own, and all that it starts stays in that session unless it
detaches on purpose, as the private daemon does. Ending the sessions therefore ends the whole job,
orphans included, and spares the daemon.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Self

from clique_client._cli import sweeper
from clique_client._cli.messages import CommandError

# What a shell exits with.
_CANNOT_EXECUTE = 126
NOT_FOUND = 127


class Sessions:
    """Starts children, and on leaving the `with` block ends whatever remains of them."""

    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        reader, self._to_sweeper = os.pipe()
        try:
            # In a session of its own, it survives a kill of the owner's whole process group.
            self._sweeper = subprocess.Popen(
                [sys.executable, "-I", "-S", sweeper.__file__],
                stdin=reader,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            os.close(self._to_sweeper)
            raise
        finally:
            os.close(reader)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Start a child and return its pid, which is also the id of its group and session."""
        try:
            child = subprocess.Popen(
                command, env=environment, start_new_session=True, preexec_fn=self._enrol
            )
        except FileNotFoundError:
            raise CommandError(f"cannot run {command[0]!r}: not found", NOT_FOUND) from None
        except OSError as error:
            message = f"cannot run {command[0]!r}: {error.strerror}"
            raise CommandError(message, _CANNOT_EXECUTE) from None
        self._children[child.pid] = child
        return child.pid

    def returncode(self, pid: int) -> int | None:
        """A child's exit code, minus the signal that killed it, or `None` while it runs."""
        # Left unreaped, the child keeps its pid from passing to a stranger whom we would signal.
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def forget(self, pid: int) -> None:
        """End what a child that has exited left running, and reap it."""
        sweeper.sweep({pid})
        os.write(self._to_sweeper, b"%d\n" % -pid)
        self._children.pop(pid).wait()

    def signal(self, number: int) -> None:
        """Signal every child's process group, as a terminal would."""
        for pid in self._children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)

    def _enrol(self) -> None:
        # Runs in the child before exec, so there is no moment at which the sweeper would miss it.
        os.write(self._to_sweeper, b"%d\n" % os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._to_sweeper)
        self._sweeper.wait()
        for child in self._children.values():
            child.poll()
