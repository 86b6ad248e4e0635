"""NumPy arrays, buffers and `__cuda_array_interface__`."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clique_client._arrays.view import View


def from_numpy(array: NDArray[Any]) -> View:
    flags = array.flags
    strides = None if flags.c_contiguous else array.strides
    return View(array, array.ctypes.data, array.shape, strides, array.dtype, flags.writeable)


def from_buffer(buffer: Any) -> View:
    return from_numpy(np.asarray(memoryview(buffer)))


def from_cuda_interface(array: Any) -> View:
    from clique_client._runtime import cuda_driver

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("masked GPU arrays are not supported")
    address, readonly = interface["data"]
    strides, stream = interface.get("strides"), interface.get("stream")
    dtype = getattr(array, "dtype", None)  # a typestr cannot say bfloat16
    view = View(
        array,
        address,
        tuple(interface["shape"]),
        None if strides is None else tuple(strides),
        dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"]),
        not readonly,
        cuda_driver().device_of(address),
        producer=stream,
    )
    return dataclasses.replace(view, current_stream=lambda _: stream) if stream else view
