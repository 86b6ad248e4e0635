"""Each collective as a case: its arrays, its call, and the result that it must give."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from clique_client import Communicator
from clique_client._cli.bench.data import (
    Array,
    count_wrong,
    numpy_type,
    random_values,
    reduce_in_rank_order,
)
from clique_client._cli.bench.devices import Action, Device
from clique_client._cli.bench.plan import COLLECTIVES, ROOT, Series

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


class Case:
    """A collective for one series. Every rank makes the same trials and rounds in one order."""

    def __init__(self, comm: Communicator, device: Device, collective: str, series: Series) -> None:
        self._comm = comm
        self._device = device
        self._collective = collective
        self._op = sys.intern(series.op)  # As a literal in a user's program would be.
        self._offset = 0
        longest = max(series.counts)
        values = functools.partial(random_values, dtype=numpy_type(series.dtype))
        if COLLECTIVES[collective].reduces:
            inputs = (values(rank, longest + _WINDOWS) for rank in range(comm.size))
            self._known = reduce_in_rank_order(inputs, series.op)
            own = values(comm.rank, longest + _WINDOWS)
        else:
            # Ranks' windows lie on one array, so each knows all inputs for the memory of one.
            self._known = values(0, longest + comm.size * _WINDOWS)
            own = self._known[comm.rank * _WINDOWS :]
        self._source = device.upload(own)
        self._input = device.upload(own[:longest])
        self._output = device.upload(own[:longest])

    def trial(self, count: int, *, in_place: bool) -> Trial:
        """The trial for messages of `count` elements, all ranks' pieces together."""
        x, out = self._arrays(count, in_place)

        def refill() -> None:
            self._offset = (self._offset + 1) % _WINDOWS
            self._device.copy(x, self._source[self._offset :][: len(x)])

        def wrong() -> int:
            expected = self._expected(count)
            return 0 if expected is None else count_wrong(self._device.download(out), expected)

        name = "send" if self._collective == "sendrecv" else self._collective
        explain = functools.partial(self._comm.explain, x, name)
        return Trial(refill, self._call(x, out), wrong, explain)

    def _own_piece(self, count: int) -> slice:
        piece = count // self._comm.size
        return slice(self._comm.rank * piece, (self._comm.rank + 1) * piece)

    def _arrays(self, count: int, in_place: bool) -> tuple[Any, Any]:
        x = self._input[:count]
        out = x if in_place else self._output[:count]
        match self._collective:
            case "all_gather" | "gather":
                return x[self._own_piece(count)], out
            case "reduce_scatter" | "scatter":
                return x, out[self._own_piece(count)]
            case "broadcast":
                return x, x
            case "sendrecv":
                return x, self._output[:count]
        return x, out

    def _call(self, x: Any, out: Any) -> Action:
        comm = self._comm
        method = getattr(comm, self._collective, None)
        if method is None:
            return functools.partial(_pass_round_the_ring, comm, x, out)
        traits = COLLECTIVES[self._collective]
        arguments = [None if self._collective == "scatter" and comm.rank != ROOT else x]
        options: dict[str, Any] = {"root": ROOT} if traits.rooted else {}
        if traits.reduces:
            arguments.append(self._op)
        if out is not x or self._collective == "all_to_all":
            options["out"] = out
        return functools.partial(method, *arguments, **options)

    def _expected(self, count: int) -> Array | None:
        rank, size = self._comm.rank, self._comm.size
        own_piece = self._own_piece(count)

        def window(of: int = 0) -> Array:
            return self._known[of * _WINDOWS + self._offset :][:count]

        match self._collective:
            case "reduce" | "gather" if rank != ROOT:
                return None
            case "all_reduce" | "reduce":
                return window()
            case "reduce_scatter":
                return window()[own_piece]
            case "broadcast":
                return window(ROOT)
            case "scatter":
                return window(ROOT)[own_piece]
            case "all_gather" | "gather":
                return np.concatenate([window(peer)[: count // size] for peer in range(size)])
            case "all_to_all":
                return np.concatenate([window(peer)[own_piece] for peer in range(size)])
        return window((rank - 1) % size)


def _pass_round_the_ring(comm: Communicator, x: Any, out: Any) -> None:
    sending = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
    comm.recv(out, (comm.rank - 1) % comm.size)
    sending.wait()
