"""Every collective on the host: exact bits, or an error on every rank."""

import itertools
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calls
import clique_client as clique
import reference
from calls import COLLECTIVES, REDUCING, ROOTED, blamed, checked, plain
from clique_client._bootstrap import session
from harness import Ranks, caught, die, eventually, run
from reference import BFLOAT16, assert_same_bits, data

LARGE = 300_001  # float32 elements: several chunks


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


@pytest.fixture(scope="module", params=["2-ranks", "3-ranks"])
def any_ranks(request, ranks):
    """Two ranks have paths of their own."""
    with Ranks(2) if request.param == "2-ranks" else nullcontext(ranks) as chosen:
        yield chosen


def on_cliques(ranks, cases, function):
    """`function(comm, case)` on a clique for each case. Gives each case's results by rank."""
    name, size = clique.unique_id(), ranks.size

    def member(rank):
        for index, case in enumerate(cases):
            with clique.init(f"{name}/{index}", rank=rank, size=size, timeout=30) as comm:
                yield function(comm, case)

    ranks.start_raw(lambda rank: list(member(rank)))
    return dict(zip(cases, zip(*ranks.results(), strict=True), strict=True))


def test_sizes_around_every_threshold_with_a_root_that_runs_ahead(any_ranks):
    def member(comm):
        plan = comm._dispatcher.host.plan
        edges = {2000 // comm.size, 2000, plan.one_shot_bytes, plan.slice_bytes}
        edges |= {plan.slice_bytes * comm.size, plan.slice_bytes * (comm.size + 1)}
        pieces = [0, 1, *(edge // 4 + more for edge in sorted(edges) for more in (0, 1))]
        cases = [(kind, piece) for piece in pieces for kind in COLLECTIVES]
        inputs = [calls.source(kind, comm.rank, comm.size, n, round=n) for kind, n in cases]
        results = []
        for (kind, piece), x in zip(cases, inputs, strict=True):
            if comm.rank != piece % comm.size:
                time.sleep(5e-4)
            got = calls.make(comm, kind, x, piece % comm.size)
            results.append(None if got is None else got.copy())
            x[:] = np.nan
        for (kind, piece), got in zip(cases, results, strict=True):
            calls.verify(comm, kind, got, piece, round=piece, root=piece % comm.size)
        return comm.stats()["calls"] == len(cases)

    assert all(any_ranks.run(member))


def test_clique_of_one_and_of_many_threads():
    for size in (1, 17):
        assert run(size, lambda comm: calls.check_all(comm, 700), threads=size) == [None] * size


def test_reduce_scatter_then_all_gather_has_the_bits_of_all_reduce(any_ranks):
    def member(comm):
        for dtype, op in reference.REDUCTIONS:
            x = data(comm.rank, 1500 * comm.size, dtype)
            if dtype in reference.FLOATS:
                special = reference.special(comm.rank, comm.size, dtype)
                x[: len(special)] = special
            pieces = comm.all_gather(comm.reduce_scatter(x, op))
            on_root = comm.reduce(x.copy(), op, root=1)
            assert_same_bits(pieces, comm.all_reduce(x, op), f"{op} of {dtype}")
            assert_same_bits(x if on_root is None else on_root, x, f"{op} of {dtype}")

    any_ranks.run(member)


def test_moves_keep_every_bit_of_any_fixed_size_type(ranks):
    types = ["float32", BFLOAT16, "S5", ">i4", "timedelta64[ms]", [("a", "u1"), ("b", "f8")]]

    def member(comm):
        for dtype in map(np.dtype, types):
            # Random bytes include NaNs with payloads.
            raw = [data(rank, 900 * dtype.itemsize, "uint8") for rank in range(comm.size)]
            for kind in sorted(set(COLLECTIVES) - set(REDUCING)):
                got = calls.make(comm, kind, raw[comm.rank].copy().view(dtype), root=1)
                if (want := calls.result(kind, comm.rank, raw, root=1)) is not None:
                    assert got.dtype == dtype
                    assert_same_bits(got.view("uint8"), want, f"{kind} of {dtype}")

    ranks.run(member)


def embed(values, layout):
    """`values` in some layout inside a larger array, and a check that the rest is as it was."""
    rows, columns = values.shape
    raw = np.full((2 * rows + 2) * (columns + 2) * values.itemsize + 1, 0x5A, np.uint8)
    typed = raw[1:].view(values.dtype)  # unaligned
    x = {
        "contiguous": lambda: typed[1 : 1 + values.size].reshape(rows, columns),
        "rows apart": lambda: typed.reshape(-1, columns + 2)[1:-1:2, 1:-1],
        "backwards": lambda: typed[1 : 1 + values.size].reshape(rows, columns)[::-1],
        "transposed": lambda: typed[1 : 1 + values.size].reshape(columns, rows).T,
    }[layout]()
    x[...] = values

    def rest_is_untouched():
        x[...] = np.full(values.itemsize, 0x5A, np.uint8).view(values.dtype)[0]
        return (raw == 0x5A).all()

    return x, rest_is_untouched


LAYOUTS = ["contiguous", "rows apart", "backwards", "transposed"]


def test_any_counts_and_layouts_match_numpy_and_touch_nothing_else(any_ranks):
    size = any_ranks.size
    rows = st.sampled_from([0, 0, 1, 2, 7, 170, 3000, 40_000])
    each_rank = lambda item: st.lists(item, min_size=size, max_size=size)  # noqa: E731
    drawn = []

    @settings(max_examples=80)
    @given(
        st.sampled_from([*COLLECTIVES, *["all_gather", "reduce_scatter", "all_to_all"] * 2]),
        st.sampled_from(reference.REDUCTIONS[:20]),
        each_rank(each_rank(rows)),
        st.integers(0, 3),
        st.integers(0, size - 1),
        each_rank(st.tuples(st.sampled_from(LAYOUTS), st.sampled_from([None, *LAYOUTS]))),
    )
    def draw(kind, reduction, matrix, columns, root, layouts):
        drawn.append((kind, *reduction, np.array(matrix), columns, root, layouts))

    def one(comm, kind, dtype, op, matrix, columns, root, layouts):
        me, counts, options = comm.rank, matrix[0], {}
        held = {"all_gather": counts, "all_to_all": matrix.sum(1)}.get(kind)
        if held is None:
            held = [counts.sum() if kind == "reduce_scatter" else counts[0] * size] * size
        sources = [data(r, n * columns, dtype).reshape(n, columns) for r, n in enumerate(held)]
        if kind == "all_to_all":
            options = {"send_counts": matrix[me], "recv_counts": matrix[:, me].tolist()}
            pieces = [np.split(x, matrix[r].cumsum())[me] for r, x in enumerate(sources)]
            want = np.concatenate(pieces)
        elif kind == "reduce_scatter":
            options = {"counts": counts}
            want = np.split(reference.reduce(sources, op), counts.cumsum())[me]
        else:
            options = {"counts": tuple(counts)} if kind == "all_gather" else {}
            want = calls.result(kind, me, sources, root, op)
        x, *intact = embed(sources[me], layouts[me][0])
        if want is not None and layouts[me][1] and kind != "broadcast":
            options["out"], also = embed(np.zeros_like(want), layouts[me][1])
            intact.append(also)
        got = calls.make(comm, kind, x, root, op, **options)
        label = f"{kind} of {matrix.tolist()} x {columns} x {dtype} in {layouts}"
        if want is None:
            assert got is None, label
        else:
            assert got is options.get("out", got), label
            assert_same_bits(got, want, label)
        if got is not x:
            assert_same_bits(x, sources[me], label)
        assert all(check() for check in intact), label

    draw()
    any_ranks.run(lambda comm: [one(comm, *case) for case in drawn])


@pytest.mark.parametrize("piece", [3, LARGE])
def test_own_part_may_lie_in_the_other_array(any_ranks, piece):
    def member(comm):
        own = slice(comm.rank * piece, (comm.rank + 1) * piece)
        for kind in ("all_gather", "gather"):
            whole = np.zeros(comm.size * piece, "float32")
            whole[own] = calls.source(kind, comm.rank, comm.size, piece)
            calls.verify(comm, kind, calls.make(comm, kind, whole[own], out=whole), piece)
        for kind in ("reduce_scatter", "scatter", "all_to_all"):
            whole = calls.source(kind, comm.rank, comm.size, piece)
            out = whole if kind == "all_to_all" else whole[own]
            calls.verify(comm, kind, calls.make(comm, kind, whole, out=out), piece)

    any_ranks.run(member)


def test_results_are_of_the_kind_that_was_given_and_read_only_inputs_do(ranks):
    def member(comm):
        assert comm.all_gather(np.float32(comm.rank)[...]).tolist() == list(range(comm.size))
        letters = comm.broadcast(b"abc" if comm.rank == 1 else bytearray(3), 1)
        assert letters == b"abc" and isinstance(letters, bytes if comm.rank == 1 else bytearray)
        x = data(comm.rank, 5)
        x.flags.writeable = False
        got = comm.reduce(x, out=np.empty_like(x) if comm.rank == 0 else None)
        calls.verify(comm, "reduce", got)
        x = calls.source("scatter", 0, comm.size, 5) if comm.rank == 0 else None
        calls.verify(comm, "scatter", comm.scatter(x, out=np.empty(5, "float32")))

    ranks.run(member)


def differences(kind):
    """How the last rank's call differs, and words of the message."""
    yield {"piece": 6}, ["B, but rank"] if kind == "all_to_all" else ["(5 x", "(6 x"]
    yield {"piece": LARGE}, ["B, but rank"] if kind == "all_to_all" else ["(5 x", f"({LARGE} x"]
    yield {"dtype": "int32"}, ["float32", "int32"]
    other = COLLECTIVES[COLLECTIVES.index(kind) - 1]
    yield {"kind": other}, [f" {kind}(", f" {other}("]
    if kind in ROOTED:
        yield {"root": 1}, ["root 0", "root 1"]
    if kind in REDUCING:
        yield {"op": "max"}, ["sum", "max"]


@pytest.mark.parametrize("kind", COLLECTIVES[1:])
def test_mismatch_raises_on_every_rank_with_both_calls(ranks, kind):
    cases = list(differences(kind))

    def member(comm, index):
        odd = cases[index][0] if comm.rank == comm.size - 1 else {}
        return caught(plain, comm, **{"kind": kind, **odd})

    for index, errors in on_cliques(ranks, range(len(cases)), member).items():
        assert blamed(errors) == (clique.MismatchError,) and len(set(map(str, errors))) == 1
        assert all(word in str(errors[0]) for word in cases[index][1]), errors[0]


def test_counts_that_differ_are_a_mismatch_even_with_the_same_total(any_ranks):
    def member(comm, case):
        counts = [1, 2, 3][: comm.size]
        theirs = counts[::-1] if comm.rank == 0 else counts
        if case == "all_gather":
            return caught(comm.all_gather, np.zeros(theirs[comm.rank]), counts=theirs)
        if case == "reduce_scatter":
            return caught(comm.reduce_scatter, np.zeros(sum(counts)), counts=theirs)
        if case == "other types":
            return caught(comm.broadcast, np.zeros(3, "S4" if comm.rank else "U1"))
        x = np.zeros(sum(counts))
        return caught(comm.all_to_all, x, send_counts=counts, recv_counts=theirs)

    cases = ["all_gather", "reduce_scatter", "all_to_all", "other types"]
    for errors in on_cliques(any_ranks, cases, member).values():
        assert blamed(errors) == (clique.MismatchError,)


def test_even_counts_pair_with_none(ranks):
    def member(comm):
        counts = [5] * comm.size if comm.rank else None
        for kind, options in [
            ("all_gather", {"counts": counts}),
            ("reduce_scatter", {"counts": counts}),
            ("all_to_all", {"send_counts": counts, "recv_counts": counts}),
        ]:
            calls.verify(comm, kind, plain(comm, kind, **options))

    ranks.run(member)


def refusals(comm):
    n, me = comm.size, comm.rank
    x, ones = np.zeros(2 * n), [1] * n
    frozen = np.broadcast_to(np.zeros(1), 2 * n)
    whole = np.zeros(2 * n * n + 1)
    return [
        (ValueError, "root must be a rank", lambda: comm.broadcast(x, n)),
        (ValueError, "root must be a rank", lambda: comm.reduce(x, root=-1)),
        (TypeError, "root must be an integer", lambda: comm.gather(x, 0.0)),
        (TypeError, "root must be an integer", lambda: comm.scatter(x, True)),
        (TypeError, "root must be an integer", lambda: comm.broadcast(x, None)),
        (ValueError, "read-only", lambda: comm.broadcast(frozen, (me + 1) % n)),
        (ValueError, "read-only", lambda: comm.reduce(frozen, root=me)),
        (ValueError, "read-only", lambda: comm.all_to_all(x, out=frozen)),
        (ValueError, "unknown op", lambda: comm.reduce_scatter(x, "mean")),
        (TypeError, "op must be a string", lambda: comm.reduce(x, None)),
        (TypeError, "does not take op", lambda: comm.reduce(x, "xor")),
        (TypeError, "Python objects", lambda: comm.all_gather(np.zeros(2, object))),
        (TypeError, "expected an array", lambda: comm.all_gather([1, 2])),
        (TypeError, "expected an array", lambda: comm.scatter(None, me, out=x)),
        (ValueError, "scatter needs out", lambda: comm.scatter(None, (me + 1) % n)),
        (ValueError, "do not divide", lambda: comm.reduce_scatter(x[1:])),
        (ValueError, "do not divide", lambda: comm.all_to_all(x[1:])),
        (ValueError, "do not divide", lambda: comm.scatter(x[1:], me)),
        (ValueError, "no axis 0", lambda: comm.reduce_scatter(np.zeros(()))),
        (ValueError, "one entry for each", lambda: comm.all_gather(x, counts=[2 * n])),
        (ValueError, "but x has", lambda: comm.all_gather(x, counts=ones)),
        (ValueError, "add up to", lambda: comm.reduce_scatter(x, counts=ones)),
        (ValueError, "negative", lambda: comm.reduce_scatter(x, counts=[-1, *ones[1:]])),
        (TypeError, "must be an integer", lambda: comm.reduce_scatter(x, counts=[2.0] * n)),
        (TypeError, "sequence", lambda: comm.all_to_all(x, send_counts=2)),
        (ValueError, "need recv", lambda: comm.all_to_all(x, send_counts=[n + 1, *ones[1:]])),
        (ValueError, "out has shape", lambda: comm.all_gather(x, out=x.copy())),
        (ValueError, "out has shape", lambda: comm.gather(x, me, out=x.copy())),
        (TypeError, "out has type", lambda: comm.reduce_scatter(x, out=np.zeros(2, "int64"))),
        (ValueError, "overlaps x", lambda: comm.all_gather(whole[: 2 * n], out=whole[1:])),
        (ValueError, "overlaps x", lambda: comm.reduce_scatter(x, out=x[1:3])),
        (ValueError, "overlaps x", lambda: comm.all_to_all(whole[:n], out=whole[1 : n + 1])),
        (ValueError, "for GPU arrays", lambda: comm.all_gather(x, stream=0)),
    ]


def test_bad_arguments_say_what_is_wrong_and_harm_nobody_if_all_give_them(ranks):
    def member(comm):
        for kind, words, call in refusals(comm):
            error = caught(call)
            assert type(error) is kind and words in str(error), (words, error)
            checked(comm, "all_gather")

    ranks.run(member)


def test_call_that_only_one_rank_refuses_is_a_mismatch_for_the_others(ranks):
    def member(comm, kind):
        if comm.rank == 1:
            assert type(caught(calls.make, comm, kind, "no array", root=1)) is TypeError
        return caught(plain, comm, kind, root=1)

    for errors in on_cliques(ranks, COLLECTIVES[1:], member).values():
        assert blamed(errors) == (clique.MismatchError,) and "refused" in str(errors[0])


@pytest.mark.parametrize("root", [0, 1])
def test_absent_rank_is_named_with_the_call_and_wakes_to_an_error(ranks, root):
    def member(comm, kind):
        if comm.rank == 1:
            caught(eventually, comm.synchronize)
        comm.timeout = 0.02 if comm.rank == 0 else 30
        return caught(plain, comm, kind, root=root)

    for kind, errors in on_cliques(ranks, COLLECTIVES[1:], member).items():
        assert blamed(errors)[:2] == (clique.CollectiveTimeoutError, 1)
        assert f" {kind}(" in str(errors[0])


def until_it_fails(comm, kind, root=0):
    x = calls.source(kind, comm.rank, comm.size, LARGE // 3)
    while True:
        calls.make(comm, kind, x, root, "max")


def test_abort_ends_every_collective(ranks):
    def member(comm, kind):
        if comm.rank == 1:
            threading.Timer(0.02, comm.abort, ["enough"]).start()
        return caught(until_it_fails, comm, kind)

    for errors in on_cliques(ranks, COLLECTIVES[1:], member).values():
        causes = {(type(error), str(error).partition(";")[0]) for error in errors}
        assert causes == {(clique.AbortedError, "rank 1 aborted the clique: enough")}


def test_rank_killed_in_the_middle_is_named_in_every_collective():
    cases = [(kind, 0) for kind in COLLECTIVES[1:]] + [(kind, 1) for kind in ROOTED]

    def member(comm):
        teams = [comm.split(0) for _ in cases]  # one death serves all the cases
        with ThreadPoolExecutor(len(cases)) as pool:
            errors = pool.map(lambda team, case: caught(until_it_fails, team, *case), teams, cases)
            if comm.rank == 0:
                eventually(lambda: all(team.stats()["calls"] > 1 for team in teams), 60)
                die()
        return list(errors)

    _, first, second = run(3, member, deaths=[0])
    assert blamed(first + second) == (clique.PeerLostError, 0)


def test_results_too_large_for_the_caches_are_exact(any_ranks):
    def member(comm):
        piece, ramp = (1 << 21) // comm.size + 3, np.arange(1, (1 << 21) + 10, dtype="int32")
        sources = [ramp[: piece * comm.size] * (rank + 1) for rank in range(comm.size)]
        x, (out, intact) = sources[comm.rank], embed(sources[0][None], "contiguous")
        for kind in ("all_reduce", "all_to_all"):
            calls.make(comm, kind, x, out=out[0])
            assert (out[0] == calls.result(kind, comm.rank, sources)).all(), kind
        work = comm.send(x, (comm.rank + 1) % comm.size, async_op=True)
        assert (comm.recv(out[0], (comm.rank - 1) % comm.size) == sources[comm.rank - 1]).all()
        work.wait()
        return intact()

    assert all(any_ranks.run(member))


def test_copies_are_exact_wherever_in_its_page_the_target_starts(ranks):
    lengths = (2049, 6144, 300_001, (8 << 20) + 77)  # the last is written past the caches

    def member(comm):
        for length, start in itertools.product(lengths, (0, 1, 16, 31, 32, 4095)):
            want = np.random.default_rng(length).integers(1, 256, length, "uint8")
            page = np.frombuffer(mmap.mmap(-1, length + 8192), "uint8")
            x = page[start : start + length]
            x[:] = want * (comm.rank == 0)
            assert (comm.broadcast(x) == want).all() and np.count_nonzero(page) == length

    ranks.run(member)


def test_rank_may_leave_as_soon_as_its_last_call_returns(ranks):
    def member(comm, case):
        got = plain(comm, case[0], LARGE, root=case[1])
        comm.close()
        calls.verify(comm, case[0], got, LARGE, root=case[1])

    on_cliques(ranks, [(kind, root) for kind in ROOTED for root in (0, 1)], member)


def test_counters_wrap_in_every_collective(ranks):
    name, size = clique.unique_id(), ranks.size

    def member(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(session, "FIRST_COUNT", 2**32 - 12)
            with clique.init(name, rank=rank, size=size, timeout=30) as comm:
                time.sleep(0.01 * (rank == 1))
                calls.check_all(comm, 3000)
                calls.check_all(comm)
        return os.getpid()

    ranks.start_raw(member)
    assert len(set(ranks.results())) == size
