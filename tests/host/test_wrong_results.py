"""Whatever could make a result silently wrong gives the exact bits, or an error."""

import ctypes
import mmap
import os
import platform
import random
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import calls
import clique_client as clique
import reference
from clique_client._calls import failure_report
from clique_kernels._host import row_code
from clique_proto import linux
from harness import caught
from reference import BFLOAT16, FLOATS, REDUCTIONS, assert_same_bits, data, expected


@pytest.fixture(scope="module", params=[2, 3], ids="{}-ranks".format)
def ranks(request, Ranks):
    with Ranks(request.param) as ranks:
        yield ranks


def thresholds(comm):
    """The sizes in bytes at which a call's path or its number of steps changes."""
    if comm._spans_nodes:  # where nodes differ in their plans
        return [64, 512, 2000, 32 << 10, 256 << 10, 2 << 20]
    plan = comm._dispatcher.host.plan
    chunk = plan.size * plan.slice_bytes
    return [64, 2000, plan.one_shot_bytes, 32 << 10, chunk, 2 * chunk]


def reducing(count, dtype="float32", op="sum", **options):
    return lambda comm: comm.all_reduce(data(comm.rank, count, dtype), op, **options)


MISMATCHES = {
    "count": (reducing(5), reducing(6), "5 x float32", "6 x float32"),
    "empty": (reducing(0), reducing(1), "0 x", "1 x"),
    "across inline": (reducing(500), reducing(501), "500 x", "501 x"),
    "across algorithms": (reducing(4), reducing(700_000), "(4 x", "700000 x"),
    "both large": (reducing(700_000), reducing(700_001), "700000 x", "700001 x"),
    "half types": (reducing(5, "float16"), reducing(5, BFLOAT16), " float16", "bfloat16"),
    "same bytes": (reducing(4, "int32"), reducing(2, "int64"), "int32", "int64"),
    "op": (reducing(5), reducing(5, op="avg"), "sum", "avg"),
    "collective": (reducing(0), lambda comm: comm.barrier(), "all_reduce", "barrier"),
    "queued": (reducing(5), lambda comm: reducing(6, async_op=True)(comm).wait(), "5 x", "6 x"),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_mismatch_raises_on_every_rank_with_both_calls(ranks, case):
    usual, odd, *words = MISMATCHES[case]

    def member(comm):
        comm.barrier()
        error = caught(odd if comm.rank == comm.size - 1 else usual, comm)
        assert repr(caught(usual, comm)) == repr(error)
        return error

    errors = ranks.run(member)
    assert len(set(map(repr, errors))) == 1
    assert type(errors[0]) is clique.MismatchError
    assert all(word in str(errors[0]) for word in words)


def test_call_that_every_rank_refuses_harms_nobody(ranks):
    def member(comm):
        for round in range(20):
            time.sleep(0.02 * (round == comm.rank))
            work = comm.all_reduce(data(comm.rank, 7, round=round), async_op=True)
            assert type(caught(comm.all_reduce, data(0, 3, "int8"), "avg")) is TypeError
            assert type(caught(comm.all_reduce, data(0, 3), stream=0)) is ValueError
            assert_same_bits(comm.all_reduce(data(comm.rank, 7)), expected(comm.size, 7))
            assert_same_bits(work.wait(), expected(comm.size, 7, round=round))
        return comm.stats()["calls"]

    assert set(ranks.run(member)) == {80}


@pytest.mark.parametrize("then", ["calls again", "leaves"])
def test_refused_call_is_never_paired_with_the_next(ranks, then):
    def member(comm):
        if comm.rank == 0:
            assert type(caught(comm.all_reduce, data(0, 5), "mean")) is ValueError
            if then == "leaves":
                return None
        return caught(reducing(5), comm)

    for error in ranks.run(member)[then == "leaves" :]:
        assert type(error) is clique.MismatchError
        assert "call 1, which it refused" in str(error)


def mix(comm):
    """No barriers, random delays, and every buffer spoilt as soon as its call returns."""
    plan, delays = random.Random(7), random.Random(comm.rank)
    edges, calls = thresholds(comm), []
    for round in range(90):
        dtype, op = plan.choice(REDUCTIONS)
        count = plan.choice(edges) // dtype.itemsize + plan.choice([-1, 0, 1, 17])
        calls.append((data(comm.rank, count, dtype, round), op, plan.random() < 0.1))
    results = []
    for x, op, barrier in calls:
        if delays.random() < 0.2:
            time.sleep(delays.random() * 0.002)
        out = np.empty_like(x) if delays.random() < 0.5 else None
        if delays.random() < 0.3:
            got = comm.all_reduce(x, op, out=out, async_op=True).wait()
        else:
            got = comm.all_reduce(x, op, out=out)
        results.append(got.copy())
        x.view(np.uint8)[:] = got.view(np.uint8)[:] = 0xFF  # NaN, in every float type
        if barrier:
            comm.barrier()
    for round, (got, (_, op, _)) in enumerate(zip(results, calls, strict=True)):
        want = expected(comm.size, got.size, got.dtype, round, op)
        assert_same_bits(got, want, f"round {round}, {op}")
    return len(results)


def test_mix_around_every_threshold_with_reused_buffers(ranks):
    assert set(ranks.run(mix)) == {90}


@pytest.mark.one_node("two nodes of two ranks have other bits")
def test_mix_with_threads_as_ranks_in_two_processes(run):
    assert run(4, mix, threads=2) == [90] * 4


@pytest.mark.slow_on_two_nodes
def test_back_to_back_calls_never_read_a_stale_slot(ranks):
    def member(comm):
        x, ramp = np.empty(40, np.int64), np.arange(40)
        total = comm.size * (comm.size + 1) // 2
        for round in range(1, 1500):
            np.multiply(ramp + round, comm.rank + 1, out=x)
            assert (comm.all_reduce(x) == (ramp + round) * total).all()
        return round

    assert set(ranks.run(member)) == {1499}


def lay_out(kind, shape, dtype):
    """An array of this shape inside a buffer of guard bytes."""
    rows, columns = shape
    size = dtype.itemsize
    offset, strides = {
        "contiguous": (64, (columns * size, size)),
        "unaligned": (65, (columns * size, size)),
        "transposed": (64, (size, rows * size)),
        "padded": (67, (columns * size + 3, size)),
        "reversed": (64 + 2 * rows * columns * size, (-2 * columns * size, -2 * size)),
    }[kind]
    buffer = np.full(2 * rows * (columns + 2) * size + 256, 0xA5, np.uint8)
    return buffer, np.ndarray(shape, dtype, buffer, offset, strides)


LAYOUTS = ["contiguous", "unaligned", "transposed", "padded", "reversed"]


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype("int64"), np.dtype("complex128")], ids=str)
def test_layouts_differ_by_rank_and_bytes_around_are_untouched(ranks, dtype):
    def member(comm):
        checks = 0
        for shape in [(0, 3), (1, 1), (7, 13), (301, 67)]:
            count = shape[0] * shape[1]
            mine = data(comm.rank, count, dtype).reshape(shape)
            want = expected(comm.size, count, dtype).reshape(shape)
            for turn in range(2 * len(LAYOUTS)):
                kinds = [LAYOUTS[(turn + comm.rank + step) % len(LAYOUTS)] for step in (0, 2)]
                (x_buffer, x), (out_buffer, out) = (lay_out(k, shape, dtype) for k in kinds)
                x[...] = mine
                in_place = turn < len(LAYOUTS)
                assert_same_bits(comm.all_reduce(x, out=None if in_place else out), want, kinds)
                for kind, buffer, contents in zip(
                    kinds,
                    (x_buffer, out_buffer),
                    (want, None) if in_place else (mine, want),
                    strict=True,
                ):
                    right, array = lay_out(kind, shape, dtype)
                    if contents is not None:
                        array[...] = contents
                    assert_same_bits(buffer, right, kind)
                checks += 1
        return checks

    assert set(ranks.run(member)) == {40}


