"""What an expert exchange must do on any device, beside a NumPy model of it."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import clique_client as clique
import logfmt_model
from clique_client import logfmt
from codec_checks import on_the_wire
from reference import BFLOAT16, assert_same_bits


class Shape(NamedTuple):
    num_experts: int
    hidden: int
    max_tokens: int
    top_k: int


class Batch(NamedTuple):
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


def batch(shape, rank, round, tokens=None):
    """By default the ranks take turns at having the most tokens allowed, some, and none."""
    random = np.random.default_rng([rank, round])
    if tokens is None:
        tokens = [shape.max_tokens, random.integers(shape.max_tokens + 1), 0][(rank + round) % 3]
    ids = random.random((tokens, shape.num_experts)).argsort(1)[:, : shape.top_k]
    ids[random.random(ids.shape) < 0.2] = -1
    x = logfmt_model.gaussian((tokens, shape.hidden), [rank, round], 0.35)
    x[:2] = logfmt_model.medley(x[:2].size, [rank, round]).reshape(x[:2].shape)
    weights = np.where(ids < 0, np.nan, random.standard_normal(ids.shape)).astype(np.float32)
    return Batch(x, np.ascontiguousarray(ids), weights)


def expert(number, x):
    """Exact, and different for every expert and column."""
    return np.roll(x, number + 1, axis=-1)


def to_e4m3(x):
    groups = x.astype(np.float32).reshape(len(x), x.shape[1] // 128, 128)
    with np.errstate(invalid="ignore"):
        scales = np.maximum(np.abs(groups).max(2), np.float32(1e-4)) / np.float32(448)
        tokens = groups / scales[..., None]
    tokens, scales = (np.where(np.isnan(a), np.float32(np.nan), a) for a in (tokens, scales))
    return tokens.astype(ml_dtypes.float8_e4m3fn).reshape(x.shape), scales


def arrivals(batches, number):
    return np.concatenate([x[(ids == number).any(1)] for x, ids, _ in batches])


def local_experts(comm, shape):
    each = shape.num_experts // comm.size
    return range(comm.rank * each, (comm.rank + 1) * each)


def check_dispatched(comm, place, shape, batches, dispatched, fp8=False):
    tokens, counts = place.download(dispatched.tokens), place.download(dispatched.counts)
    scales = place.download(dispatched.scales) if fp8 else dispatched.scales
    mine = local_experts(comm, shape)
    assert tokens.shape == (len(mine), comm.size * shape.max_tokens, shape.hidden)
    assert counts.tolist() == [len(arrivals(batches, number)) for number in mine]
    assert fp8 or scales is None
    for local, number in enumerate(mine):
        want = arrivals(batches, number)
        if fp8:
            want, want_scales = to_e4m3(want)
            want = want if isinstance(dispatched.tokens, np.ndarray) else want.view("uint8")
            assert_same_bits(scales[local, : len(want)], want_scales, f"scales of {number}")
        assert_same_bits(tokens[local, : len(want)], want, f"tokens of expert {number}")


def answers(comm, shape, batches):
    """The experts' outputs, with NaN in the rows that no token has."""
    mine = local_experts(comm, shape)
    y = np.full((len(mine), comm.size * shape.max_tokens, shape.hidden), np.nan, BFLOAT16)
    for local, number in enumerate(mine):
        rows = arrivals(batches, number)
        y[local, : len(rows)] = expert(number, rows)
    return y


def combined(own, limit=None):
    total = np.zeros(own.x.shape, np.float32)
    with np.errstate(all="ignore"):
        for token, k in np.argwhere(own.ids >= 0):
            answer = expert(int(own.ids[token, k]), own.x[token])
            answer = answer.astype(np.float32) if limit is None else on_the_wire(answer, limit)
            total[token] += np.float32(own.weights[token, k]) * answer
    return np.where(np.isnan(total), np.float32(np.nan), total).astype(BFLOAT16)


def round_trip(comm, place, exchange, shape, round, fp8=False, limit=None, async_op=False):
    def finish(result):
        return result.wait() if async_op else result

    batches = [batch(shape, rank, round) for rank in range(comm.size)]
    x, ids, weights = map(place.upload, batches[comm.rank])
    dispatched = finish(exchange.dispatch(x, ids, fp8=fp8, async_op=async_op))
    check_dispatched(comm, place, shape, batches, dispatched, fp8)
    y = place.upload(answers(comm, shape, batches))
    codec = None if limit is None else logfmt.LogFMT10(limit)
    out = finish(exchange.combine(y, weights, dispatched, codec=codec, async_op=async_op))
    assert_same_bits(place.download(out), combined(batches[comm.rank], limit), f"round {round}")


def every_option(comm, place):
    for shape in [
        Shape(2 * comm.size, 256, 7, 3),
        Shape(comm.size, 333, 100, 1),
        Shape(5 * comm.size, 4352, 5, 4),
        Shape(20 * comm.size, 8323, 2, 35),
        Shape(comm.size, 1, 1, comm.size),
    ]:
        exchange = clique.ExpertExchange(comm, *shape)
        fp8 = shape.hidden % 128 == 0
        round_trip(comm, place, exchange, shape, 0)
        round_trip(comm, place, exchange, shape, 1, fp8, np.inf)
        round_trip(comm, place, exchange, shape, 2, fp8, 1.0, async_op=True)


