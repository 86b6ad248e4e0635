"""Every type and op, bit for bit: through the public interface, and on every instruction set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import reference
from clique_client._core import dtypes
from clique_kernels import _host
from harness import run
from reference import FLOATS, REDUCTIONS, assert_same_bits, data, expected

instruction_sets = pytest.mark.parametrize("isa", _host.instruction_sets())


def combine(isa, arrays, op, out=None):
    out = np.empty_like(arrays[0]) if out is None else out
    addresses = [array.ctypes.data for array in arrays]
    _host.reduce_with(
        isa, dtypes.code_of(out.dtype), dtypes.OPS[op], addresses, out.ctypes.data, out.nbytes
    )
    return out


@pytest.mark.parametrize(("size", "threads"), [(1, 1), (2, 1), (3, 3), (5, 1)])
def test_every_type_and_op(size, threads):
    def member(comm):
        for round, (dtype, op) in enumerate(REDUCTIONS):
            for count in (1, 67, 70_000 // dtype.itemsize + 1):
                x = data(comm.rank, count, dtype, round)
                assert comm.all_reduce(x, op) is x
                assert_same_bits(x, expected(size, count, dtype, round, op), f"{dtype} {op}")
        return comm.stats()["calls"]

    assert run(size, member, threads=threads) == [3 * len(REDUCTIONS)] * size


def test_every_other_type_and_op_is_refused():
    others = [">f4", "longdouble", "datetime64[s]", "object", "U1", "i4,i4"]
    with clique.init(rank=0, size=1) as comm:
        for dtype in [*dict(REDUCTIONS), *map(np.dtype, others)]:
            for op in dtypes.OPS:
                if (dtype, op) not in REDUCTIONS:
                    with pytest.raises(
                        TypeError, match=r"cannot reduce|does not take|Python objects"
                    ):
                        comm.all_reduce(np.zeros(3, dtype), op)
        with pytest.raises(ValueError, match="choose from sum"):
            comm.all_reduce(np.zeros(3), "SUM")
        with pytest.raises(TypeError, match="op must be a string"):
            comm.all_reduce(np.zeros(3), None)


@instruction_sets
def test_loops_on_every_type_and_op(isa):
    for dtype, op in REDUCTIONS:
        for size, count in [(1, 35), (2, 1), (7, 1003), (64, 70)]:
            arrays = [data(rank, count, dtype) for rank in range(size)]
            assert_same_bits(combine(isa, arrays, op), reference.reduce(arrays, op), (dtype, op))
        if dtype in FLOATS:
            arrays = [reference.special(rank, 3, dtype) for rank in range(3)]
            assert_same_bits(combine(isa, arrays, op), reference.reduce(arrays, op), (dtype, op))


@instruction_sets
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_loops_on_every_16_bit_pattern(isa, dtype):
    every = np.arange(1 << 16, dtype=np.uint16)
    shuffled = np.random.default_rng(0).permutation(every)
    # Neighbours make ties for the rounding; opposites cancel.
    groups = [[], [every + 1], [every ^ 0x8000], [shuffled], [every - 0x2C00, shuffled]]
    for others in groups:
        arrays = [bits.view(dtype) for bits in (every, *others)]
        for op in ("sum", "prod", "min", "max", "avg"):
            assert_same_bits(combine(isa, arrays, op), reference.reduce(arrays, op), op)


@instruction_sets
def test_loops_take_any_nonzero_byte_as_true(isa):
    arrays = [data(rank, 999, "uint8") & 0x82 for rank in range(3)]
    for op in ("and", "or", "xor"):
        got = combine(isa, [array.view(bool) for array in arrays], op)
        assert_same_bits(got, reference.reduce([array != 0 for array in arrays], op))


@instruction_sets
@given(
    reduction=st.sampled_from([pair for pair in REDUCTIONS if pair[0].kind != "b"]),
    count=st.integers(0, 300),
    offsets=st.lists(st.integers(1, 64), min_size=1, max_size=9),
    seed=st.integers(0, 2**32),
)
def test_loops_on_any_bits_alignment_and_length_in_place(isa, reduction, count, offsets, seed):
    dtype, op = reduction
    nbytes = count * dtype.itemsize
    buffers = np.random.default_rng(seed).integers(0, 256, (len(offsets), nbytes + 128), np.uint8)
    arrays = [row[at : at + nbytes].view(dtype) for row, at in zip(buffers, offsets, strict=True)]
    target = seed % len(arrays)
    want = buffers.copy()
    want[target, offsets[target] :][:nbytes] = reference.reduce(arrays, op).view(np.uint8)
    combine(isa, arrays, op, arrays[target])
    assert_same_bits(buffers, want)
