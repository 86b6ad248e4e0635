"""What the commands say about themselves. It all goes to stderr: stdout belongs to results."""

import contextlib
import sys

USAGE_STATUS = 2


class CommandError(Exception):
    """A command cannot go on. The message names the cause; `status` is the exit status."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def say(message: str) -> None:
    """Write one line in one piece, so that it does not mix with the ranks' output."""
    # After a hang-up there is no terminal, and the job must still be wound down.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"clique: {message}\n")
        sys.stderr.flush()
