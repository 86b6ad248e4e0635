"""Expert dispatch and combine on the host."""

import gc
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import expert_checks as checks
import harness
from codec_checks import OnHost
from expert_checks import Shape
from logfmt_model import from_bits
from reference import BFLOAT16, assert_same_bits

SHAPE = Shape(8, 128, 4, 2)


@pytest.fixture(scope="module")
def ranks():
    with harness.Ranks(4) as ranks:
        yield ranks


@pytest.fixture
def alone():
    with clique.init(clique.unique_id(), rank=0, size=1) as comm:
        yield comm


def test_every_option_matches_the_model(ranks):
    ranks.run(lambda comm: checks.every_option(comm, OnHost))


def test_ids_and_weights_of_any_type_and_arrays_of_any_layout(ranks):
    ranks.run(lambda comm: checks.any_types_and_layouts(comm, OnHost))


def test_dispatch_fills_the_arrays_that_it_is_given(ranks):
    ranks.run(lambda comm: checks.into_given_arrays(comm, OnHost))


def test_a_buffer_is_not_reused_while_a_peer_reads_it(ranks):
    ranks.run(lambda comm: checks.several_in_flight(comm, OnHost, lambda: time.sleep(0.01)))


def test_a_layer_over_four_ranks_matches_one_process():
    pytest.importorskip("torch")
    harness.run(4, lambda comm: checks.layer_matches_one_process(comm, "cpu"), threads=4)


