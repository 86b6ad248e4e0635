"""Signals as a queue, so that one loop can wait for children, signals and a deadline."""

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator

# select() refuses very long timeouts; the caller's loop waits again.
_LONGEST_WAIT = 3600.0


@contextlib.contextmanager
def caught(numbers: Iterable[signal.Signals]) -> Iterator[Callable[[float], list[int]]]:
    """Catch `numbers`, and yield a function that waits some seconds for those that have come."""
    with contextlib.ExitStack() as undo:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, reader)
        undo.callback(os.close, writer)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))

        def wait(seconds: float) -> list[int]:
            ready, _, _ = select.select([reader], [], [], min(max(seconds, 0.0), _LONGEST_WAIT))
            return list(os.read(reader, 256)) if ready else []

        yield wait


def signal_name(number: int) -> str:
    """'SIGKILL' for 9. Most real-time signals have no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
