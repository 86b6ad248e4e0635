"""New arrays that are made from a view."""

import sys
from typing import Any

import numpy as np

from clique_client import _arrays
from clique_client._arrays.view import View
from clique_client._core.dtypes import name_of, to_dtype


def is_tensor(view: View) -> bool:
    return isinstance(view.owner, getattr(sys.modules.get("torch"), "Tensor", ()))


def e4m3_type(model: View) -> np.dtype[Any]:
    """For an array that `blank` makes. CuPy has no such type."""
    in_cupy = model.device is not None and not is_tensor(model)
    return to_dtype("uint8" if in_cupy else "float8_e4m3fn")


def blank(model: View, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
    """On the model's device: a tensor if that is one, or else NumPy's or CuPy's. It is `.owner`."""
    if is_tensor(model):
        tensor: Any = model.owner
        array = tensor.new_empty(shape, dtype=getattr(sys.modules["torch"], name_of(dtype)))
    else:
        array = View(None, 0, (), None, dtype, device=model.device).allocate(shape)
    made = _arrays.view(array)
    if made.device is not None:  # the allocator vouches for it on this stream only
        made.producer = made.current_stream(made.device)
    return made


def packed(view: View) -> View:
    """A host array's bytes in one run: the array itself if they are, or else a copy."""
    return view if view.strides is None else _arrays.view(np.ascontiguousarray(view.numpy()))
