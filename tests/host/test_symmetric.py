"""empty, peer and free on the host."""

import ctypes
import gc
import itertools
import mmap
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calls
import clique_client as clique
import reference
from calls import COLLECTIVES, blamed, checked
from harness import Ranks, caught, die, holdings, run
from reference import BFLOAT16, assert_same_bits, data, expected

LARGE = 300_001


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


def mapped():
    return sum("memfd:clique" in name for name in holdings())


def test_arrays_of_any_shape_and_type_are_aligned_and_apart(ranks):
    cases = [(0, "int8"), ((), bool), (1, "S3"), ((3, 0), "f2"), ([2, 3, 5], "bfloat16")]
    cases += [(np.int64(1025), np.float32), ((4096,), "uint8"), (7, [("a", "u1"), ("b", "f8")])]

    def member(comm):
        arrays = [comm.empty(*case) for case in cases]
        for index, (x, case) in enumerate(zip(arrays, cases, strict=True)):
            like = np.empty(*case)
            assert (type(x), x.shape, x.dtype) == (np.ndarray, like.shape, like.dtype)
            assert all(comm.peer(x, rank).ctypes.data % 256 == 0 for rank in range(3))
            x.reshape(-1).view("uint8")[:] = data(comm.rank, x.nbytes, "uint8", index)
        comm.barrier()
        for index, x in enumerate(arrays):
            for rank in range(3):
                assert (
                    comm.peer(x, rank).tobytes() == data(rank, x.nbytes, "uint8", index).tobytes()
                )
        assert comm.stats()["symmetric_bytes"] >= sum(x.nbytes for x in arrays)
        for x in arrays:
            comm.free(x)
        return comm.stats()["symmetric_bytes"]

    assert ranks.run(member) == [0] * 3


