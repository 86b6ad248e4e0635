"""CuPy arrays."""

import sys
from typing import Any

from clique_client._arrays.view import View


def view(array: Any) -> View:
    data = array.data
    strides = None if array.flags.c_contiguous else array.strides
    return View(
        array, data.ptr, array.shape, strides, array.dtype, True, data.device_id, current_stream
    )


def current_stream(device: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)
