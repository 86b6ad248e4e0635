from collections.abc import Sequence
from mmap import mmap
from typing import Any

class Halted(Exception):
    """The clique has failed, or this rank has closed."""

RAISE_FLAG: int
"""The address of a C function that stores 1, with release order, in the word it is given."""

def register_names(array_type: type, dtypes: dict[Any, int], ops: dict[str, int], /) -> None:
    """Name the objects that quick calls recognise, by identity."""

def instruction_sets() -> list[str]:
    """The sets of vector loops that this CPU runs. Calls use the first."""

def reduce_with(
    instruction_set: str, dtype: int, op: int, sources: Sequence[int], target: int, nbytes: int, /
) -> None:
    """Run one vector loop on these addresses."""

class Member:
    """A rank's place in a clique.

    A call is `take`, then either `skip`, or `begin`, any steps, and `finish`.
    """

    @property
    def host_bytes(self) -> int: ...
    def __init__(self, control: mmap, rank: int, size: int, first_count: int, /) -> None: ...
    def configure(self, arena: mmap, one_shot_bytes: int, slice_bytes: int, spins: int, /) -> None:
        """Give the arena for messages that do not fit the control block."""
    def take(self) -> int:
        """The next call's number."""
    def skip(self, call: int, /) -> None:
        """Refuse a call without waiting. A peer that makes it gets a mismatch."""
    def begin(
        self,
        call: int,
        collective: int,
        device: int,
        dtype: int,
        op: int,
        root: int,
        captured: bool,
        count: int,
        digest: int,
        /,
    ) -> None:
        """Wait for the call's turn, and set the signature that its steps carry."""
    def finish(self, call: int, /) -> None: ...
    def exchange(self, message: bytes, /) -> bytes:
        """One step: all ranks' messages, which must be of one length, joined in rank order."""
    def all_reduce(self, source: int, target: int, nbytes: int, /) -> None: ...
    def quick_all_reduce(self, x: object, op: object, out: object, /) -> bool:
        """A whole call on contiguous NumPy arrays. On anything else, does nothing and says so."""
    def abort(self, reason: str, /) -> None: ...
    def disown(self) -> None:
        """In a forked child: forget the parent's watchdog, and make no quick call."""
    def halted(self) -> bool: ...
    def idle(self) -> bool:
        """Whether every call that has a number has finished."""
    def next_call(self) -> int: ...
    def verdict(self) -> bytes | None:
        """The `Report` of the clique's failure, the same on every rank."""
    def state(self, rank: int, /) -> int: ...
    def set_state(self, state: int, /) -> None: ...
    def set_timeout(self, nanoseconds: int, /) -> None: ...
    def acknowledge(self) -> None: ...
    def all_acknowledged(self) -> bool:
        """Whether every rank has acknowledged the failure, left or died."""
    def watch(self, pidfds: Sequence[tuple[int, int]], /) -> None:
        """Start the watchdog on (rank, pidfd) pairs, which must stay open until it stops."""
    def watch_device(self) -> None: ...
    def stop_watching(self) -> None: ...
