"""Glue for each array library: all that the rest of the client sees of an array is a `View`."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from clique_client._arrays import cupy, dlpack, protocols, torch
from clique_client._arrays.view import View
from clique_kernels import _host

__all__ = ["View", "default_stream", "like", "stream_handle", "view"]

_adapters: dict[type, Callable[[Any], View]] = {np.ndarray: protocols.from_numpy}


def view(array: object) -> View:
    if adapter := _adapters.get(type(array)):
        return adapter(array)
    if isinstance(array, np.ndarray):
        return protocols.from_subclass(array)
    if isinstance(array, np.generic):
        return protocols.from_scalar(array)
    # Whoever holds such an array has imported its library, so this need not.
    for library, name, glue in (("torch", "Tensor", torch), ("cupy", "ndarray", cupy)):
        if isinstance(array, getattr(sys.modules.get(library), name, ())):
            made: View = glue.view(array)
            _adapters[type(array)] = glue.view
            _host.register_array_type(type(array), glue is torch, glue.empty, glue.stream_finder())
            return made
    if hasattr(array, "__cuda_array_interface__"):
        return protocols.from_cuda_interface(array)
    try:
        return protocols.from_buffer(array)
    except (TypeError, ValueError, BufferError, RuntimeError):
        if hasattr(array, "__dlpack__"):
            return dlpack.view(array)
    raise TypeError(
        f"expected an array (NumPy, CuPy, torch, DLPack, a buffer or __cuda_array_interface__), "
        f"got {type(array).__name__}"
    )


def like(model: object, array: object) -> object:
    """A NumPy or CuPy array, as a tensor if the model is one."""
    return torch.adopt(array, model) if _adapters.get(type(model)) is torch.view else array


def default_stream(device: int) -> int:
    """With no array to ask: the stream that torch, or else CuPy, has been told to use."""
    library = sys.modules.get("torch")
    if library and library.cuda.is_initialized() and (stream := torch.current_stream(device)):
        return stream
    return cupy.current_stream(device) if "cupy" in sys.modules else 0


def stream_handle(stream: Any) -> int:
    """The driver's handle for a stream of any library."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("ptr", "cuda_stream"):
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream must be a CUDA stream or its handle, got {stream!r}")