def test_output_that_cannot_take_the_result_is_refused():
    x = data(0, 12)
    frozen = x.view()
    frozen.flags.writeable = False
    refused = [
        ("read-only", frozen, None),
        ("read-only", data(1, 12), frozen),
        ("read-only", b"bytes", None),
        ("overlaps itself", as_strided(x, (4, 3), (0, 4)), None),
        ("overlaps itself", data(1, 12).reshape(4, 3), as_strided(x, (4, 3), (8, 4))),
        ("overlaps x", x[:8], x[4:]),
        ("overlaps x", x, x[::-1]),
        ("shape", x, np.empty((3, 4), "float32")),
    ]
    with clique.init(rank=0, size=1) as comm:
        for reason, source, out in refused:
            with pytest.raises(ValueError, match=reason):
                comm.all_reduce(source, out=out)
        assert_same_bits(x, data(0, 12))


def test_input_may_be_read_only_broadcast_or_interleaved_with_the_output(ranks):
    def member(comm):
        want = expected(comm.size, 12)
        x = data(comm.rank, 12)
        tiled = comm.all_reduce(np.broadcast_to(x, (3, 12)), out=np.empty((3, 12), "float32"))
        assert_same_bits(tiled, np.tile(want, (3, 1)))
        both = np.repeat(x, 2)
        assert_same_bits(comm.all_reduce(both[::2], out=both[1::2]), want)
        frozen = both[::2]
        frozen.flags.writeable = False
        return comm.all_reduce(frozen, out=both[::2])

    for got in ranks.run(member):
        assert_same_bits(got, expected(ranks.size, 12))


