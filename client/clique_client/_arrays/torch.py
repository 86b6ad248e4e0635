"""torch tensors."""

import functools
import sys
from typing import Any

import numpy as np

from clique_client._arrays.view import View


def view(tensor: Any) -> View:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: pass a dense one")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy conjugate or negation: resolve it first")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"tensors on {tensor.device} are not supported")
    dtype = _dtype(tensor.dtype)
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own")
    strides = None
    if not tensor.is_contiguous():
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    device = tensor.get_device() if tensor.is_cuda else None
    return View(tensor, address, tuple(tensor.shape), strides, dtype, True, device, current_stream)


@functools.cache
def _dtype(torch_dtype: Any) -> np.dtype[np.generic]:
    try:
        dtype: np.dtype[np.generic] = np.dtype(str(torch_dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of {torch_dtype} are not supported") from None
    return dtype


def current_stream(device: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)
