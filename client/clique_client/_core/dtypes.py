"""Element types and ops, and which go together."""

import contextlib
import functools
import sys
from typing import Any

import numpy as np

from clique_kernels import _host
from clique_proto.layout import DType, Op

NumpyType = np.dtype[np.generic]

OPS = {sys.intern(op.name.lower()): op for op in Op if op}
_CODES = {code.name.lower(): code for code in DType if code not in (DType.NONE, DType.OTHER)}


@functools.lru_cache(256)
def code_of(dtype: NumpyType) -> DType:
    if dtype.hasobject:
        raise TypeError(f"elements of {dtype} refer to Python objects, which peers cannot use")
    if not dtype.isnative or dtype.name not in _CODES:
        return DType.OTHER
    code = _CODES[dtype.name]
    if code is DType.BFLOAT16:
        _register_bfloat16()
    return code


@functools.lru_cache(256)
def name_of(dtype: NumpyType) -> str:
    """NumPy works `name` out anew each time, which takes as long as a small call."""
    return dtype.name


def has_gaps(dtype: NumpyType) -> bool:
    """Whether a record has bytes that are in no field. In a view of some fields, they hold the
    others."""
    if not (fields := dtype.base.fields):
        return False
    end = 0
    for field, offset, *_ in sorted(fields.values(), key=lambda entry: entry[1]):
        if offset > end or has_gaps(field):
            return True
        end = max(end, offset + field.itemsize)
    return end < dtype.base.itemsize


def to_dtype(description: Any) -> NumpyType:
    """The NumPy type for whatever NumPy takes, for a type of torch's, or for "bfloat16"."""
    if type(description).__module__ == "torch":
        description = str(description).removeprefix("torch.")
    with contextlib.suppress(TypeError):
        return np.dtype(description)  # type: ignore[no-any-return]
    import ml_dtypes  # noqa: F401  # it teaches NumPy more names, and takes a second to import

    return np.dtype(description)  # type: ignore[no-any-return]


def why_not(dtype: NumpyType, op: object) -> Exception:
    """Of a reduction for which there is no loop."""
    if not isinstance(op, str):
        return TypeError(f"op must be a string, one of {', '.join(OPS)}; got {op!r}")
    if op not in OPS:
        return ValueError(f"unknown op {op!r}: choose from {', '.join(OPS)}")
    if (code := code_of(dtype)) is not DType.OTHER:
        ops = (name for name, each in OPS.items() if _host.can_reduce(code, each))
        return TypeError(f"{dtype} does not take op {op!r}, only {', '.join(ops)}")
    if not dtype.isnative:
        return TypeError(f"cannot reduce {dtype.str}: convert it to this machine's byte order")
    return TypeError(f"cannot reduce {dtype}: the types are {', '.join(_CODES)}")


@functools.cache
def _register_bfloat16() -> None:
    _host.register_name(to_dtype("bfloat16"), DType.BFLOAT16, 2)


for _name, _op in OPS.items():
    _host.register_name(_name, _op, 0)
for _name, _code in _CODES.items():
    if _code is not DType.BFLOAT16:
        _host.register_name(np.dtype(_name), _code, np.dtype(_name).itemsize)
