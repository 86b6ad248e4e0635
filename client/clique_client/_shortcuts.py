"""Gives `Communicator`'s methods an entry in the extension (`shortcuts.cpp`).

It makes a whole call if that is on plain NumPy arrays, or has a recipe. Any other call, and any
with a bad argument, goes on to the method as it is written.
"""

import copyreg
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from clique_client import _calls
from clique_kernels import _host
from clique_proto.layout import Collective

F = TypeVar("F", bound=Callable[..., Any])

copyreg.pickle(_host.Method, operator.attrgetter("__qualname__"))  # by name, like a function


def shortcut(method: F) -> F:
    """For a method that is named after its collective. The function of that name in `_calls`, if
    there is one, must name its parameters as the method does."""
    _, *parameters = inspect.signature(method).parameters.values()
    names = [parameter.name for parameter in parameters]
    defaults = tuple(each.default for each in parameters if each.default is not each.empty)
    positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    describe = getattr(_calls, method.__name__, None)
    _, *described = inspect.signature(describe).parameters if describe else [""]
    made = _host.make_method(
        method,
        Collective[method.__name__.upper()],
        describe,
        tuple(names),
        defaults,
        positional,
        [names.index(name) for name in described],
    )
    return cast(F, made)
