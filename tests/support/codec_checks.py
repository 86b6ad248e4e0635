"""What the codec must do on any device. `place` moves NumPy arrays there and back."""

import json
from pathlib import Path

import numpy as np
import pytest

import logfmt_model as model
import reference
from clique_client import logfmt
from reference import BFLOAT16, assert_same_bits


class OnHost:
    upload = download = staticmethod(np.array)


def round_trip(place, x, limit=np.inf):
    wire = logfmt.encode(place.upload(x), limit)
    return place.download(wire), place.download(logfmt.decode(wire, x.size, limit))


def known_answers(place):
    for case in json.loads(Path(__file__).with_name("logfmt_vectors.json").read_text())["cases"]:
        x = model.from_bits([int(word, 16) for word in case["input_bits"].split()] * 8)
        wire, values = round_trip(place, x)
        assert wire.tobytes().hex() == case["meta"] + case["packet"] * 8, case["name"]
        assert model.encode(x).tobytes() == wire.tobytes(), case["name"]
        np.testing.assert_allclose(values, case["decoded"] * 8, rtol=1e-5)
        np.testing.assert_array_equal(np.signbit(values), np.signbit(case["decoded"] * 8))


def agrees_with_the_model(place, x, limit=np.inf):
    wire, values = round_trip(place, x, limit)
    model.assert_agrees(wire, x, limit)
    model.assert_decodes(values, wire, limit)


def error_at_any_scale(place):
    for scale in (1e-38, 1e-30, 1e-19, 1e-3, 1, 300, 1e20, 5e37):
        x = model.gaussian(1 << 16, scale=scale)
        wire, values = round_trip(place, x)
        assert len(wire) == x.size // 128 * 164
        assert model.relative_error(values, x) <= 0.0036, scale


def wrong_lengths(place):
    x = model.gaussian(5000, scale=0.35)
    wire = logfmt.encode(x, 1.0)
    damaged = wire.copy()
    damaged[: 4 * 39] = 0xFF
    for message, count, limit in [
        (wire[:-1], 5000, 1.0),
        (np.append(wire, wire[:1]), 5000, 1.0),
        (wire[:10], 5000, 1.0),
        (wire[:0], 5000, 1.0),
        (wire, 4999, 1.0),
        (wire, 0, 1.0),
        (wire, 2**62, 1.0),
        (wire, 5000, np.inf),
        (damaged, 5000, 1.0),
    ]:
        with pytest.raises(ValueError, match=f"the message has {len(message)} B"):
            logfmt.decode(place.upload(message), count, limit)


def on_the_wire(x, limit=np.inf):
    """What a receiver makes of `x`, in float32."""
    return logfmt.decode(logfmt.encode(x, limit), x.size, limit)


def expected_sum(arrays, op="sum", limit=np.inf):
    total = reference.reduce([on_the_wire(x, limit) for x in arrays], op).astype(BFLOAT16)
    return on_the_wire(total, limit).astype(BFLOAT16)


def contributions(size, count, round=0):
    """Gaussian, with a stretch of odd groups in the middle."""
    arrays = [model.gaussian(count, [rank, round], 0.35) for rank in range(size)]
    for rank, x in enumerate(arrays):
        stretch = x[count // 256 * 128 :][:8192]
        stretch[:] = model.medley(len(stretch), [rank, round])
    return arrays


def all_reduce_is_exact(comm, place, count, op="sum", limit=np.inf):
    arrays = contributions(comm.size, count, count)
    want, codec = expected_sum(arrays, op, limit), logfmt.LogFMT10(limit)
    x, out = place.upload(arrays[comm.rank]), place.upload(np.zeros(count, BFLOAT16))
    assert comm.all_reduce(x, op, out=out, codec=codec) is out
    assert_same_bits(place.download(out), want, f"{op} of {count} into out")
    assert_same_bits(place.download(x), arrays[comm.rank], "the input")
    comm.all_reduce(x, op, codec=codec, async_op=True).wait()
    assert_same_bits(place.download(x), want, f"{op} of {count} in place")


def all_reduce_takes_any_layout(comm, place):
    """The ranks differ in it, and the elements around the array stay as they are."""
    count = 3000
    arrays = contributions(comm.size, count)
    part = [np.s_[1 : 1 + count], np.s_[: 2 * count : 2], np.s_[count - 1 :: -1]][comm.rank % 3]
    whole = np.ones(2 * count, BFLOAT16)
    whole[part] = arrays[comm.rank]
    there = place.upload(whole)
    comm.all_reduce(there[part], codec="logfmt10")
    whole[part] = expected_sum(arrays)
    assert_same_bits(place.download(there), whole)


def stats_count_what_is_sent(comm, place):
    x = model.gaussian(100_000, comm.rank, 0.35)
    before = comm.stats()
    comm.all_reduce(place.upload(x), codec=logfmt.LogFMT10(limit=1.0))
    comm.synchronize()
    after, wire = comm.stats(), model.encode(x, 1.0)
    cast = model.take_apart(wire, x.size, 1.0)[1]
    assert 0.2 < cast.mean() < 0.8
    grown = [after[f"codec_{name}"] - before[f"codec_{name}"] for name in ("bytes", "groups")]
    assert grown == [len(wire), len(cast)]
    assert after["codec_cast_groups"] - before["codec_cast_groups"] == cast.sum()
    assert after["codec_cast_share"] == after["codec_cast_groups"] / after["codec_groups"]


def ddp_hook_averages(device, state):
    """In a default process group. The layer's gradient is its input."""
    import torch
    import torch.distributed as dist

    for dtype in (torch.float32, torch.bfloat16):
        layer = torch.nn.Linear(1000, 1, bias=False, device=device, dtype=dtype)
        parallel = torch.nn.parallel.DistributedDataParallel(layer)
        parallel.register_comm_hook(state, logfmt.ddp_hook())
        for step in range(3):
            inputs = [model.gaussian(1000, [rank, step]) for rank in range(dist.get_world_size())]
            own = torch.from_numpy(inputs[dist.get_rank()].astype(np.float32))
            layer.zero_grad()
            parallel(own.to(device, dtype)).sum().backward()
            gradient = layer.weight.grad[0].float().cpu().numpy()
            assert_same_bits(gradient, expected_sum(inputs, "avg").astype(np.float32))
