"""The handle of a call made with `async_op=True`."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Work(Generic[T]):
    """A call that may still be running. Its arrays must be left alone until `wait`."""

    def __init__(self, result: T, finish: Callable[..., object], *arguments: object) -> None:
        self._result, self._finish, self._arguments = result, finish, arguments

    def wait(self) -> T:
        """The call's result. On the GPU this orders the current stream, and does not block."""
        self._finish(*self._arguments)
        return self._result


class Pending(Work[T]):
    """A call whose result is not known until it has run."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._outcome = finish

    def wait(self) -> T:
        return self._outcome()
