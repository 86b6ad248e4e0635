"""Each collective as a case: its arrays, its call, and the result that it must give."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Protocol

from clique_client import Communicator
from clique_client._cli.bench.data import (
    count_wrong,
    numpy_type,
    random_values,
    reduce_in_rank_order,
)
from clique_client._cli.bench.devices import Action, Device
from clique_client._cli.bench.plan import Series

# A round's input is a window on one long random array, a step further along each round. So every
# element changes every round, and one reduction of the long arrays serves all rounds and sizes.
_WINDOWS = 1021


@dataclasses.dataclass(frozen=True)
class Trial:
    """A collective on arrays of one size."""

    refill: Action
    """Writes the next round's input."""
    call: Action
    wrong: Callable[[], int]
    """Counts the wrong elements, after one refill and one call."""
    explain: Callable[[], str]


class Case(Protocol):
    """A collective for one series. Every rank makes the same trials and rounds in one order."""

    def trial(self, count: int, *, in_place: bool) -> Trial:
        """The trial for messages of `count` elements."""


class _AllReduce:
    def __init__(self, comm: Communicator, device: Device, series: Series) -> None:
        self._comm = comm
        self._device = device
        self._op = sys.intern(series.op)  # As a literal in a user's program would be.
        self._offset = 0
        longest = max(series.counts)
        values = functools.partial(
            random_values, count=longest + _WINDOWS, dtype=numpy_type(series.dtype)
        )
        self._expected = reduce_in_rank_order(map(values, range(comm.size)), series.op)
        own = values(comm.rank)
        self._source = device.upload(own)
        self._input = device.upload(own[:longest])
        self._output = device.upload(own[:longest])

    def trial(self, count: int, *, in_place: bool) -> Trial:
        x = self._input[:count]
        result = x if in_place else self._output[:count]

        def refill() -> None:
            self._offset = (self._offset + 1) % _WINDOWS
            self._device.copy(x, self._source[self._offset :][:count])

        def wrong() -> int:
            expected = self._expected[self._offset :][:count]
            return count_wrong(self._device.download(result), expected)

        call = functools.partial(self._comm.all_reduce, x, self._op)
        if not in_place:
            call = functools.partial(call, out=result)
        return Trial(refill, call, wrong, functools.partial(self._comm.explain, x))


CASES: dict[str, Callable[[Communicator, Device, Series], Case]] = {"all_reduce": _AllReduce}
