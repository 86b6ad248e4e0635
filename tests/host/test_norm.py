"""all_reduce_norm on the host."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clique_client as clique
import norm_model
from clique_client._core.dtypes import code_of
from clique_kernels import _host
from harness import caught, die, run
from norm_checks import TYPES, OnHost, check_mix, inputs, same


@pytest.mark.parametrize("size", [1, 3])
def test_any_shape_type_layout_and_form_gives_the_models_bits(size):
    run(size, lambda comm: check_mix(comm, OnHost, 120, 120_000))


@pytest.mark.parametrize("instruction_set", _host.instruction_sets())
@given(st.integers(1, 600), st.sampled_from(TYPES), st.integers(0, 99), st.booleans())
def test_every_instruction_set_gives_the_models_bits(instruction_set, hidden, dtype, seed, special):
    (x,), residual, weight = inputs(1, (3, hidden), dtype, seed, special)
    want = norm_model.all_reduce_norm([x], residual, weight, 1e-6, 1)
    values, scales = np.empty(x.shape, norm_model.E4M3), np.empty((3, 1), np.float32)
    addresses = (each.ctypes.data for each in (x, x, residual, weight, values, scales))
    rows = struct.pack("8Q2f", *addresses, 3, hidden, 1e-6, 1)
    _host.normalize_with(instruction_set, code_of(dtype), rows)
    for got, wanted in zip(
        (residual, x, values, scales), (*want, *norm_model.to_fp8(want[1])), strict=True
    ):
        same(got, wanted, instruction_set)


def test_the_model_is_an_rms_norm():
    xs, residual, weight = inputs(3, (4, 1000), np.dtype("float32"), 0)
    h = sum(x.astype(float) for x in xs) + residual
    want = h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-3) * (1 + weight)
    _, got = norm_model.all_reduce_norm(xs, residual, weight, 1e-3, 1)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    values, scales = norm_model.to_fp8(got)
    np.testing.assert_allclose(values.astype(float) * scales, want, rtol=1 / 16, atol=1e-3)


def test_a_rows_bits_do_not_depend_on_its_batch():
    def rank(comm):
        xs, residual, weight = inputs(comm.size, (200, 4096), TYPES[2], 1)
        x = xs[comm.rank]
        whole = comm.all_reduce_norm(x.copy(), residual.copy(), weight)
        for rows in (slice(0, 1), slice(7, 12), 199):
            part = comm.all_reduce_norm(x[rows].copy(), residual[rows].copy(), weight)
            same(part, whole[rows], "a part")

    run(3, rank)


def arguments():
    return {
        "x": np.ones((2, 4), "f4"),
        "residual": np.ones((2, 4), "f4"),
        "weight": np.ones(4, "f4"),
    }


def frozen(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda a: {"x": np.ones((2, 4))}, TypeError, "x has float64"),
        (lambda a: {"x": np.ones((), "f4")}, ValueError, "hidden"),
        (lambda a: {"x": np.ones((2, 0), "f4")}, ValueError, "at least 1"),
        (lambda a: {"residual": np.ones((2, 4), "f2")}, TypeError, "residual has type float16"),
        (lambda a: {"residual": np.ones(8, "f4")}, ValueError, "residual has shape"),
        (lambda a: {"residual": None}, TypeError, "expected an array"),
        (lambda a: {"residual": frozen(a["residual"])}, ValueError, "residual"),
        (lambda a: {"residual": a["x"]}, ValueError, "residual overlaps x"),
        (lambda a: {"residual": a["x"], "out": a["residual"]}, ValueError, "residual overlaps x"),
        (lambda a: {"out": a["residual"]}, ValueError, "residual overlaps out"),
        (lambda a: {"weight": a["residual"][0]}, ValueError, "weight overlaps residual"),
        (lambda a: {"weight": np.ones((1, 4), "f4")}, ValueError, "weight has shape"),
        (lambda a: {"eps": -1}, ValueError, "negative"),
        (lambda a: {"eps": "small"}, TypeError, "eps must be a number"),
        (lambda a: {"weight_offset": 1e39}, ValueError, "finite"),
        (lambda a: {"out": (a["x"], a["x"])}, TypeError, "only with fp8"),
        (lambda a: {"out": (a["x"], a["x"]), "fp8": True}, TypeError, "float8_e4m3fn"),
        (lambda a: {"out": (a["x"],), "fp8": True}, ValueError, "pair"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_written(change, error, text):
    with clique.init(size=1) as comm:
        good = arguments()
        with pytest.raises(error, match=text):
            comm.all_reduce_norm(**good | change(good))
        assert all((each == 1).all() for each in good.values())
        assert comm.all_reduce_norm(**arguments(), eps=0).tolist() == [[1] * 4] * 2


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"eps": 1e-5}, "eps 1e-05"),
        ({"weight_offset": 1}, "weight_offset 1"),
        ({"fp8": True}, "fp8"),
        (
            {"x": np.ones(8, "f4"), "residual": np.ones(8, "f4"), "weight": np.ones(8, "f4")},
            "hidden 8",
        ),
        (None, "all_reduce(8"),
    ],
)
def test_ranks_that_disagree_get_a_mismatch_and_keep_their_residual(change, text):
    def rank(comm):
        given = arguments() | ((comm.rank and change) or {})
        if comm.rank and not change:
            return caught(comm.all_reduce, given["x"])
        error = caught(comm.all_reduce_norm, **given)
        assert (given["residual"] == 1).all()
        return error

    for error in run(2, rank):
        assert isinstance(error, clique.MismatchError)
        assert text in str(error) and "hidden 4, eps 1e-06, weight_offset 0" in str(error)


def test_a_death_is_named():
    def rank(comm):
        return die() if comm.rank else caught(comm.all_reduce_norm, **arguments()).ranks

    assert run(2, rank, deaths=[1])[0] == [1]


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    with clique.init(size=1) as comm:
        x, residual, weight = torch.randn(3, 5, 64).bfloat16()
        want = torch.rms_norm((x + residual).float(), (64,), weight[0].float(), 1e-6)
        values, scales = comm.all_reduce_norm(x, residual, weight[0], fp8=True)
    assert (values.dtype, scales.shape) == (torch.float8_e4m3fn, (5, 1))
    torch.testing.assert_close(x.float(), want, rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(values.float() * scales, want, rtol=7e-2, atol=1e-2)
