"""CuPy arrays."""

import sys
from collections.abc import Callable
from typing import Any

from clique_client._arrays.view import View


def view(array: Any) -> View:
    data = array.data
    strides = None if array.flags.c_contiguous else array.strides
    place = (data.ptr, array.shape, strides, array.dtype, True, data.device_id)
    return View(array, *place, current_stream, None, empty)


def empty(like: Any, shape: tuple[int, ...]) -> Any:
    with like.device:
        return sys.modules["cupy"].empty(shape, like.dtype)


def current_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


def stream_finder() -> Callable[[int], int]:
    return current_stream