def any_types_and_layouts(comm, place):
    shape = Shape(2 * comm.size, 200, 6, 2)
    exchange = clique.ExpertExchange(comm, *shape)
    types = [("i1", "f2"), ("i2", BFLOAT16), ("i4", "f8"), ("u1", "f4"), ("u8", "f4")]
    for round, (id_type, weight_type) in enumerate(types):
        batches = [batch(shape, rank, round, 6) for rank in range(comm.size)]
        if id_type.startswith("u"):
            batches = [b._replace(ids=np.tile([round % 2, 2], (6, 1))) for b in batches]
        x, ids, weights = batches[comm.rank]
        own = Batch(x, ids.astype(id_type), np.nan_to_num(weights).astype(weight_type))
        x, ids, weights = (place.upload(array.T.copy()).T for array in own)
        dispatched = exchange.dispatch(x, ids)
        check_dispatched(comm, place, shape, batches, dispatched)
        y = place.upload(np.repeat(answers(comm, shape, batches), 2, axis=2))[:, :, ::2]
        assert_same_bits(place.download(exchange.combine(y, weights, dispatched)), combined(own))


def into_given_arrays(comm, place):
    """Nothing but the experts' rows is written, even where `out` is not aligned."""
    shape = Shape(2 * comm.size, 256, 5, 2)
    exchange, rows = clique.ExpertExchange(comm, *shape), (2, comm.size * shape.max_tokens)
    e4m3 = ml_dtypes.float8_e4m3fn if isinstance(place.upload(np.ones(1)), np.ndarray) else "uint8"
    kinds = {"plain": [(BFLOAT16, 256)], "fp8": [(e4m3, 256)], "pair": [(e4m3, 256), ("f4", 2)]}
    for round, (name, arrays) in enumerate(kinds.items()):
        before = [np.full(np.prod(rows) * width + 2, 7, dtype) for dtype, width in arrays]
        memory = [place.upload(array.copy()) for array in before]
        out = tuple(whole[1:-1].reshape(*rows, -1) for whole in memory)
        batches = [batch(shape, rank, round) for rank in range(comm.size)]
        x, ids, weights = map(place.upload, batches[comm.rank])
        fp8 = name != "plain"
        dispatched = exchange.dispatch(x, ids, out=out if name == "pair" else out[0], fp8=fp8)
        check_dispatched(comm, place, shape, batches, dispatched, fp8)
        for given, got, whole, want in zip(
            out, (dispatched.tokens, dispatched.scales), memory, before, strict=False
        ):
            assert got is given
            filled = np.arange(rows[1]) < place.download(dispatched.counts)[:, None]
            want[1:-1].reshape(*rows, -1)[filled] = place.download(got)[filled]
            assert_same_bits(place.download(whole), want)
        y = place.upload(answers(comm, shape, batches))
        result = exchange.combine(y, weights, dispatched)
        assert_same_bits(place.download(result), combined(batches[comm.rank]))


def several_in_flight(comm, place, delay):
    """Calls follow each other in any order with nothing between, and ranks are late by turns."""
    shape, rounds = Shape(2 * comm.size, 1024, 16, 3), range(6)
    exchange = clique.ExpertExchange(comm, *shape)
    batches = [[batch(shape, rank, round) for rank in range(comm.size)] for round in rounds]
    inputs = [Batch(*map(place.upload, everybody[comm.rank])) for everybody in batches]
    ys = [place.upload(answers(comm, shape, everybody)) for everybody in batches]
    dispatched, outs = [], {}
    for round in rounds:
        if round % comm.size == comm.rank:
            delay()
        dispatched.append(exchange.dispatch(inputs[round].x, inputs[round].ids))
    for round in reversed(rounds):
        outs[round] = exchange.combine(ys[round], inputs[round].weights, dispatched[round])
        if round % comm.size == comm.rank:
            delay()
    for round in rounds:
        check_dispatched(comm, place, shape, batches[round], dispatched[round])
        assert_same_bits(place.download(outs[round]), combined(batches[round][comm.rank]))


def layer_matches_one_process(comm, device):
    """A router and two-layer experts in torch."""
    import torch

    experts, hidden, top_k, counts = 2 * comm.size, 128, 2, [9, 0, 16, 3][: comm.size]
    seeded = torch.Generator().manual_seed(0)

    def random(*lengths):
        return torch.randn(lengths, generator=seeded).to(device)

    router, up, down = (
        random(hidden, experts),
        random(experts, hidden, 64),
        random(experts, 64, hidden),
    )
    x = random(sum(counts), hidden).bfloat16()
    weights, ids = (x.float() @ router / 8).softmax(1).topk(top_k)

    def run_expert(number, rows):
        inner = (rows.double() @ up[number].double() / 8).relu()
        return (inner @ down[number].double()).bfloat16()

    everything = torch.stack([run_expert(number, x) for number in range(experts)])
    want = torch.zeros(x.shape, device=device)
    for k in range(top_k):
        want += weights[:, k, None] * everything[ids[:, k], torch.arange(len(x))].float()
    x, ids, weights, want = (a.split(counts)[comm.rank] for a in (x, ids, weights, want))

    exchange = clique.ExpertExchange(comm, experts, hidden, 16, top_k)
    for fp8, codec, tolerance in [(False, None, 0), (False, "logfmt10", 0.006), (True, None, 0.06)]:
        dispatched = exchange.dispatch(x, ids, fp8=fp8)
        tokens = dispatched.tokens
        assert tokens.dtype == (torch.float8_e4m3fn if fp8 else torch.bfloat16)
        if fp8:
            tokens = tokens.float() * dispatched.scales.repeat_interleave(128, dim=2)
        y = torch.stack([run_expert(2 * comm.rank + local, tokens[local]) for local in (0, 1)])
        out = exchange.combine(y, weights, dispatched, codec=codec)
        assert (out.dtype, out.device) == (torch.bfloat16, x.device)
        assert (out.float() - want.bfloat16().float()).norm() <= tolerance * want.norm()
