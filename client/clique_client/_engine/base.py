"""What a `Communicator` needs of the engine behind it, on one node or across several."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from clique_client._arrays import View
from clique_client._calls.call import Call
from clique_client._core import process_state
from clique_client._core.dtypes import NumpyType
from clique_client._core.errors import CliqueError
from clique_client._core.limits import explained
from clique_client._core.work import Work
from clique_kernels._host import Member
from clique_proto.layout import Collective


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
Owner = TypeVar("Owner", bound=_Closable)
# Makes the object that closes an engine when it is dropped, as an interrupt may do to any result.
Own = Callable[["CommEngine"], Owner]


class CommEngine(abc.ABC):
    """One rank's part in a clique. `bindings/engine.cpp` checks each data call and gives it to
    `submit` or `transfer`, unless it can run the call itself through `member`."""

    def __init__(self, rank: int, size: int, member: Member | None) -> None:
        self.rank, self.size, self.member = rank, size, member
        self.joined: Sequence[int] = ()  # the ranks that are newcomers to it
        self.raised: CliqueError | None = None  # once set, only `shrink` and `close` are left
        self.on_fork: Callable[[], object] = lambda: None
        self._told = False  # the program knows that the clique has failed
        self._key = object()  # in `process_state.unreported`

    @property
    @abc.abstractmethod
    def timeout(self) -> float: ...

    @abc.abstractmethod
    def set_timeout(self, seconds: float) -> None: ...

    @abc.abstractmethod
    def start(self) -> None:
        """The clique's first call."""

    @abc.abstractmethod
    def submit(self, call: Call, stream: object, async_op: bool) -> Any:
        """Runs a collective. Returns its result, or a `Work`."""

    @abc.abstractmethod
    def transfer(self, call: Call, stream: object, async_op: bool) -> Any:
        """Likewise for a send or recv, which takes no number."""

    @abc.abstractmethod
    def recv_from_any(self, call: Call) -> Work[int]:
        """Starts a recv into a host array. Its `Work` gives the sender."""

    @abc.abstractmethod
    def control(self, call: Call, run: Callable[[int], T]) -> T:
        """A collective that moves no arrays. `run` is given its number."""

    @abc.abstractmethod
    def share_numbers(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Inside `control`: all ranks' numbers, of which each gives as many."""

    @abc.abstractmethod
    def mismatch(self, call: Call, number: int, culprit: int, text: str) -> NoReturn:
        """Inside `control`: fails the clique."""

    @abc.abstractmethod
    def join_team(self, call: Call, number: int, members: list[int], own: Own[Owner]) -> Owner:
        """Inside `control`, on the members. Errors name ranks by their numbers in this clique."""

    @abc.abstractmethod
    def shrink(self, own: Own[Owner], leave: Callable[[], None]) -> Owner:
        """The survivors' clique. `leave` must close this one, and is called when it may."""

    def has_newcomers(self) -> bool:
        """The collective with which `grow` starts, where there is no `member` to make it. All ranks
        get the same answer."""
        raise NotImplementedError

    @abc.abstractmethod
    def grow(self, own: Own[Owner], leave: Callable[[], None]) -> Owner | None:
        """After `has_newcomers`, on a thread of its own: the clique with them, or None if they have
        gone. `leave` is as for `shrink`. Once the ranks are committed to the new clique, a failure
        is that one's, and is left for its next call to raise."""

    @abc.abstractmethod
    def empty(self, call: Call, shape: tuple[int, ...], dtype: NumpyType) -> Any:
        """A symmetric array, or else the error to raise, which leaves the clique sound."""

    @abc.abstractmethod
    def peer(self, x: object, rank: int) -> Any: ...

    @abc.abstractmethod
    def free(self, view: View) -> None: ...

    @abc.abstractmethod
    def refuse(self, error: BaseException) -> None:
        """In the place of a collective that raised before it had a number."""

    @abc.abstractmethod
    def refuse_message(
        self, error: BaseException, kind: Collective, address: tuple[int, int] | None
    ) -> None:
        """Likewise for a send or recv, given its peer and tag if they are known."""

    @abc.abstractmethod
    def abort(self, reason: str) -> None: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Raises `failure()` if the clique has failed."""

    @abc.abstractmethod
    def failure(self) -> CliqueError:
        """For the program, which may then use its arrays again."""

    def tell(self, error: BaseException) -> None:
        """The program is about to get this from a call that was submitted."""
        if (named := explained(error)) is not error:
            raise named from error

    def raise_what_has_failed(self) -> None:
        """Of the queued calls, unless the program has been told."""
        if not self._told and self.has_failed_calls():
            raise self.failure()

    @abc.abstractmethod
    def has_failed_calls(self) -> bool:
        """Among those that were queued. A recv does not count: it may have been posted in case."""

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    @abc.abstractmethod
    def explain(self, view: View, collective: Collective) -> str:
        """Where such a call runs, and by which path."""

    @abc.abstractmethod
    def stats(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Never waits: what is still queued runs on, and the rank leaves after it."""

    def _note_told(self) -> None:
        self._told = True
        process_state.unreported.pop(self._key, None)

    def _note_unreported(self, find_error: Callable[[], CliqueError | None]) -> None:
        """As the rank leaves. The process's exit prints it, unless the program is told first."""
        if not self._told and self.has_failed_calls() and (error := find_error()):
            process_state.unreported[self._key] = error
        if self._told:  # by now
            self._note_told()


def abort_reason(error: BaseException) -> str:
    """After a call that is half made, no later one could be paired."""
    reason = f"{type(error).__name__} in the middle of a call: {error}"
    return reason.encode(errors="replace").decode().removesuffix(": ")