@pytest.mark.slow_on_two_nodes
def test_array_of_over_2_to_the_31_bytes(run):
    if psutil.virtual_memory().available < 1 << 30:
        pytest.skip("needs 1 GiB of free memory")
    tile, tiles = 1 << 24, 129

    def tiled(own_tiles):
        """2 GiB of addresses over little memory: all tiles but the last few are one."""
        whole = mmap.mmap(-1, tile * tiles)
        array = np.frombuffer(whole, np.uint8).reshape(tiles, tile)
        libc, fd, map_fixed = ctypes.CDLL(None), linux.memfd_create("tile"), 0x10
        libc.mmap.restype = ctypes.c_void_p
        os.ftruncate(fd, tile)
        for row in array[:-own_tiles]:
            place = (ctypes.c_void_p(row.ctypes.data), ctypes.c_size_t(tile))
            modes = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | map_fixed)
            assert libc.mmap(*place, *modes, fd, ctypes.c_long(0)) == row.ctypes.data
        os.close(fd)
        return array

    def member(comm):
        x, out = tiled(2), tiled(2)
        for round in (1, 2, 3):
            x[-round] = data(comm.rank, tile, "uint8", round)
        comm.all_reduce(x.ravel()[:-5], out=out.ravel()[:-5])
        for round in (1, 2, 3):
            want = expected(2, tile, "uint8", round)
            want[-5:] *= round > 1
            assert_same_bits(out[-round], want)
        return comm.stats()

    for stats in run(2, member):
        assert stats["bytes"] == tile * tiles - 5 > 2**31
        assert stats["shared_bytes"] <= 16 << 20


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bits_do_not_depend_on_the_message_size(ranks, dtype):
    def member(comm):
        vector, results = data(comm.rank, 31, dtype), set()
        for nbytes in [0, *thresholds(comm)]:
            for before in (0, 1, nbytes // dtype.itemsize):
                x = np.ones(nbytes // dtype.itemsize + 32, dtype)
                x[before : before + 31] = vector
                results.add(comm.all_reduce(x, "avg")[before : before + 31].tobytes())
        return results

    for results in ranks.run(member):
        assert results == {expected(ranks.size, 31, dtype, op="avg").tobytes()}


def flush_subnormals():
    """As libraries built with fast math do, through glibc's fenv_t."""
    libm = ctypes.CDLL("libm.so.6")
    environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    saved = bytes(environment)
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    environment[word] |= bits
    libm.fesetenv(environment)
    return lambda: libm.fesetenv(saved)


@pytest.mark.parametrize("flushing", [None, 1])
def test_special_values_match_numpy_even_if_a_rank_flushes_subnormals(ranks, flushing):
    cases = [(t, op, n) for t, op in REDUCTIONS if t in FLOATS for n in (1, 100)]

    def member(comm):
        inputs = [np.tile(reference.special(comm.rank, comm.size, t), n) for t, _, n in cases]
        tiny = np.array([1], np.uint32).view(np.float32)
        restore = flush_subnormals() if comm.rank == flushing else lambda: None
        results = [comm.all_reduce(x, op) for x, (_, op, _) in zip(inputs, cases, strict=True)]
        still_flushing = not (tiny + tiny).view(np.uint32)[0]
        restore()
        assert still_flushing == (comm.rank == flushing)
        return results

    for results in ranks.run(member):
        for got, (dtype, op, n) in zip(results, cases, strict=True):
            inputs = [reference.special(rank, ranks.size, dtype) for rank in range(ranks.size)]
            assert_same_bits(got, np.tile(reference.reduce(inputs, op), n), f"{dtype} {op}")


@pytest.mark.parametrize(
    "kind", ["all_gather", "gather", "reduce_scatter", "scatter", "all_to_all"]
)
@pytest.mark.parametrize("shapes", [((2, 3), (3, 2)), ((6,), (6, 1)), ((200, 3), (600,))], ids=str)
def test_rows_of_different_shapes_are_a_mismatch(ranks, kind, shapes):
    def member(comm):
        def rows(shape, step=1):
            return np.zeros((comm.size * step, *shape), "int8")[::step]

        calls.make(comm, kind, rows(shapes[0], 1 + comm.rank % 2))  # by different paths
        comm.all_reduce(rows(shapes[comm.rank == 1]))
        comm.broadcast(rows(shapes[comm.rank == 1]))
        return caught(calls.make, comm, kind, rows(shapes[comm.rank == 1]))

    for error in ranks.run(member):
        assert type(error) is clique.MismatchError
        assert all(f"rows of shape {shape}" in str(error) for shape in shapes)


@given(st.lists(st.lists(st.integers(0, 2**40), max_size=9), min_size=2, max_size=2))
def test_shapes_of_rows_have_codes_of_their_own(shapes):
    first, second = map(row_code, shapes)
    assert (first == second) == (shapes[0] == shapes[1])
    assert first >> 63 or failure_report._row_shape(first) == f"shape {tuple(shapes[0])}"
