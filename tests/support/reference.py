"""Test data, and the NumPy loop whose bits Clique must give."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
COMMON_OPS = ["sum", "prod", "min", "max"]
REDUCTIONS = (
    [(dtype, op) for dtype in FLOATS for op in [*COMMON_OPS, "avg"]]
    + [(t, op) for t in [*INTEGERS, np.dtype(bool)] for op in [*COMMON_OPS, "and", "or", "xor"]]
    + [(dtype, op) for dtype in COMPLEX for op in ["sum", "avg"]]
)
_UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def data(rank, count, dtype="float32", round=0):
    """Values that depend on rank, index and round, and whose sum depends on its order."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng([rank, round])
    if dtype in COMPLEX:
        return data(rank, 2 * count, np.finfo(dtype).dtype, round).view(dtype)
    if dtype in FLOATS:
        values = random.random(count, np.float64 if dtype.itemsize == 8 else np.float32)
        return ((values - 0.5) * 3.7 ** (rank % 3)).astype(dtype)
    raw = random.integers(0, 2 if dtype.kind == "b" else 256, count * dtype.itemsize, np.uint8)
    return raw.view(dtype)


def special(rank, size, dtype):
    """Every pair of special values, on each rank in turn against all the others."""
    info = ml_dtypes.finfo(dtype)
    tiny = info.smallest_subnormal
    values = np.array([0.0, -0.0, tiny, -tiny, info.tiny, info.max, np.inf, -np.inf, np.nan, 1])
    mine, others = (grid.ravel() for grid in np.meshgrid(values, values))
    return np.concatenate([mine if turn == rank else others for turn in range(size)]).astype(dtype)


def reduce(arrays, op="sum"):
    dtype = arrays[0].dtype
    if dtype in COMPLEX:
        return reduce([array.view(np.finfo(dtype).dtype) for array in arrays], op).view(dtype)
    wide = np.dtype("float32") if dtype in FLOATS[:2] else dtype
    with np.errstate(all="ignore"):
        total = arrays[0].astype(wide)
        for array in arrays[1:]:
            before, value = total, array.astype(wide)
            total = _UFUNCS[op](before, value)
            if dtype in FLOATS and op in ("min", "max"):  # NumPy takes either zero
                first = np.signbit(before) == (op == "min")
                total = np.where(before == value, np.where(first, before, value), total)
        if op == "avg":
            total = total / wide.type(len(arrays))
        if dtype in FLOATS:
            total = np.where(np.isnan(total), wide.type(np.nan), total)
        return np.asarray(total).astype(dtype)


def expected(size, count, dtype="float32", round=0, op="sum"):
    return reduce([data(rank, count, dtype, round) for rank in range(size)], op)


def assert_same_bits(got, want, context=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), context
    wrong = np.flatnonzero(
        np.frombuffer(got.tobytes(), np.uint8) != np.frombuffer(want.tobytes(), np.uint8)
    )
    if wrong.size:
        at = wrong[0] // got.itemsize
        raise AssertionError(
            f"{context}: {wrong.size} bytes of {got.nbytes} differ, first in element {at}: "
            f"got {got.ravel()[at]!r}, want {want.ravel()[at]!r}"
        )
