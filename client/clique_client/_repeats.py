"""Learns the forms of calls, so that the extension can make them again from their recipes.

Checking and planning a call in Python takes ten times as long as a kernel's launch. All that work
depends only on the form: the arrays' types and shapes, and the other arguments.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._calls import Call
from clique_kernels import _host
from clique_kernels._host import Form, GpuRecipe, HostRecipe, Repeat

Describe = Callable[..., Call]
Arguments = tuple[Any, ...]

_MOST_FORMS = 1024
_DATA = ("x", "out")


class _Known(NamedTuple):
    overlap: int | None
    current_stream: Callable[[], int] | None


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}
        self._table: dict[Hashable, Repeat] = {}
        self.native = _host.Repeats(self._table, _arrays.GLANCES, _arrays.stream_handle)
        self._form, self.run = self.native.form, self.native.run

    def __len__(self) -> int:
        return len(self._table)

    def current_stream(self, describe: Describe, arguments: Arguments) -> Callable[[], int] | None:
        """That of the call's library, if it is a GPU call of a known form."""
        known = self._known.get(self._form(describe, arguments))
        return known.current_stream if known else None

    def learn(
        self,
        describe: Describe,
        arguments: Arguments,
        call: Call,
        write: Callable[[Call, Form], HostRecipe | GpuRecipe | None],
    ) -> None:
        """From a call that has passed its checks."""
        source, target = call.source, call.target
        view = source or target
        if view is None or call.digest or not (form := self._form(describe, arguments)):
            return
        # Positions go by name: one array may be given twice this time, and not the next.
        names = describe.__code__.co_varnames[1 : describe.__code__.co_argcount]
        # A form has an array's shape and not its values, which count if it is a root or counts.
        others = (each for name, each in zip(names, arguments, strict=False) if name not in _DATA)
        if any(type(each) in _arrays.GLANCES for each in others):
            return
        overlap = None
        if source and target and source.overlaps(target):
            overlap = target.address - source.address
        if (known := self._known.get(form)) and overlap in (None, known.overlap):
            return
        extents = (source.nbytes if source else 0, target.nbytes if target else 0, overlap)
        recipe = write(call, Form(call.signature(0), call.sends, call.receives, *extents))
        if not recipe:
            return

        out = names.index("out") if "out" in names else -1
        made = target is not None and not any(call.result is given for given in arguments)
        written = out if made or (out >= 0 and arguments[out] is not None) else 0
        current_stream = None if call.device is None else _arrays.stream_finder(view)
        if len(self._table) >= _MOST_FORMS:
            self._table.clear()
            self._known.clear()
        self._known[form] = _Known(overlap, current_stream)
        self._table[form] = Repeat(
            recipe,
            0 if source else -1,
            written if target else -1,
            -1 if call.result is None else written,
            current_stream,
            _allocator(view, target.shape) if target and made else None,
        )


def _allocator(model: View, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    maker = model.maker  # not the view itself, which holds its array
    assert maker
    return lambda x: maker(x, shape)
