"""Checks of all_reduce_norm that hold wherever the arrays are."""

import random

import numpy as np

import norm_model
from reference import BFLOAT16

TYPES = [np.dtype("float32"), np.dtype("float16"), BFLOAT16]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 3e38, 6e4]


class OnHost:
    upload = download = staticmethod(np.array)


@np.errstate(all="ignore")
def inputs(size, shape, dtype, seed, special=False):
    """All ranks' x, the residual and the weight. Many values are zero, which a push must carry."""
    draw = np.random.default_rng(seed)
    arrays = [
        draw.standard_normal(each, np.float32) for each in [shape] * (size + 1) + [shape[-1:]]
    ]
    for array in arrays[:size]:
        array *= draw.random(shape) < draw.choice([0.2, 1])
    if special and arrays[0].size:
        for array in arrays[:-1]:
            array.reshape(-1)[draw.integers(array.size, size=2)] = draw.choice(SPECIAL, 2)
            array.reshape(-1, shape[-1])[0] *= draw.choice([0, 1e-24])
    *xs, residual, weight = (array.astype(dtype) for array in arrays)
    return xs, residual, weight


def same(got, want, what):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    got, want = (np.ascontiguousarray(each).view(f"u{each.itemsize}") for each in (got, want))
    assert (got == want).all(), f"{what}: {(got != want).sum()} of {want.size} differ"


class Placed:
    """An array inside a larger one: by itself, off alignment, or as every other element."""

    def __init__(self, memory, values, layout):
        whole = np.ones(2 * values.size + 2, values.dtype)
        self._memory, self._shape = memory, values.shape
        start, step = {"plain": (0, 1), "unaligned": (1, 1), "strided": (1, 2)}[layout]
        self._part = slice(start, start + step * values.size, step)
        whole[self._part] = values.ravel()
        self._whole = memory.upload(whole)
        self.array = self._whole[self._part].reshape(values.shape)

    def check(self, want, what):
        whole = self._memory.download(self._whole)
        same(whole[self._part].reshape(self._shape), want, what)
        assert (np.delete(whole, self._part) == 1).all(), f"around {what}"


def check_call(comm, memory, shape, dtype, seed, layouts=("plain",)):
    """The ranks share the seed, and differ in how they lay out their arrays and make the call."""
    shared, own = random.Random(seed), random.Random(seed * 100 + comm.rank)
    xs, residual, weight = inputs(comm.size, shape, dtype, seed, shared.random() < 0.3)
    eps, offset, fp8 = shared.choice([1e-6, 1e-5, 0]), shared.choice([0, 1]), shared.random() < 0.4
    want_residual, want = norm_model.all_reduce_norm(xs, residual, weight, eps, offset)
    want_pair = norm_model.to_fp8(want) if fp8 else ()
    if fp8 and memory is not OnHost:
        want_pair = want_pair[0].view("uint8"), want_pair[1]

    def place(values):
        return Placed(memory, values, own.choice(layouts))

    x, r, w = place(xs[comm.rank]), place(residual), place(weight)
    form = own.choice(["in place", "out", "pair"][: 2 + fp8])
    outs = {"in place": [], "out": [want], "pair": want_pair}[form]
    outs = [place(np.zeros_like(each)) for each in outs]
    out = tuple(each.array for each in outs) if form == "pair" else outs[0].array if outs else None
    async_op = own.random() < 0.3
    result = comm.all_reduce_norm(
        x.array, r.array, w.array, eps, out=out, weight_offset=offset, fp8=fp8, async_op=async_op
    )
    result = result.wait() if async_op else result
    what = f"{shape} {dtype} {form}, seed {seed}"
    r.check(want_residual, f"the residual of {what}"), w.check(weight, "the weight")
    x.check(xs[comm.rank] if form == "out" else want, f"x of {what}")
    for each, wanted in zip(outs, want_pair if form == "pair" else [want], strict=False):
        each.check(wanted, f"out of {what}")
    if not fp8 or form == "pair":
        assert result is (x.array if out is None else out)
    else:
        for each, wanted in zip(result, want_pair, strict=True):
            same(memory.download(each), wanted, f"the FP8 result of {what}")


def check_mix(comm, memory, calls, most=400_000):
    draw = random.Random(0)
    hiddens = [1, 7, 8, 255, 576, 4096, 4097, 8192, 8200, 16384, 50_001, 100_000]
    for seed in range(calls):
        hidden = draw.choice(hiddens)
        rows = min(draw.choice([0, 1, 2, 5, 16, 17, 33, 70, 300]), most // hidden)
        shape = draw.choice([(rows, hidden), (rows, hidden), (1, rows, hidden), (hidden,)])
        layouts = ("plain", "unaligned", "strided") if seed % 2 else ("plain",)
        check_call(comm, memory, shape, draw.choice(TYPES), seed, layouts)
