"""The public face of a clique."""

import copy
import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, NoReturn, Self

from clique_client import _arrays
from clique_client._bootstrap import symmetric_heap
from clique_client._calls import checks
from clique_client._calls.call import RankInfo
from clique_client._calls.codec_options import LogFMT10
from clique_client._calls.refusals import Refusing, address_of_message, collective
from clique_client._core.errors import CLOSED, FORKED, CliqueError
from clique_client._core.process_state import Finalizer
from clique_client._core.work import Work
from clique_client._engine import forming, glue, teams
from clique_client._engine.base import CommEngine, abort_reason
from clique_client._engine.dispatcher import Dispatcher
from clique_client._engine.methods import data_call
from clique_kernels._host import Engine
from clique_proto.layout import Collective

Counts = Sequence[int] | None
_DATA_CALLS = {
    code.name.lower(): code
    for code in Collective
    if Collective.ALL_REDUCE <= code <= Collective.RECV or code is Collective.ALL_REDUCE_NORM
}


class Communicator:
    """One rank's part in a clique, from `init`, `split`, `shrink` or `grow`.

    Calls pair up in the order each rank makes them. A data call returns its result, or with
    `async_op` a `Work`. On the GPU it runs on `stream`, by default the current one of the array's
    library, and returns once it is queued. One that is dropped is closed.
    """

    def __init__(self, engine: CommEngine) -> None:
        self._rank, self._size = engine.rank, engine.size
        self._joined = engine.joined
        self._timeout = engine.timeout
        self._spans_nodes = not isinstance(engine, Dispatcher)
        self._unusable: CliqueError = CliqueError(CLOSED)
        self._successor: Communicator | None = None
        self._grown: Communicator | None = None  # until `grow` has returned it
        self._regrouping = threading.Lock()
        self._dispatcher: CommEngine | None = engine
        self._engine: Engine | None = Engine(engine, engine.rank, engine.size, engine.member)
        # The engine must not keep this object alive, which closes it when the program drops it.
        self._on_drop = Finalizer(self, engine.close)
        engine.on_fork = functools.partial(_after_fork, weakref.ref(self))

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def joined(self) -> list[int]:
        """The ranks that came with the `grow` that made this communicator. They have no state."""
        return list(self._joined)

    @property
    def timeout(self) -> float:
        """How many seconds this rank waits for its peers. A change applies at once."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = checks.seconds(seconds)
        if engine := self._dispatcher:
            engine.set_timeout(self._timeout)

    @data_call
    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        codec: str | LogFMT10 | None = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Combine all ranks' `x` in rank order, in place unless `out` is given.

        With `codec="logfmt10"`, a bfloat16 sum or avg travels in a lossy 10-bit format.
        """

    @data_call
    def all_reduce_norm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        eps: float = 1e-6,
        *,
        out: Any = None,
        weight_offset: float = 0.0,
        fp8: bool = False,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Add the sum of all ranks' `x` to `residual`, and put its RMSNorm in `x`, or in `out`.

        With `fp8` it also makes that into E4M3 values and a float32 scale for each row, and returns
        those: as a new pair, or in `out` if that is a pair.
        """

    @data_call
    def reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Like `all_reduce`, on the root only. Elsewhere nothing is written, and it gives None."""

    @data_call
    def broadcast(
        self, x: Any, root: int = 0, *, stream: object = None, async_op: bool = False
    ) -> Any:
        """Overwrite `x` with the root's."""

    @data_call
    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        counts: Counts = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """All ranks' `x`, joined along axis 0. `counts` gives each rank's rows when uneven."""

    @data_call
    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        counts: Counts = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's rows of the combined `x`. `counts` gives each rank's rows when uneven."""

    @data_call
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Split `x` along axis 0 among the ranks, and join what they have for this one."""

    @data_call
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """On the root, all ranks' `x` joined along axis 0. Elsewhere None."""

    @data_call
    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """This rank's equal share of the root's rows. Off the root, give `x=None` and `out`."""

    @data_call
    def send(
        self, x: Any, peer: int, tag: int = 0, *, stream: object = None, async_op: bool = False
    ) -> Any:
        """Send `x` to the peer's next `recv` with this tag. It may wait until that is made."""

    @data_call
    def recv(
        self, x: Any, peer: int, tag: int = 0, *, stream: object = None, async_op: bool = False
    ) -> Any:
        """Overwrite `x` with the peer's next `send` with this tag."""

    @data_call
    def barrier(self, *, device: object = None) -> None:
        """Wait for all ranks: on the host, or with a device, on its current stream."""

    @collective
    def empty(self, shape: int | Sequence[int], dtype: object, device: object = "cpu") -> Any:
        """Allocate symmetric memory on every rank, as a NumPy or CuPy array."""
        engine, ranks = self._sound(), RankInfo(self._rank, self._size)
        result = engine.empty(*symmetric_heap.describe_empty(ranks, shape, dtype, device))
        if isinstance(result, CliqueError):
            raise result
        return result

    def peer(self, x: Any, rank: int) -> Any:
        """Another rank's copy of a symmetric array, or of a view of one. `barrier` orders it."""
        return self._usable().peer(x, checks.rank("rank", rank, self._size))

    @collective
    def free(self, x: Any) -> None:
        """Give up symmetric memory on every rank. It is unmapped when its last view goes."""
        self._sound().free(_arrays.view(x))

    @collective
    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """The team of ranks with this color, ordered by key and then by rank.

        All ranks call it. One whose color is None or negative joins no team.
        """
        return teams.split(self._sound(), color, key, Communicator)

    @collective
    def split_strided(self, start: int, stride: int, size: int) -> "Communicator | None":
        """The team of `size` ranks `start`, `start + stride`, ..., or None for one outside it."""
        return teams.split_strided(self._sound(), start, stride, size, Communicator)

    def shrink(self) -> "Communicator":
        """After a failure, the survivors' new communicator, in their old order.

        Ranks that have died or closed, or that a timeout has named, are left out.
        """
        return self._successor or forming.sheltered(self._shrink)

    @data_call
    def grow(self) -> "Communicator":  # type: ignore[empty-body]
        """Take in the processes that wait in `init(rejoin=True)`. All ranks call it.

        With none it returns this communicator. Otherwise it closes this one, and returns a new one
        whose ranks are in their original order.
        """

    def synchronize(self) -> None:
        """Wait for this rank's queued calls, and raise what has failed."""
        self._usable().synchronize()

    def abort(self, reason: str = "no reason given") -> None:
        """Fail the clique: every rank raises `AbortedError` with this reason."""
        self._usable().abort(str(reason).encode(errors="replace").decode())

    def close(self) -> None:
        """Leave the clique. Never waits for a peer, and may be repeated."""
        if engine := self._dispatcher:
            engine.close()
            self._let_go()

    def explain(self, x: object, collective: str = "all_reduce") -> str:
        """The path that a call on `x` takes, and why. Involves no other rank."""
        engine = self._usable()
        if collective not in _DATA_CALLS:
            known = ", ".join(_DATA_CALLS)
            raise ValueError(f"cannot explain {collective!r}: the collectives are {known}")
        view = _arrays.view(x)
        path = engine.explain(view, _DATA_CALLS[collective])
        return f"{collective} of {view.nbytes} B over {self._size} ranks on {path}"

    def stats(self) -> dict[str, Any]:
        """This rank's counters since it joined, and the memory that it holds."""
        return self._usable().stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None and (engine := self._dispatcher):
                engine.raise_what_has_failed()
        finally:
            self.close()

    def __repr__(self) -> str:
        state = "" if self._dispatcher else ", closed"
        return f"<Communicator, rank {self._rank} of {self._size}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("a Communicator cannot be copied or pickled: each rank calls init")

    def _recv_from_any(self, x: object, tag: int) -> Work[int]:
        """For torch. It takes no peer's place if it is refused. Its `Work` gives the sender."""
        return self._sound().recv_from_any(glue.recv_from_any(x, tag))

    def _shrink(self) -> "Communicator":
        """It goes on if its caller is interrupted, and the next caller gets its result."""
        with self._regrouping:
            if self._grown:  # by a `grow` that was interrupted
                return self._grown.shrink()
            if self._successor is None:
                if not (engine := self._dispatcher):
                    raise CliqueError(*self._unusable.args)
                engine.abort("it called shrink")
                failure = engine.failure()

                def leave() -> None:
                    self._unusable = failure
                    self.close()

                self._successor = engine.shrink(Communicator, leave)
            return self._successor

    def _take_in_newcomers(self) -> "Communicator":
        """The rest of `grow`, once the ranks have found that there are some."""
        engine = self._usable()
        try:
            forming.sheltered(functools.partial(self._grow, engine))
        except BaseException as error:
            engine.abort(abort_reason(error))
            raise
        grown, self._grown = self._grown, None
        return grown or self

    def _grow(self, engine: CommEngine) -> None:
        with self._regrouping:
            self._grown = engine.grow(Communicator, self.close)

    def _after_error(
        self, error: BaseException, was_submitted: bool, kind: int, given: Mapping[str, object]
    ) -> None:
        """Of a data call. It is raised next, unless this raises a better one."""
        if was_submitted:
            if engine := self._dispatcher:
                engine.tell(error)
        elif kind in (Collective.SEND, Collective.RECV):
            try:
                address = address_of_message(given, self._size)
            except ValueError:
                return
            self._refuse_message(error, Collective(kind), address)
        else:
            self._refuse(error)

    def _refusing(self) -> AbstractContextManager[None]:
        """For a layer above: an exception in the block refuses the next collective."""
        return Refusing(self._refuse)

    def _refuse(self, error: BaseException) -> None:
        if engine := self._dispatcher:
            engine.refuse(error)

    def _refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        if engine := self._dispatcher:
            engine.refuse_message(error, kind, address)

    def _raise_if_failed(self) -> None:
        """Unlike `synchronize`, it waits for nothing, and a closed communicator passes."""
        if engine := self._dispatcher:
            engine.check()

    def _raise_unusable(self) -> NoReturn:
        raise copy.copy(self._unusable)

    def _usable(self) -> CommEngine:
        engine = self._dispatcher
        if engine is None:
            self._raise_unusable()
        if engine.raised:
            raise engine.failure()
        return engine

    def _sound(self) -> CommEngine:
        """For a new call: it also raises a failure that the program has not yet seen."""
        (engine := self._usable()).check()
        return engine

    def _open(self) -> Dispatcher:
        """For a layer above that serves only one node."""
        engine = self._usable()
        assert isinstance(engine, Dispatcher)
        return engine

    def _let_go(self) -> None:
        """The shared memory is unmapped when the last call in progress lets go of it too."""
        self._on_drop.cancel()
        self._engine = self._dispatcher = None


def _after_fork(reference: "weakref.ref[Communicator]") -> None:
    if comm := reference():
        comm._unusable = CliqueError(FORKED)
        comm._let_go()
