"""Recognises calls whose form has been seen before, and makes them from their recipes.

Checking and planning a call in Python takes ten times as long as a kernel's launch. All that work
depends only on the form: the arrays' types and shapes, and the other arguments.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from clique_client._arrays import GLANCES, View
from clique_client._calls import Call
from clique_kernels._host import Form, GpuRecipe, HostRecipe

Describe = Callable[..., Call]
Arguments = tuple[Any, ...]

_MOST_FORMS = 1024
_PLAIN = frozenset({str, int, type(None)})


def glance(describe: Describe, arguments: Arguments) -> tuple[Hashable, list[int]]:
    """A call's form, or None if it is not a simple one; and an address for each argument."""
    form: list[object] = [describe]
    addresses: list[int] = []
    for argument in arguments:
        kind, address = type(argument), 0
        if kind not in _PLAIN:
            if not (look := GLANCES.get(kind)):
                return None, addresses
            address, argument = look(argument)
            if not address:
                return None, addresses
        form.append(argument)
        addresses.append(address)
    addresses.append(0)
    return tuple(form), addresses


@dataclass(slots=True)
class Repeat:
    """A recipe, and which of the arguments play which part in it. -1 is for none."""

    recipe: HostRecipe | GpuRecipe
    source: int
    target: int
    result: int
    overlap: int | None
    device: int
    current_stream: Callable[[int], int]
    allocate: Callable[[Any], Any] | None  # makes `out` from x, where the caller gives none


class Repeats(dict[Hashable, Repeat]):
    def learn(
        self,
        form: Hashable,
        describe: Describe,
        arguments: Arguments,
        call: Call,
        write: Callable[[Call, Form], HostRecipe | GpuRecipe | None],
    ) -> None:
        """From a call that has passed its checks."""
        source, target = call.source, call.target
        view = source or target
        if view is None or call.digest:
            return
        overlap = None
        if source and target and source.overlaps(target):
            overlap = target.address - source.address
        if (known := self.get(form)) and overlap in (None, known.overlap):
            return
        extents = (source.nbytes if source else 0, target.nbytes if target else 0, overlap)
        if not (
            recipe := write(call, Form(call.signature(0), call.sends, call.receives, *extents))
        ):
            return

        # Positions go by name: one array may be given twice this time, and not the next.
        names = describe.__code__.co_varnames[1 : describe.__code__.co_argcount]
        out = names.index("out") if "out" in names else -1
        made = target is not None and not any(call.result is given for given in arguments)
        written = out if made or (out >= 0 and arguments[out] is not None) else 0
        result = -1 if call.result is None else written
        if len(self) >= _MOST_FORMS:
            self.clear()
        self[form] = Repeat(
            recipe,
            0 if source else -1,
            written if target else -1,
            result,
            overlap,
            -1 if call.device is None else call.device,
            view.current_stream,
            _allocator(view, target.shape) if target and made else None,
        )


def _allocator(model: View, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    maker = model.maker  # not the view itself, which holds its array
    assert maker
    return lambda x: maker(x, shape)
