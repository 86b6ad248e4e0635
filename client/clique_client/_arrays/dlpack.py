"""Anything with `__dlpack__`. NumPy cannot read these for us: it takes no bfloat16 and no GPU."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from clique_client._arrays.view import View
from clique_client._core.dtypes import to_dtype

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_READ_ONLY, _COPIED = 1, 2
_LEGACY_STREAM = 1
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("version_and_owner", c_uint64 * 3), ("flags", c_uint64), ("tensor", _Tensor))


def _export(array: Any, options: dict[str, int]) -> tuple[Any, bool]:
    """The capsule, and whether the exporter knows DLPack 1.0."""
    try:
        return array.__dlpack__(max_version=(1, 0), **options), True
    except TypeError:
        return array.__dlpack__(**options), False


def _may_be_written(array: Any, knows_flags: bool) -> bool:
    """Of a capsule from before DLPack 1.0, which has no flag for that. JAX, whose arrays are
    immutable, gives these though it knows of the flag, and tells NumPy that they are read-only."""
    if knows_flags:
        return False
    to_numpy = array.__dlpack_device__()[0] == _CPU and hasattr(array, "__array__")
    return not to_numpy or bool(np.asarray(array).flags.writeable)


def view(array: Any) -> View:
    kind, device = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _PINNED, _MANAGED):
        raise TypeError(f"arrays on DLPack device type {kind} are not supported")
    on_gpu = kind in (_CUDA, _MANAGED)
    options = {"stream": _LEGACY_STREAM} if on_gpu else {}
    try:
        capsule, knows_flags = _export(array, options)
    except BufferError as error:
        raise TypeError(f"this {type(array).__name__} cannot be shared: {error}") from error
    # The capsule is never marked as used, so it owns the tensor for as long as the view holds it.
    name, immutable = _name(capsule), False
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer(capsule, name))
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _COPIED)
    else:
        tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))
        writable = _may_be_written(array, knows_flags)
        immutable = not writable
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise TypeError(f"DLPack type {tensor.code} with {tensor.lanes} lanes is not supported")
    dtype = to_dtype(f"{_KINDS[tensor.code]}{tensor.bits}".replace("bool8", "bool"))
    strides = None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    return View(
        capsule,
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        strides,
        dtype,
        writable,
        device if on_gpu else None,
        producer=_LEGACY_STREAM if on_gpu else None,
        immutable=immutable,
    )
