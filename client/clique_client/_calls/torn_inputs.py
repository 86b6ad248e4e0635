"""Refuses an input that a failed call has left half overwritten, until it is filled again.

The failed call fills the array with a mark that no data has (`core/torn.h`), and notes its
addresses.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from clique_client._arrays import View
from clique_client._calls.call import Call
from clique_kernels import _host

Read = Callable[[int, int], bytes]  # that many bytes at an address
NOTE = "; a call had begun to overwrite its input on this rank, so fill that array again"
_TELLING_BYTES = 32  # of the mark in a row: more than any one element
_FEWEST_BYTES = 4  # of a short input. Fewer could match by chance


def _read_host(address: int, nbytes: int) -> bytes:
    return bytes((ctypes.c_char * nbytes).from_address(address))


def check(call: Call, async_op: bool, read: Read = _read_host) -> None:
    for name, source in (("x", call.source), ("residual", call.residual)):
        if not source:
            continue
        low, high = source.extent()
        for start, end, origin, mark in _host.find_torn(low, high):
            if _has_mark(source, read(low, high - low), mark, origin, end - start):
                raise ValueError(
                    f"{name} was partly overwritten by a call that failed, "
                    "and has not been filled again"
                )
            if source.strides is None or (low, high) == (start, end):
                _host.forget_torn(origin, low, high)
    # The next call may be checked before this one has filled it.
    if async_op and call.target and call.target.strides is None:
        for _, _, origin, _ in _host.find_torn(*call.target.extent()):
            _host.forget_torn(origin, *call.target.extent())


def _has_mark(view: View, extent: bytes, mark: bytes, origin: int, torn_bytes: int) -> bool:
    """A contiguous array is marked by address, and a strided one in the order of its elements."""
    low = view.extent()[0]
    lengths, strides = zip(*view.axes(), strict=True)

    def elements(memory: bytes) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        return np.ndarray(lengths, np.uint8, memory, view.address - low, strides)

    marked = (mark * (len(extent) // len(mark) + 2))[(low - origin) % len(mark) :]
    run = max(min(view.nbytes, torn_bytes, _TELLING_BYTES), _FEWEST_BYTES)
    if b"\1" * run in (elements(extent) == elements(marked)).tobytes():
        return True
    return view.strides is not None and mark[:run] in elements(extent).tobytes()
