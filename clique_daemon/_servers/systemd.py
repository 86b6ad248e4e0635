"""The service manager's side of things: sd_notify(3), and log lines for the journal."""

import contextlib
import logging
import math
import os
import socket
import sys

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}  # syslog's; anything else is an error, 3


def notify(state: str) -> None:
    """Does nothing without a manager, and never waits for one."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + address[1:] if address.startswith("@") else address
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def watchdog_seconds() -> float:
    """How long the manager waits for a sign of life from this process."""
    microseconds, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    if microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid:
        return int(microseconds) / 1e6 or math.inf
    return math.inf


class _JournalFormatter(logging.Formatter):
    """The journal adds the time and the name, and reads each line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def set_up_logging() -> None:
    handler, stderr = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        handler.setFormatter(_JournalFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s cliqued: %(message)s", "%F %T"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
