"""Makes `Communicator`'s data methods functions of the extension (`bindings/methods.cpp`)."""

import copyreg
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from clique_client._engine import glue  # noqa: F401  # the extension calls it
from clique_kernels import _host
from clique_proto.layout import Collective

F = TypeVar("F", bound=Callable[..., Any])

copyreg.pickle(_host.Method, operator.attrgetter("__qualname__"))  # by name, like a function


def data_call(method: F) -> F:
    """The method is named after its collective, and its parameters after their roles in
    `calls/call_desc.h`. It needs no body."""
    parameters = inspect.signature(method).parameters.values()
    names = tuple(each.name for each in parameters)
    defaults = tuple(each.default for each in parameters if each.default is not each.empty)
    positional = sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    collective = Collective[method.__name__.upper()]
    return cast(F, _host.make_method(method, collective, names, defaults, positional))
