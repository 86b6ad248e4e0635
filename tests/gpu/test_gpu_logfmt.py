"""LogFMT-10 messages on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clique_client as clique
import codec_checks as checks
import gpu_tools as gpu
import logfmt_model as model
from clique_client import logfmt
from reference import assert_same_bits
from torch_ranks import needs_torch

pytestmark = gpu.on(("processes", 1))


def test_known_answers_and_the_model(ranks):
    def work(comm):
        checks.known_answers(gpu)
        checks.agrees_with_the_model(gpu, model.medley(100_001))
        checks.error_at_any_scale(gpu)

    ranks.run(work)


def test_messages_and_values_are_the_hosts_to_the_bit(ranks):
    def work(comm):
        for count in (0, 1, 127, 128, 129, 4096, 4097, 140_000, 9_000_001):
            late = model.gaussian(count)
            late[count * 3 // 4 :][:1] = np.inf
            for x, limit in [
                (model.gaussian(count), np.inf),
                (late, np.inf),
                (model.gaussian(count, scale=0.35), 1.0),
                (model.medley(min(count, 1 << 20)), np.inf),
            ]:
                wire, values = checks.round_trip(gpu, x, limit)
                assert_same_bits(wire, logfmt.encode(x, limit), f"{count}, limit {limit}")
                assert_same_bits(values, logfmt.decode(wire, x.size, limit), f"{count}, {limit}")

    ranks.run(work)


@needs_torch
def test_any_layout_and_library(ranks):
    def work(comm):
        import torch

        x = model.medley(9001)
        for part in (np.s_[1:], np.s_[::2]):
            wire = logfmt.encode(x[part])
            assert_same_bits(gpu.download(logfmt.encode(gpu.upload(x)[part])), wire)
        unaligned = gpu.upload(np.append(wire[:1], wire))[1:]
        want = logfmt.decode(wire, 4501)
        assert_same_bits(gpu.download(logfmt.decode(unaligned, 4501)), want)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.from_numpy(x.view(np.int16)).cuda().view(torch.bfloat16)[::2]
            assert_same_bits(logfmt.decode(logfmt.encode(tensor), 4501).cpu().numpy(), want)

    ranks.run(work)


def test_wrong_lengths_and_graphs_are_refused(ranks):
    def work(comm):
        checks.wrong_lengths(gpu)
        with gpu.new_stream():
            x = gpu.upload(model.gaussian(256))
            with pytest.raises(clique.UnsupportedError, match="graph"):
                gpu.capture(comm, lambda: logfmt.encode(x))

    ranks.run(work)


def test_threads_encode_at_once_while_serial_numbers_wrap(ranks):
    def work(comm):
        from clique_client._gpu import codec

        def encode_many(seed):
            with gpu.new_stream():
                for count in (3_000_000, 20_000, 700_001) * 4:
                    x = model.gaussian(count, [seed, count], 0.35)
                    wire = logfmt.encode(gpu.upload(x), 1.0)
                    assert_same_bits(gpu.download(wire), logfmt.encode(x, 1.0))

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
            patch.setattr(codec, "_LAST_SERIAL", 2)
            list(pool.map(encode_many, range(4)))

    ranks.run(work)


def test_a_message_longer_than_4_gib(ranks):
    def work(comm):
        x, times = model.gaussian(1 << 20, scale=0.35), 2700
        wire = logfmt.encode(x, 1.0)
        meta, groups = (gpu.upload(part) for part in np.split(wire, [x.size // 32]))
        if gpu.cupy().cuda.runtime.memGetInfo()[0] < 40 << 30:
            return False
        many = gpu.cupy().tile(gpu.upload(x.view(np.uint16)), times).view(x.dtype)
        made = logfmt.encode(many, 1.0)
        assert len(made) == times * len(wire) > 1 << 32
        assert (made[: times * len(meta)].reshape(times, -1) == meta).all()
        assert (made[times * len(meta) :].reshape(times, -1) == groups).all()
        values = logfmt.decode(made, many.size, 1.0).reshape(times, -1)
        assert (values == gpu.upload(logfmt.decode(wire, x.size, 1.0))).all()
        return True

    if not all(ranks.run(work)):
        pytest.skip("needs 40 GiB of free GPU memory")
