"""Random inputs, and the NumPy loop that gives the exact bits of their reduction."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def numpy_type(name: str) -> np.dtype[Any]:
    """The type of that name, bfloat16 included."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # Takes over a second to import with some versions of NumPy.

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def random_values(rank: int, count: int, dtype: np.dtype[Any]) -> Array:
    """`count` values that depend on the rank and the index, and are the same in every process."""
    generator = np.random.default_rng(rank)
    if dtype.kind == "b":
        return generator.integers(2, size=count, dtype=np.bool_)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, count, dtype, endpoint=True)
    if dtype.kind == "c":
        return random_values(rank, 2 * count, np.finfo(dtype).dtype).view(dtype)
    # Magnitudes from 0.5 to 1.5 keep out zeros and NaN, where NumPy's bits are not the contract.
    values: Array = generator.random(count, np.float64 if dtype.itemsize == 8 else np.float32)
    values *= 2
    values -= 1
    values += np.copysign(0.5, values)
    return values.astype(dtype, copy=False)


def reduce_in_rank_order(inputs: Iterable[Array], op: str) -> Array:
    """Combine the ranks' arrays one after another; 16-bit floats do so in float32."""
    arrays = iter(inputs)
    first = next(arrays)
    narrow = first.dtype.name in ("float16", "bfloat16")
    total: Array = first.astype(np.float32 if narrow else first.dtype)
    ranks = 1
    for array in arrays:
        _UFUNCS[op](total, array.astype(total.dtype, copy=False), out=total)
        ranks += 1
    if op == "avg":
        # By parts, because NumPy divides a complex number by multiplying with a reciprocal.
        parts = total.view(total.real.dtype)
        parts /= ranks
    with np.errstate(over="ignore"):
        return total.astype(first.dtype, copy=False)


def count_wrong(result: Array, expected: Array) -> int:
    """The number of elements that differ in any bit."""
    word = f"u{min(expected.itemsize, 8)}"
    differs = result.view(word) != expected.view(word)
    if not differs.any():
        return 0
    return int(np.count_nonzero(differs.reshape(expected.size, -1).any(axis=1)))
