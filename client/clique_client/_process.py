"""What happens to a process's ranks when it exits or forks."""

import atexit
import os
import sys
import threading
import weakref
from typing import Protocol


class Resident(Protocol):
    def close_at_exit(self, uncaught: BaseException | None) -> None: ...
    def finish_at_exit(self) -> None: ...
    def disown(self) -> None: ...


# Every rank of this process that has not finished leaving its clique.
present: set[Resident] = set()
# Threads that end when their rank has left, and on the way out free what it held. The process
# would abort if the interpreter ended one in a destructor of the extension's.
ending = weakref.WeakSet[threading.Thread]()


@atexit.register
def _leave_all() -> None:
    """Peers may need this process's queued work, so it lives until that is done or has failed."""
    for resident in list(present):
        resident.close_at_exit(getattr(sys, "last_value", None))
    for resident in list(present):
        resident.finish_at_exit()
    for thread in list(ending):
        thread.join()


def _disown_all() -> None:
    while present:
        present.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
