"""Checks of single arguments. Each raises TypeError or ValueError, and says what is wrong."""

import numbers
from typing import Any

from clique_client._arrays import View
from clique_client._core.dtypes import has_gaps
from clique_client._core.errors import UnsupportedError
from clique_client._runtime import cuda_driver
from clique_kernels import _host, shapes

_LONGEST_TIMEOUT = 1e8  # about three years; longer ones overflow gRPC's deadlines

integer, rank, tag = _host.read_integer, _host.read_rank, _host.read_tag
lengths = _host.read_lengths


def seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, got {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def device(value: Any) -> int | None:
    """The CUDA device that a string, a number or a library's device object names; None is host."""
    if value is None:
        return None
    number = getattr(value, "id", value)  # cupy.cuda.Device
    if not isinstance(number, int) or isinstance(number, bool):
        kind, colon, index = str(value).partition(":")
        if kind == "cpu":
            return None
        if kind != "cuda" or (colon and not index.isdecimal()):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {value!r}")
        number = int(index) if colon else cuda_driver().current_device()
    if not 0 <= number < (count := cuda_driver().device_count()):
        raise ValueError(f"there is no CUDA device {number}: this process sees {count}")
    return number


def writable(view: View, name: str) -> View:
    if view.immutable:
        raise TypeError(f"{name} is immutable, or cannot show that it is not: give another as out")
    if not view.writable:
        raise ValueError(f"{name} is read-only, so it cannot take the result")
    if view.device is not None and has_gaps(view.dtype):
        raise TypeError(f"{name} has gaps between its fields, which a GPU call would overwrite")
    if view.overlaps_itself():
        raise ValueError(f"{name} overlaps itself, so it cannot take the result")
    return view


def axes(view: View) -> list[tuple[int, int]]:
    """Of a GPU array."""
    if len(found := view.axes()) > shapes.MAX_AXES:
        raise UnsupportedError(f"the array has over {shapes.MAX_AXES - 1} strided axes")
    return found
