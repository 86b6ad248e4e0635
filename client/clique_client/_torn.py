"""Refuses an input that a failed call has left half overwritten, until it is filled again.

The failed call fills the array with a mark that no data has (`torn.h`), and notes its addresses.
"""

import ctypes
import itertools
from collections.abc import Callable

from clique_client._arrays import View
from clique_client._calls import Call
from clique_kernels import _host

Read = Callable[[int, int], bytes]  # that many bytes at an address
NOTE = "; a call had begun to overwrite its input on this rank, so fill that array again"
_SAMPLE_BYTES = 64
_TELLING_BYTES = 16  # fewer could match by chance


def check(call: Call, read: Read = ctypes.string_at) -> None:
    source = call.source
    while source and (torn := _host.find_torn(*source.extent())):
        start, end, mark = torn
        low, high = source.extent()
        low, high = max(low, start), min(high, end)
        for sample in (read(low, min(high - low, _SAMPLE_BYTES)), _first_bytes(source, read)):
            if len(sample) >= min(_TELLING_BYTES, end - start) and sample in 2 * mark:
                raise ValueError(
                    "x was partly overwritten by a call that failed, and has not been filled again"
                )
        _host.forget_torn(start, end)
    if call.target:
        _host.forget_torn(*call.target.extent())


def _first_bytes(view: View, read: Read) -> bytes:
    """In the order of the elements, which is how a strided array is marked."""
    *outer, (run, _) = view.axes()
    offsets = ([index * step for index in range(min(n, _SAMPLE_BYTES))] for n, step in outer)
    found = b""
    for parts in itertools.product(*offsets):
        found += read(view.address + sum(parts), min(run, _SAMPLE_BYTES - len(found)))
        if len(found) == _SAMPLE_BYTES:
            break
    return found