def test_one_sided_writes_and_reads_are_ordered_by_barrier(ranks):
    def member(comm):
        x, after, before = comm.empty((3, 500), "float32"), (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for round in range(30):
            comm.peer(x[comm.rank, ::-2], after)[:] = data(comm.rank, 250, round=round)
            comm.barrier()
            assert_same_bits(x[before, ::-2], data(before, 250, round=round))
            assert_same_bits(comm.peer(x.T, before)[::-2, after], data(after, 250, round=round))
            comm.barrier()

    ranks.run(member)


def test_reductions_at_any_offsets_are_in_place_exact_and_touch_nothing_else(ranks):
    drawn, offsets = [], st.lists(st.integers(1, 300), min_size=3, max_size=3)

    @settings(max_examples=40)
    @given(
        st.sampled_from(reference.REDUCTIONS),
        st.sampled_from([2001, 2048, 5000, 65_537, 200_000, 700_001]),
        offsets,
        st.lists(st.booleans(), min_size=3, max_size=3),
        st.sampled_from(["all_reduce", "reduce"]),
    )
    def draw(reduction, nbytes, offsets, apart, kind):
        drawn.append((*reduction, -(-nbytes // reduction[0].itemsize), offsets, apart, kind))

    def member(comm):
        pools = [comm.empty(701_000, "uint8") for _ in range(2)]
        for dtype, op, count, offsets, apart, kind in drawn:
            span = slice(offsets[comm.rank], offsets[comm.rank] + count * dtype.itemsize)
            pools[0][:] = pools[1][:] = 0x5A
            x, out = (pool[span].view(dtype) for pool in pools)
            x[:] = data(comm.rank, count, dtype)
            got = calls.make(comm, kind, x, 1, op, out=out if apart[comm.rank] else None)
            calls.verify(comm, kind, got, count, dtype, root=1, op=op)
            if got is not x:
                assert_same_bits(x, data(comm.rank, count, dtype))
            for pool in pools[: 1 + (got is out)]:
                pool[span] = 0x5A
            assert (pools[0] == 0x5A).all() and (pools[1] == 0x5A).all()
        assert "symmetric memory" in comm.explain(pools[0])
        return comm.stats()["symmetric_calls"]

    draw()
    assert ranks.run(member) == [len(drawn)] * 3


@pytest.mark.parametrize("piece", [5, 1500, 100_001])
@pytest.mark.parametrize("ordinary", [(), (1,), (0, 1, 2)])
def test_every_collective_takes_symmetric_arrays_on_any_of_the_ranks(ranks, piece, ordinary):
    def member(comm):
        pool = comm.empty(3 * piece, "float32")
        for round, kind in enumerate(COLLECTIVES):
            x = calls.source(kind, comm.rank, 3, piece, round=round)
            if comm.rank not in ordinary:
                pool[: len(x)], x = x, pool[: len(x)]
            got = calls.make(comm, kind, x, round % 3)
            got, x[:] = got if got is None else got.copy(), np.nan
            calls.verify(comm, kind, got, piece, round=round, root=round % 3)
        return comm.stats()["symmetric_calls"]

    assert all((count >= 2) == (piece > 5 and not ordinary) for count in ranks.run(member))


def test_torch_uses_it_without_a_copy():
    torch = pytest.importorskip("torch")
    name = clique.unique_id()

    def member(rank):
        with clique.init(name, rank=rank, size=2, timeout=30) as comm:
            x = comm.empty((2, 3000), torch.bfloat16)
            tensor = torch.from_numpy(x.view("int16")).view(torch.bfloat16)
            tensor[:] = torch.from_numpy(data(rank, 6000).reshape(2, -1))
            assert comm.all_reduce(tensor) is tensor and comm.stats()["symmetric_calls"] == 1
            assert_same_bits(x.ravel(), expected(2, 6000, BFLOAT16))
            comm.barrier()
            theirs = comm.peer(tensor.T[5], 1 - rank)
            assert (theirs.dtype, theirs.shape) == (torch.bfloat16, (2,))
            theirs[:] = 7 + rank
            comm.barrier()
            comm.free(tensor)
        del x
        return tensor[:, 5].tolist(), theirs.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [([8, 8], [7, 7]), ([7, 7], [8, 8])]


@pytest.mark.parametrize(
    ("odd", "words"),
    [((1001, "float32"), "1001 x"), ((1000, "int32"), "int32"), ((1000, "S4"), "another")],
)
def test_sizes_and_types_that_differ_raise_on_all_ranks(ranks, odd, words):
    errors = ranks.run(lambda comm: caught(comm.empty, *(odd if comm.rank else (1000, "float32"))))
    assert blamed(errors) == (clique.MismatchError,) and words in str(errors[0])


def test_freeing_different_arrays_raises_on_all_ranks(ranks):
    def member(comm):
        arrays = [comm.empty(5, "int8") for _ in range(2)]
        return caught(comm.free, arrays[comm.rank % 2])

    errors = ranks.run(member)
    assert blamed(errors) == (clique.MismatchError,) and "from call 2" in str(errors[0])


def test_bad_arguments_say_what_is_wrong_and_harm_nobody(ranks):
    def member(comm):
        x, freed = comm.empty(10, "int8"), comm.empty(10, "int8")
        comm.free(freed)
        with comm.split(0) as team:
            foreign = team.empty(10, "int8")
        held = comm.stats()["symmetric_bytes"]
        for kind, words, call, *arguments in [
            (ValueError, "negative", comm.empty, -1, "int8"),
            (TypeError, "must be an integer", comm.empty, (2.0,), "int8"),
            (ValueError, "too large", comm.empty, (2**40, 2**40), "int8"),
            (ValueError, "too large", comm.empty, (0, 2**62, 4), "int8"),
            (ValueError, "axes", comm.empty, (1,) * 65, "int8"),
            (TypeError, "nonsense", comm.empty, 1, "nonsense"),
            (TypeError, "Python objects", comm.empty, 1, object),
            (TypeError, "fixed size", comm.empty, 1, str),
            (ValueError, "device must be", comm.empty, 1, "int8", "tpu"),
            (ValueError, "must be a rank", comm.peer, x, 3),
            (ValueError, "symmetric memory", comm.peer, np.zeros(3), 0),
            (ValueError, "symmetric memory", comm.peer, foreign, 0),
            (ValueError, "symmetric memory", comm.peer, comm.peer(x, (comm.rank + 1) % 3), 0),
            (ValueError, "freed", comm.peer, freed, 0),
            (ValueError, "freed", comm.free, freed),
            (TypeError, "expected an array", comm.free, None),
        ]:
            error = caught(call, *arguments)
            assert type(error) is kind and words in str(error), (arguments, error)
        checked(comm, "all_reduce")
        return comm.stats()["symmetric_bytes"] - held

    assert ranks.run(member) == [0] * 3


@pytest.mark.parametrize("short", [0, 2, None])
def test_running_out_of_memory_on_one_rank_raises_on_all_and_they_go_on(ranks, short):
    def member(comm):
        before, limits = mapped(), resource.getrlimit(resource.RLIMIT_AS)
        if comm.rank == short:
            room = psutil.Process().memory_info().vms + (4 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
        try:
            error = caught(comm.empty, 1 << (50 if short is None else 23), "uint8")
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert mapped() <= before and comm.stats()["symmetric_bytes"] == 0
        x = comm.empty(1000, "float32")
        x[:] = data(comm.rank, 1000)
        assert_same_bits(comm.all_reduce(x), expected(3, 1000))
        return error

    for error in ranks.run(member):
        assert isinstance(error, MemoryError) and isinstance(error, clique.CliqueError)
        assert "out of memory" in str(error) and f"rank {short or 0}" in str(error)


def test_memory_is_taken_at_once_and_holds_no_descriptor(ranks):
    def member(comm):
        """Otherwise many allocations that each fit would end with the kernel's killing a rank."""
        before = psutil.Process().num_fds()
        x, resident = comm.empty(1 << 20, "uint8"), np.zeros(1 << 20, "uint8")
        arguments = map(ctypes.c_size_t, (x.ctypes.data, x.nbytes, resident.ctypes.data))
        assert ctypes.CDLL(None).mincore(*arguments) == 0
        assert resident.sum() == x.nbytes // mmap.PAGESIZE
        assert psutil.Process().num_fds() <= before

    ranks.run(member)


@pytest.mark.parametrize("end", ["free", "close", "abort"])
def test_views_outlive_their_memorys_end_which_comes_with_the_last_of_them(end, ranks):
    name = clique.unique_id()

    def member(rank):
        gc.disable()  # the memory must go without it
        before = mapped()
        comm = clique.init(name, rank=rank, size=3, timeout=30)
        with_arena = mapped()
        x = comm.empty(LARGE, "float32")
        x[:] = data(rank, LARGE)
        view = comm.peer(x[5:], (rank + 1) % 3)
        comm.barrier()
        comm.free(x) if end == "free" else getattr(comm, end)()
        if end == "abort":
            comm.close()
        del x
        assert mapped() > (with_arena if end == "free" else before)
        assert_same_bits(view, data((rank + 1) % 3, LARGE)[5:])
        view[:] = 0
        del view
        assert mapped() <= (with_arena if end == "free" else before)
        comm.close()
        gc.enable()

    ranks.start_raw(member)
    ranks.results()


def test_free_waits_for_queued_calls_on_the_array(ranks):
    def member(comm):
        x = comm.empty(LARGE, "float32")
        x[:] = data(comm.rank, LARGE)
        work = comm.all_reduce(x, async_op=True)
        comm.free(x)
        assert_same_bits(work.wait(), expected(3, LARGE))
        x[:] = data(comm.rank, LARGE, round=1)
        assert_same_bits(comm.all_reduce(x), expected(3, LARGE, round=1))
        return comm.stats()["symmetric_calls"]

    assert ranks.run(member) == [1] * 3


def test_rank_killed_in_a_reduction_is_named_and_its_copy_can_still_be_read():
    def member(comm):
        x, note = comm.empty(LARGE, "float32"), comm.empty(1, "int64")
        note[0] = 40 + comm.rank
        last_words = comm.peer(note, 0)
        comm.barrier()
        if comm.rank == 0:
            threading.Timer(0.02, die).start()
        error = caught(lambda: [comm.all_reduce(x) for _ in itertools.count()])
        assert repr(caught(comm.empty, 1, "int8")) == repr(caught(comm.free, x)) == repr(error)
        assert last_words[0] == 40
        return error

    assert blamed(run(3, member, deaths=[0])[1:]) == (clique.PeerLostError, 0)
