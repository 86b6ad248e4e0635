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


def from_subclass(array: NDArray[Any]) -> View:
    kind = type(array)
    own_arithmetic = (
        kind.__array_ufunc__ is not np.ndarray.__array_ufunc__
        or kind.__array_function__ is not np.ndarray.__array_function__
    )
    if own_arithmetic or isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            f"a {kind.__name__} means more than its elements, such as a mask or a unit, which "
            "would not reach the peers: pass a plain array, such as numpy.asarray(x)"
        )
    return from_numpy(array)


def from_scalar(scalar: np.generic) -> View:
    """As a buffer, a datetime64 would be 8 separate bytes."""
    return dataclasses.replace(from_numpy(np.array(scalar)), writable=False)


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
