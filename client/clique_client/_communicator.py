"""The public face of a clique."""

import numbers
import os
import secrets
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

from clique_client import _arrays, _calls
from clique_client._dispatcher import CLOSED, FORKED, Dispatcher
from clique_client._errors import CliqueError
from clique_client._session import Session
from clique_client._setup.join import join
from clique_client._setup.launcher import find_place
from clique_client._work import Work
from clique_kernels._host import Halted

Array = TypeVar("Array")
_LONGEST_TIMEOUT = 1e8  # about three years; longer ones overflow gRPC's deadlines


def init(
    name: str | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    timeout: float = 600.0,
) -> "Communicator":
    """Join the clique of this user's ranks that give the same `name`, and wait for them all.

    What is left out comes from `clique run`, torchrun, mpirun or srun. With no launcher it is a
    clique of one. `timeout`, in seconds, bounds this wait and every later one.
    """
    seconds = _seconds(timeout)
    place = find_place(name, rank, size, os.environ)
    return Communicator(Session(join(place, seconds), place.rank, seconds))


def unique_id() -> str:
    """A name that no other job has. Make it on one rank and hand it to the others."""
    return f"clique-{secrets.token_hex(16)}"


class Communicator:
    """One rank's part in a clique, from `init`. Calls pair up in the order each rank makes them."""

    def __init__(self, session: Session) -> None:
        self._rank, self._size, self._timeout = session.rank, session.size, session.timeout
        self._unusable = CLOSED
        self._quick: Callable[[object, object, object], bool] = session.member.quick_all_reduce
        self._dispatcher: Dispatcher | None = Dispatcher(session, self._after_fork)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def timeout(self) -> float:
        """How many seconds this rank waits for its peers. A change applies at once."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = _seconds(seconds)
        if self._dispatcher:
            self._dispatcher.session.set_timeout(self._timeout)

    @overload
    def all_reduce(
        self,
        x: Array,
        op: str = ...,
        *,
        out: Array | None = ...,
        stream: object = ...,
        async_op: Literal[False] = ...,
    ) -> Array: ...

    @overload
    def all_reduce(
        self,
        x: Array,
        op: str = ...,
        *,
        out: Array | None = ...,
        stream: object = ...,
        async_op: Literal[True],
    ) -> Work[Array]: ...

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Combine all ranks' `x` in rank order, in place unless `out` is given."""
        try:
            if stream is None and not async_op and self._quick(x, op, out):
                return x if out is None else out
        except Halted:
            raise self._open().failure() from None
        return self._call(stream, async_op, _calls.all_reduce, x, op, out)

    def barrier(self, *, device: object = None) -> None:
        """Wait for all ranks: on the host, or with a device, on its current stream."""
        self._call(None, False, _calls.barrier, device)

    def synchronize(self) -> None:
        """Wait for this rank's queued calls, and raise what has failed."""
        self._open().synchronize()

    def abort(self, reason: str = "no reason given") -> None:
        """Fail the clique: every rank raises `AbortedError` with this reason."""
        self._open().session.member.abort(str(reason).encode(errors="replace").decode())

    def close(self) -> None:
        """Leave the clique. Never waits for a peer, and may be repeated."""
        if dispatcher := self._let_go():
            dispatcher.close()

    def explain(self, x: object, collective: str = "all_reduce") -> str:
        """The path that a call on `x` takes, and why. Involves no other rank."""
        dispatcher = self._open()
        if collective != "all_reduce":
            raise ValueError(f"cannot explain {collective!r}: the collectives are all_reduce")
        view = _arrays.view(x)
        if view.device is None:
            path = f"the host: {dispatcher.host.plan.explain(view.nbytes)}"
            if view.strides is not None:
                path += "; packed first, because it is not contiguous"
        elif dispatcher.gpu and dispatcher.gpu.is_set_up:
            path = f"cuda:{view.device}: {dispatcher.gpu.explain(view)}"
        else:
            path = f"cuda:{view.device}: undecided until the first GPU call finds the ranks' places"
        return f"{collective} of {view.nbytes} B over {self._size} ranks on {path}"

    def stats(self) -> dict[str, int]:
        """This rank's counters since `init`, and the memory that it holds."""
        return self._open().stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self._dispatcher else ", closed"
        return f"<Communicator, rank {self._rank} of {self._size}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be copied or pickled: each rank calls init")

    def _call(
        self, stream: object, async_op: bool, describe: Callable[..., _calls.Call], *arguments: Any
    ) -> Any:
        dispatcher = self._open()
        dispatcher.check()
        try:
            call = describe(*arguments)
        except Exception as error:
            raise dispatcher.refuse(error) from error.__cause__
        return dispatcher.submit(call, stream, async_op)

    def _open(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None:
            raise CliqueError(self._unusable)
        if dispatcher.raised:
            raise dispatcher.failure()
        return dispatcher

    def _let_go(self) -> Dispatcher | None:
        """The shared memory is unmapped when the last call in progress lets go of it too."""
        dispatcher, self._dispatcher = self._dispatcher, None
        self._quick = lambda *_: False
        return dispatcher

    def _after_fork(self) -> None:
        self._unusable = FORKED
        self._let_go()


def _seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, got {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)
