"""Element types and ops, and which go together."""

import sys

import ml_dtypes
import numpy as np

from clique_kernels import _host
from clique_proto.layout import DType, Op

OPS = {sys.intern(op.name.lower()): op for op in Op if op}
DTYPES: dict[np.dtype[np.generic], DType] = {
    np.dtype(ml_dtypes.bfloat16 if code is DType.BFLOAT16 else code.name.lower()): code
    for code in DType
    if code
}
_host.register_names(np.ndarray, dict(DTYPES), dict(OPS))

_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
_COMPLEX = (DType.COMPLEX64, DType.COMPLEX128)


def _ops_of(code: DType) -> tuple[str, ...]:
    if code in _COMPLEX:
        return ("sum", "avg")
    extra = ("avg",) if code in _FLOATS else ("and", "or", "xor")
    return ("sum", "prod", "min", "max", *extra)


_ALLOWED = {
    (dtype, name): (code, OPS[name]) for dtype, code in DTYPES.items() for name in _ops_of(code)
}


def reduction(dtype: np.dtype[np.generic], op: object) -> tuple[DType, Op]:
    """The codes of a reduction, or an error that says why there is no such thing."""
    if not isinstance(op, str):
        raise TypeError(f"op must be a string, one of {', '.join(OPS)}; got {op!r}")
    if codes := _ALLOWED.get((dtype, op)):
        return codes
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}: choose from {', '.join(OPS)}")
    if not dtype.isnative:
        raise TypeError(f"cannot reduce {dtype.str}: convert it to this machine's byte order")
    if dtype not in DTYPES:
        raise TypeError(f"cannot reduce {dtype}: the types are {', '.join(map(str, DTYPES))}")
    raise TypeError(f"{dtype} does not take op {op!r}, only {', '.join(_ops_of(DTYPES[dtype]))}")
