"""all_reduce_norm on the GPU, which gives the bits of the host's model."""

import numpy as np
import pytest

import clique_client as clique
import gpu_tools as gpu
import harness
import norm_model
from norm_checks import TYPES, check_mix, inputs, same

pytestmark = gpu.on(("processes", 2), ("mps", 2), ("mps", 5), ("threads", 3))


def test_any_shape_type_layout_and_form_gives_the_models_bits(ranks):
    def rank(comm):
        with gpu.new_stream():
            check_mix(comm, gpu, 150, 1_300_000 // comm.size)

    ranks.run(rank, timeout=60)


@pytest.mark.parametrize("rows", [1, 13, 600])
def test_replays_mix_with_eager_calls(ranks, rows):
    def rank(comm):
        with gpu.new_stream():
            xs, residual, weight = inputs(comm.size, (rows, 4096), TYPES[2], 0)
            x, r, w = map(gpu.upload, (xs[comm.rank], residual, weight))
            out = gpu.upload(residual)
            comm.all_reduce_norm(x, r, w, out=out), gpu.write(r, residual)
            graph = gpu.capture(comm, lambda: comm.all_reduce_norm(x, r, w, out=out))
            for turn in range(6):
                graph.launch() if turn % 3 else comm.all_reduce_norm(x, r, w, out=out)
                residual, want = norm_model.all_reduce_norm(xs, residual, weight)
            same(gpu.download(out), want, "out"), same(gpu.download(r), residual, "the residual")
            comm.barrier()
            return comm.explain(x, "all_reduce_norm")

    assert ("in one kernel" in ranks.run(rank, timeout=60)[0]) == (
        ranks.kind == "mps" and rows < 99
    )


@pytest.mark.parametrize("rows", [1, 600])
def test_after_a_mismatch_the_residual_is_refused_until_it_is_filled_again(ranks, rows):
    def rank(comm):
        xs, residual, weight = inputs(comm.size, (rows, 4096), TYPES[0], 0)
        x, r, w = map(gpu.upload, (xs[comm.rank], residual, weight))
        comm.all_reduce_norm(x, r, w), comm.synchronize(), comm.barrier()
        gpu.write(r, residual)
        with pytest.raises(clique.MismatchError, match="eps 1e-05"):
            comm.all_reduce_norm(x, r, w, 1e-5 if comm.rank else 1e-6), comm.synchronize()
        with comm.shrink() as again:
            gpu.write(x, xs[comm.rank])
            is_marked = np.isnan(gpu.download(r)).all()
            if all(again.all_gather(np.array([is_marked]))):
                assert "residual was" in str(harness.caught(again.all_reduce_norm, x, r, w))
            assert is_marked or (gpu.download(r) == residual).all()
            gpu.write(r, residual)
            want = norm_model.all_reduce_norm(xs, residual, weight)[1]
            same(gpu.download(again.all_reduce_norm(x, r, w)), want, "the result")

    ranks.run(rank, timeout=60)
