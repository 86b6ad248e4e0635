"""LogFMT-10 on the host: messages, and all_reduce with the codec."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import codec_checks as checks
import harness
import logfmt_model as model
import reference
import torch_ranks
from clique_client import logfmt
from clique_client._calls import codec_options
from clique_kernels import _host
from codec_checks import OnHost
from reference import BFLOAT16, assert_same_bits

LIMITS = st.sampled_from([np.inf, 1.0, 0.0]) | st.floats(0, 1e39) | st.floats(0.5, 2)


@pytest.fixture(scope="module")
def ranks():
    with harness.Ranks(3) as ranks:
        yield ranks


def test_known_answers():
    checks.known_answers(OnHost)


@given(st.integers(0, 5000), st.integers(0, 2**32), LIMITS)
def test_any_data_agrees_with_the_model(count, seed, limit):
    checks.agrees_with_the_model(OnHost, model.medley(count, seed), limit)


def test_long_messages_agree_with_the_model():
    checks.agrees_with_the_model(OnHost, model.gaussian(300_001))
    checks.agrees_with_the_model(OnHost, model.medley(300_001))


def test_error_is_small_at_any_scale():
    checks.error_at_any_scale(OnHost)


def test_neighbouring_values_come_back_in_every_binade():
    """With a grid that narrow, a logarithm taken in float32 would overshoot the last code."""
    low = np.arange(1, 0x7F7F, dtype=np.uint16)
    x = model.from_bits(np.tile(np.stack([low + 1, low], 1), 64)).ravel()
    wire, values = checks.round_trip(OnHost, x)
    assert len(wire) == 164 * len(low)
    assert_same_bits(values.astype(BFLOAT16), x)


def test_zeros_do_not_stretch_the_grid_and_special_values_survive():
    x = model.gaussian(1 << 14)
    x[::128] = -0.0
    values = checks.on_the_wire(x)
    assert model.relative_error(values, x) <= 0.0036
    assert_same_bits(values[::128], x[::128].astype(np.float32))
    x[[5, 200, 300]] = np.nan, np.inf, -np.inf
    assert_same_bits(checks.on_the_wire(x)[:384], x[:384].astype(np.float32))


@given(st.integers(1, 0x7F7F), st.sampled_from([-np.inf, 0, np.inf]))
def test_a_group_is_cast_only_under_the_limit(amax, towards):
    x = model.from_bits([amax + 1] + [1] * 127)
    limit = np.nextafter(float(x[0]), towards or float(x[0]))
    assert len(logfmt.encode(x, limit)) == (164 if float(x[0]) < limit else 260)


@pytest.mark.parametrize("name", _host.instruction_sets())
def test_every_instruction_set_gives_the_same_bits(name):
    # Every bit pattern, in a group that spans two octaves.
    patterns = np.arange(1 << 16).reshape(-1, 64)
    every = model.from_bits(np.hstack([patterns ^ 0x80, patterns]).ravel())
    x, code = np.append(every, model.medley(100_001)), codec_options.code(logfmt.LogFMT10())
    wire, values = np.empty(codec_options.longest_message(x.size), np.uint8), np.empty(x.size, "f4")
    length = _host.encode(name, x.ctypes.data, x.size, code, wire.ctypes.data)
    _host.decode(name, wire.ctypes.data, x.size, code, values.ctypes.data)
    assert_same_bits(wire[:length], logfmt.encode(x))
    assert_same_bits(values, checks.on_the_wire(x))


def test_any_layout_and_kind_of_array():
    x = model.medley(6000).reshape(60, 100)
    wire = logfmt.encode(x.T)
    assert_same_bits(wire, logfmt.encode(x.T.copy().ravel()))
    want = logfmt.decode(wire, x.size)
    for message in (wire.tobytes(), np.repeat(wire, 2)[::2], np.append(wire[:1], wire)[1:]):
        assert_same_bits(logfmt.decode(message, x.size), want)


def test_a_length_that_disagrees_with_the_metadata_is_refused():
    checks.wrong_lengths(OnHost)


@given(st.integers(0, 1000), st.integers(0, 2**32), st.integers(0, 7))
def test_random_bytes_are_never_read_past_their_end(count, seed, cast):
    """The message ends at a page that cannot be read."""
    length = codec_options.longest_message(count) - 96 * min(cast, count // 128)
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    wire = pages[mmap.PAGESIZE - length : mmap.PAGESIZE]
    wire[:] = np.random.default_rng(seed).integers(0, 256, length)
    try:
        model.take_apart(wire, count)
    except AssertionError:
        with pytest.raises(ValueError, match="its metadata says"):
            logfmt.decode(wire, count)
    else:
        model.assert_decodes(logfmt.decode(wire, count), wire)


def test_bad_arguments_name_the_cause():
    x = model.gaussian(256)
    wire = logfmt.encode(x)
    with clique.init(clique.unique_id(), rank=0, size=1) as comm:
        for kind, words, call in [
            (TypeError, "must be bfloat16", lambda: logfmt.encode(x.astype("f4"))),
            (TypeError, "must be uint8", lambda: logfmt.decode(wire.view("i1"), 256)),
            (TypeError, "must be an integer", lambda: logfmt.decode(wire, 256.0)),
            (ValueError, "must not be negative", lambda: logfmt.decode(wire, -1)),
            (ValueError, "or NaN", lambda: logfmt.encode(x, np.nan)),
            (TypeError, "must be a number", lambda: logfmt.LogFMT10("1")),
            (ValueError, "unknown codec", lambda: comm.all_reduce(x, codec="fp8")),
            (TypeError, "codec must be", lambda: comm.all_reduce(x, codec=True)),
            (TypeError, "takes bfloat16", lambda: comm.all_reduce(wire, codec="logfmt10")),
            (ValueError, "sum and avg", lambda: comm.all_reduce(x, "max", codec="logfmt10")),
        ]:
            with pytest.raises(kind, match=words):
                call()
        assert_same_bits(comm.all_reduce(x.copy(), codec="logfmt10"), x, "a clique of one")


def test_all_reduce_gives_every_rank_the_same_bits_at_any_length(ranks):
    def work(comm):
        for count in (0, 1, 127, 128, 129, 400, 10_000, 1_100_001):
            checks.all_reduce_is_exact(comm, OnHost, count)
        checks.all_reduce_is_exact(comm, OnHost, 20_001, "avg", limit=1.0)
        checks.all_reduce_takes_any_layout(comm, OnHost)
        checks.stats_count_what_is_sent(comm, OnHost)

    ranks.run(work)


def test_all_reduce_is_accurate_and_keeps_nan_and_infinity(ranks):
    def work(comm):
        arrays = [model.gaussian(1 << 16, rank) for rank in range(3)]
        exact = sum(x.astype(np.float64) for x in arrays)
        total = comm.all_reduce(arrays[comm.rank].copy(), codec="logfmt10")
        assert model.relative_error(total, exact) < 0.0057
        arrays[0][5], arrays[1][700], arrays[2][[700, 9000]] = np.nan, np.inf, -np.inf
        want = reference.reduce(arrays)
        total = comm.all_reduce(arrays[comm.rank], codec="logfmt10")
        special = ~np.isfinite(want)
        assert special.sum() == 3 and np.isfinite(total[~special]).all()
        assert_same_bits(total[special], want[special])

    ranks.run(work)


@pytest.mark.parametrize("other", [None, logfmt.LogFMT10(limit=1.0)])
def test_ranks_that_disagree_on_the_codec_are_told(ranks, other):
    def work(comm):
        codec = other if comm.rank == 1 else "logfmt10"
        return harness.caught(comm.all_reduce, model.gaussian(512), codec=codec)

    for error in ranks.run(work):
        assert isinstance(error, clique.MismatchError)
        assert str(error).count("codec logfmt10") == (2 if other else 1)
        assert ("with limit 1," in str(error)) == bool(other)


@pytest.mark.parametrize("state", ["the default group", "a communicator"])
def test_ddp_hook_averages_gradients_with_the_codec(state):
    pytest.importorskip("torch")
    name = clique.unique_id()

    def body():
        import torch.distributed as dist

        with clique.init(name, rank=dist.get_rank(), size=2) as comm:
            checks.ddp_hook_averages("cpu", comm if state == "a communicator" else None)
            assert (comm.stats()["codec_cast_groups"] > 0) == (state == "a communicator")

    torch_ranks.in_group(2, body)
