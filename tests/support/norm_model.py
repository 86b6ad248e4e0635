"""all_reduce_norm in NumPy, bit for bit."""

import ml_dtypes
import numpy as np

import reference

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)


def _rounded(values, dtype):
    return np.where(np.isnan(values), np.float32("nan"), values).astype(dtype)


def _pairwise_sum(values):
    while values.shape[-1] > 1:
        if values.shape[-1] % 2:
            values = np.concatenate([values, np.zeros_like(values[..., :1])], axis=-1)
        values = values[..., ::2] + values[..., 1::2]
    return values


@np.errstate(all="ignore")
def all_reduce_norm(xs, residual, weight, eps=1e-6, weight_offset=0.0):
    """Given every rank's x: the new residual, and the result."""
    f32 = np.float32
    total = reference.reduce([x.ravel() for x in xs]).reshape(residual.shape)
    residual = _rounded(total.astype(f32) + residual.astype(f32), residual.dtype)
    h = residual.astype(f32)
    factor = f32(1) / np.sqrt(_pairwise_sum(h * h) / f32(h.shape[-1]) + f32(eps))
    return residual, _rounded(h * factor * (f32(weight_offset) + weight.astype(f32)), weight.dtype)


@np.errstate(all="ignore")
def to_fp8(result):
    """The values and the scales."""
    result = result.astype(np.float32)
    amax = np.abs(result).max(axis=-1, keepdims=True)
    scales = _rounded(np.maximum(amax, np.float32(1e-4)) / np.float32(448), np.float32)
    return _rounded(result / scales, E4M3), scales
