"""A call that raises before it has been submitted still takes its place among the rank's calls.

Otherwise a peer that made it would be paired with the next.
"""

import functools
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypeVar, cast

from clique_client._calls import checks
from clique_kernels._host import submissions

F = TypeVar("F", bound=Callable[..., Any])
_MESSAGE_PARAMETERS = {"x", "peer", "tag", "stream", "async_op"}


class Refusing:
    """Calls `refuse` if the block raises before this thread has submitted anything in it."""

    __slots__ = ("_before", "_refuse")

    def __init__(self, refuse: Callable[[BaseException], None]) -> None:
        self._refuse = refuse

    def __enter__(self) -> None:
        self._before = submissions()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error and submissions() == self._before:
            self._refuse(error)


def collective(method: F) -> F:
    """For a method that all ranks call. It also covers arguments that Python cannot bind."""

    @functools.wraps(method)
    def refusing(self: Any, *arguments: object, **options: object) -> Any:
        with Refusing(self._refuse):
            return method(self, *arguments, **options)

    return cast(F, refusing)


def address_of_message(given: Mapping[str, object], size: int) -> tuple[int, int] | None:
    """The peer and tag whose place a refused send or recv takes, or None if they are not known.

    Raises ValueError if there is no such peer or tag, so that nobody is waiting.
    """
    tag = given.get("tag", 0 if given.keys() <= _MESSAGE_PARAMETERS else None)
    try:
        return checks.rank("peer", given.get("peer"), size), checks.tag(tag)
    except ValueError:
        raise
    except Exception:
        return None
