"""torch tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from clique_client._arrays.view import View
from clique_client._core.dtypes import code_of, to_dtype
from clique_kernels import _host
from clique_proto.layout import DType


def view(tensor: Any) -> View:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {type(tensor).__name__} means more than its memory, if it has any: "
            "pass a plain tensor"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: pass a dense one")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy conjugate or negation: resolve it first")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"tensors on {tensor.device} are not supported")
    dtype = _dtype(tensor.dtype)
    require_memory(tensor)
    strides = None
    if not tensor.is_contiguous():
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    device = tensor.get_device() if tensor.is_cuda else None
    shape = tuple(tensor.shape)
    place = (tensor.data_ptr(), shape, strides, dtype, True, device)
    return View(tensor, *place, current_stream, None, empty)


def require_memory(tensor: Any) -> None:
    """Without it, torch's own copies crash too."""
    name = type(tensor).__name__
    try:
        storage = tensor.untyped_storage()
        start, nbytes = storage.data_ptr(), storage.nbytes()
    except RuntimeError as error:  # as inside vmap
        raise TypeError(f"this {name} has no memory of its own: {error}") from None
    count = tensor.numel()
    if not tensor.is_contiguous() and count:
        count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if count and not (start and (tensor.storage_offset() + count) * tensor.itemsize <= nbytes):
        raise TypeError(
            f"this {name} has no memory for its elements: "
            "its storage has been freed or shrunk, or it never had any"
        )


def adopt(array: Any, like: Any) -> Any:
    """A NumPy or CuPy array as a tensor of `like`'s type, with no copy."""
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes', which DLPack may not carry
        array = array.view(f"i{array.dtype.itemsize}")
    return sys.modules["torch"].from_dlpack(array).view(like.dtype)


def empty(like: Any, shape: tuple[int, ...]) -> Any:
    return like.new_empty(shape)


@functools.cache
def _dtype(torch_dtype: Any) -> np.dtype[np.generic]:
    try:
        dtype = to_dtype(torch_dtype)
    except TypeError:
        raise TypeError(f"tensors of {torch_dtype} are not supported") from None
    if (code := code_of(dtype)) is not DType.OTHER:
        _host.register_name(torch_dtype, code, dtype.itemsize)
    return dtype


def current_stream(device: int) -> int:
    return stream_finder()(device)


@functools.cache
def stream_finder() -> Callable[[int], int]:
    torch = sys.modules["torch"]

    def public(device: int) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    # The public function makes a Stream object, which takes as long as a kernel's launch.
    return getattr(torch._C, "_cuda_getCurrentRawStream", public)