@given(st.integers(1, 4), st.integers(1, 400), st.integers(1, 9), st.data())
def test_any_shape_matches_the_model(ranks, local, hidden, max_tokens, data):
    hidden = data.draw(st.sampled_from([hidden, -(-hidden // 128) * 128]))
    shape = Shape(4 * local, hidden, max_tokens, data.draw(st.integers(1, 4 * local)))
    round, limit = data.draw(st.integers(0, 999)), data.draw(st.sampled_from([None, np.inf, 1.0]))

    def work(comm):
        exchange = clique.ExpertExchange(comm, *shape)
        checks.round_trip(comm, OnHost, exchange, shape, round, hidden % 128 == 0, limit)

    ranks.run(work)


def test_every_bfloat16_is_rounded_to_the_nearest_e4m3(alone):
    values = np.arange(0x43E1, dtype=np.uint16)  # up to 448, which makes the scale 1
    x = np.full((len(values), 128), 448, BFLOAT16)
    x[:, 0], x[:, 1] = from_bits(values), from_bits(values | 0x8000)
    exchange = clique.ExpertExchange(alone, 1, 128, len(x), 1)
    dispatched = exchange.dispatch(x, np.zeros((len(x), 1), int), fp8=True)
    assert (dispatched.scales == 1).all()
    assert_same_bits(dispatched.tokens[0], x.astype(dispatched.tokens.dtype))


def test_bad_arguments_are_refused_and_the_exchange_goes_on(ranks):
    def work(comm):
        exchange = clique.ExpertExchange(comm, *SHAPE)
        x, ids, weights = checks.batch(SHAPE, comm.rank, 0, 4)
        dispatched = exchange.dispatch(x, ids)
        y, other = dispatched.tokens, clique.ExpertExchange(comm, 8, 100, 4, 2)

        def choosing(*row):
            return exchange.dispatch(x, np.concatenate([ids[:3], [row]]))

        def into(out, fp8=False):
            return lambda: exchange.dispatch(x, ids, out=out, fp8=fp8)

        frozen = np.frombuffer(bytes(y.nbytes), BFLOAT16).reshape(y.shape)
        values, scales = np.empty(y.shape, "float8_e4m3fn"), np.empty((2, 16, 1), "f4")
        within = values.ravel()[: scales.nbytes].view("f4").reshape(scales.shape)
        for kind, words, call in [
            (ValueError, "out must have shape", into(y[:1])),
            (TypeError, "out must be bfloat16", into(values)),
            (TypeError, "out must be float8_e4m3fn", into(y, True)),
            (TypeError, r"out\[1\] must be float32", into((values, scales.view("i4")), True)),
            (TypeError, "with fp8=True a pair", into((values, scales))),
            (TypeError, "with fp8=True a pair", into((values,), True)),
            (ValueError, "out must be contiguous", into(y[::-1])),
            (ValueError, "out is read-only", into(frozen)),
            (ValueError, "out overlaps", lambda: exchange.dispatch(y[0, :4], ids, out=y)),
            (ValueError, r"out\[1\] overlaps", into((values, within), True)),
            (ValueError, r"\[3, 1\] is expert 8, which is out of range", lambda: choosing(0, 8)),
            (ValueError, "expert -2, which is out", lambda: choosing(-2, 1)),
            (ValueError, "expert 4294967297, which is out", lambda: choosing(0, 2**32 + 1)),
            (ValueError, "expert 5, which that token has twice", lambda: choosing(5, 5)),
            (ValueError, "max_tokens is 4", lambda: exchange.dispatch(x[[0] * 5], ids[[0] * 5])),
            (ValueError, "topk_idx must have shape", lambda: exchange.dispatch(x, ids[:3])),
            (ValueError, "x must have shape", lambda: exchange.dispatch(x[:, :64], ids)),
            (TypeError, "x must be bfloat16", lambda: exchange.dispatch(x.view("f2"), ids)),
            (TypeError, "must be integers", lambda: exchange.dispatch(x, weights)),
            (ValueError, "multiple of 128", lambda: other.dispatch(x[:, :100], ids, fp8=True)),
            (ValueError, "y must have shape", lambda: exchange.combine(y[:1], weights, dispatched)),
            (TypeError, "must be floats", lambda: exchange.combine(y, ids, dispatched)),
            (TypeError, "what dispatch gave", lambda: exchange.combine(y, weights, y)),
            (ValueError, "another exchange", lambda: other.combine(y, weights, dispatched)),
            (ValueError, "do not divide", lambda: clique.ExpertExchange(comm, 6, 128, 4, 2)),
            (ValueError, "top_k must be", lambda: clique.ExpertExchange(comm, 8, 128, 4, 0)),
            (TypeError, "a Communicator", lambda: clique.ExpertExchange(None, *SHAPE)),
        ]:
            with pytest.raises(kind, match=words):
                call()
        checks.round_trip(comm, OnHost, exchange, SHAPE, 1)

    ranks.run(work)


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("ids", "refused"),
        ("max_tokens", "max_tokens 5"),
        ("fp8", "fp8"),
        ("codec", "codec logfmt10"),
        ("exchange", "different exchanges"),
        ("dispatch", "different dispatches"),
    ],
)
def test_ranks_that_disagree_are_told(ranks, way, words):
    def work(comm):
        odd = way if comm.rank == 2 else None
        x, ids, weights = checks.batch(SHAPE, comm.rank, 0, 4)
        first, second = (clique.ExpertExchange(comm, *SHAPE) for _ in range(2))
        earlier = first.dispatch(x, ids)
        exchange = {"exchange": second, "max_tokens": clique.ExpertExchange(comm, 8, 128, 5, 2)}

        def calls():
            if odd == "ids":
                assert isinstance(harness.caught(first.dispatch, x, ids + 8), ValueError)
            later = exchange.get(odd, first).dispatch(x, ids, fp8=odd == "fp8")
            codec = "logfmt10" if odd == "codec" else None
            first.combine(
                later.tokens, weights, earlier if odd == "dispatch" else later, codec=codec
            )

        return harness.caught(calls)

    for error in ranks.run(work):
        assert isinstance(error, clique.MismatchError) and words in str(error), error


def test_buffers_are_sized_by_top_k_and_go_with_the_exchange(ranks):
    def work(comm):
        def mapped():
            gc.collect()
            return harness.holdings().count("/memfd:clique")

        before = mapped()
        exchange = clique.ExpertExchange(comm, 256, 7168, 128, 8)
        assert exchange.nbytes < 2.05 * 128 * 8 * 7168 * 2
        exchange.dispatch(np.zeros((0, 7168), BFLOAT16), np.zeros((0, 8), int))
        assert mapped() > before
        del exchange
        assert mapped() == before

    ranks.run(work)


def test_tokens_are_never_overwritten_while_a_view_of_them_lives(alone):
    exchange = clique.ExpertExchange(alone, 1, 128, 1, 1)
    ids = np.zeros((1, 1), int)

    def row_of(value):
        return exchange.dispatch(np.full((1, 128), value, BFLOAT16), ids).tokens[0, 0]

    kept = [row_of(value) for value in range(4)]
    assert [float(row[0]) for row in kept] == [0, 1, 2, 3]
    address = kept.pop().ctypes.data
    assert row_of(9).ctypes.data == address
